"""Where a model and a cfg of the same structure still compute different things."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from harness.causes import Cause, Difference
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.reference.operations import OPERATIONS
from harness.tracing.lowering.graph import Node, in_order
from harness.tracing.matching.match import pool_size


def strip_preprocessing(net: Network, ends: list[Node]) -> Iterator[Difference]:
    """Take out a normalisation that the model applies to the image and the cfg lacks."""
    nodes = in_order(ends)
    first = next((node for node in nodes if node.sources == nodes[:1]), nodes[0])
    made_up = first.altered and first.params and not first.params.keys and first not in ends
    scales = first.options.get("groups") == first.shape[0] and first.shape == nodes[0].shape
    has_it = net.weighted and net.weighted[0].arrays.get("kernel", ())[1:] == (1, 1, 1)
    if made_up and scales and first.activation == "linear" and not has_it:
        for node in nodes:
            node.sources = [nodes[0] if source is first else source for source in node.sources]
        message = (
            f"{net.layers[0].place()}: the model normalises the image first, and darknet feeds "
            "this layer plain RGB in 0..1."
        )
        yield Difference(
            Cause.NORMALISATION, 0, message, "Use `export`, which adds a layer for it."
        )


def layer_differences(net: Network, layer: Layer, theirs: Node, node: Node) -> Iterator[Difference]:
    def differ(cause: Cause, key: str, cfg: object, model: object) -> Difference:
        where = (
            node.activator if cause == Cause.ACTIVATION and node.activator else node.origin
        ).place()
        message = f"{layer.place(key)}: the cfg has {cfg} and the model {model}, at {where}."
        return Difference(
            cause, layer.index, message, "Make the cfg and the model agree, or use `export`."
        )

    if layer.kind in ("reorg", "reorg3d") and node.moved is not None:
        index = torch.arange(math.prod(layer.inputs[0])).view(1, *layer.inputs[0])
        if not np.array_equal(OPERATIONS[layer.kind](layer, index)[0], node.moved):
            yield differ(Cause.OPERATION, "", f"[{layer.kind}]", "another order of the values")
        return
    if layer.kind != node.kind and not node.params:
        yield differ(
            Cause.OPERATION, "", f"[{layer.kind}]", node.options.get("what", f"[{node.kind}]")
        )
        return
    if theirs.activation != node.activation and not squashes(net, layer, node):
        yield differ(
            Cause.ACTIVATION, "activation", f"activation={theirs.activation}", node.activation
        )
    pools = "pool" in layer.kind and layer.kind != "avgpool"
    if pools and (pool_size(theirs) != pool_size(node)):
        yield differ(Cause.POOL_SIZE, "size", f"size={pool_size(theirs)}", pool_size(node))
    elif pools and "zeros" in node.options:
        yield differ(Cause.POOL_PADDING, "padding", "padding that is ignored", "padding with zeros")
    elif pools:
        starts = {n.options["size"] - 2 * (n.options["padding"] // 2) for n in (theirs, node)}
        strides = all(layer[key] == node.options[key] for key in ("stride_x", "stride_y"))
        ends = strides and layer.inputs[0] == node.sources[0].shape and layer.shape != node.shape
        if len(starts) > 1 or ends:
            yield differ(
                Cause.POOL_PADDING,
                "padding",
                f"padding={layer['padding']}",
                node.options["padding"],
            )
    neutral = dict.fromkeys(
        ("stride_x", "stride_y", "dilation", "groups", "scale", "alpha", "beta"), 1
    )
    neutral |= {"temperature": 1, "group_id": 0, "scale_wh": 0}
    neutral |= {"upsample": {"stride": 1}, "convolutional": {"padding": 0}}.get(layer.kind, {})
    for key, default in neutral.items():
        if layer.options.get(key, default) != (found := node.options.get(key, default)):
            name = key.removesuffix("_x").removesuffix("_y")
            cause = {"stride": Cause.STRIDE, "padding": Cause.PADDING}.get(name, Cause.OPERATION)
            yield differ(cause, name, f"{name}={layer.options.get(key, default)}", found)
            break


def squashes(net: Network, layer: Layer, node: Node) -> bool:
    """Whether the cfg takes the sigmoid of a raw head, which the model leaves to its decoder."""
    new_coords = any(reader.options.get("new_coords") for reader in net.readers[layer.index])
    activations = layer.options.get("activation"), node.activation
    return new_coords and activations == ("logistic", "linear")
