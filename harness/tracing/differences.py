"""Where a model and a cfg of the same structure still compute different things."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from harness.causes import Cause, Difference
from harness.formats.decoding import Decoding, decoding_differences
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.operations import OPERATIONS
from harness.tracing import heads
from harness.tracing.graph import Node, in_order
from harness.tracing.match import pool_size
from harness.tracing.model import Model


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


def head_differences(
    net: Network,
    params: dict[int, Params],
    model: Model,
    decoder: heads.Decoder | None,
    positions: list[int],
) -> Iterator[Difference]:
    """`positions` says which of the model's heads each of the cfg's is."""
    declared = None if decoder else heads.declared_anchors(model.module, len(positions))
    for head, position in zip(net.heads, positions, strict=True):
        if head.kind != "yolo":
            continue
        wanted = Decoding.of(net, head)
        if decoder and decoder.heads:
            wanted = decoder.heads[position]
        elif declared and len(declared[position]) == len(wanted.anchors):
            # An attribute does not say its unit or its order, so accept any that fits.
            stride = net.shape[2] / head.shape[2]
            tables = [
                t * unit
                for t in declared
                if t.shape == wanted.anchors.shape
                for unit in (1, stride)
            ]
            if not any(np.allclose(table, wanted.anchors, 1e-3) for table in tables):
                wanted.anchors = declared[position]
        yield from decoding_differences(net, head, wanted, "the model")
        if decoder and decoder.ignores_class:
            message = (
                f"{head.place()}: the model scores a box by objectness alone. Darknet multiplies "
                "that by the class output, which was never trained."
            )
            fix = "Set the class filter's weights to 0 and its bias to 20 in the model."
            if not _always_sure(params[head.sources[0]]):
                yield Difference(Cause.CLASS_IGNORED, head.index, message, fix)


def _always_sure(params: Params) -> bool:
    return not params.arrays["kernel"][5::6].any() and params.affine()[1][5::6].min() > 15
