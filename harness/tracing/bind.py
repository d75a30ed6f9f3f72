"""Tie a model to a cfg: each layer's arrays, where its output appears, and what differs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from harness.formats.decoding import Decoding, decoding_differences
from harness.formats.kinds import DARKNETS
from harness.formats.layer import IMAGE, Difference, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.operations import OPERATIONS
from harness.tracing import heads
from harness.tracing.graph import Node, in_order
from harness.tracing.lower import lower
from harness.tracing.match import Match, Mismatch, leaves, match, pool_size
from harness.tracing.model import Model
from harness.tracing.record import Trace, Value, trace
from harness.tracing.rewrite import rewrite

Order = np.ndarray | None  # the model's channel for each of darknet's; None where they agree


@dataclass
class Binding:
    model: Model
    nodes: dict[int, Node]  # by layer
    params: dict[int, Params] = field(default_factory=dict)
    orders: dict[int, Order] = field(default_factory=dict)  # of each layer's output
    inputs: dict[int, Order] = field(default_factory=dict)  # of each layer's input
    differences: list[Difference] = field(default_factory=list)
    reversed: list[int] = field(default_factory=list)  # the routes that join in another order
    decoder: heads.Decoder | None = None


def bind(model: Model, net: Network, traced: Trace | None = None) -> Binding:
    """A cfg may follow the model literally, or be what `export` writes for some fork."""
    traced = traced or trace(model, net.shape)
    ends = heads.raw_heads(traced) if net.heads else traced.outputs
    if not ends:
        raise Mismatch("The model returns nothing that it computed from its input. Check forward.")
    attempts: list[tuple[Binding, Match]] = []
    errors: list[Mismatch] = []
    for fork in (None, *DARKNETS):
        nodes = lower(traced, ends)
        try:
            attempts.append(_attempt(model, net, rewrite(nodes, fork) if fork else nodes))
        except Mismatch as error:
            errors.append(error)
        if attempts and not attempts[-1][0].differences:
            break
    if not attempts:
        raise max(errors, key=lambda error: error.progress)
    binding, matched = min(attempts, key=lambda attempt: len(attempt[0].differences))
    if net.heads:
        binding.decoder = heads.find_decoder(model, traced, ends)
        positions = [position for _, position in matched.sources[len(net.layers)]]
        binding.differences += _head_differences(binding, net, ends, positions)
    binding.differences.sort(key=lambda difference: difference.layer or 0)
    return binding


def _attempt(model: Model, net: Network, ends: list[Node]) -> tuple[Binding, Match]:
    preprocessing = list(_strip_preprocessing(net, ends))
    matched, theirs = match(net, ends)
    binding = Binding(model, matched.nodes, orders={IMAGE: None}, differences=preprocessing)
    for layer in net.layers:
        if node := matched.nodes.get(layer.index):
            binding.differences += _differences(net, layer, theirs[layer.index], node)
            _carry_order(binding, layer, node, matched.sources[layer.index])
    for layer in net.weighted:
        if layer.index not in binding.params:
            raise Mismatch(f"{layer.place()}: no output of the cfg needs this layer. Remove it.")
    for index, _ in matched.sources[len(net.layers)]:
        if binding.orders[index] is not None:
            binding.differences.append(_unrepairable(net.layers[index]))
    return binding, matched


def _strip_preprocessing(net: Network, ends: list[Node]) -> Iterator[Difference]:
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
        yield Difference("normalisation", 0, message, "Use `export`, which adds a layer for it.")


def _differences(net: Network, layer: Layer, theirs: Node, node: Node) -> Iterator[Difference]:
    def differ(cause: str, key: str, cfg: object, model: object) -> Difference:
        where = (
            node.activator if cause == "activation" and node.activator else node.origin
        ).place()
        message = f"{layer.place(key)}: the cfg has {cfg} and the model {model}, at {where}."
        return Difference(
            cause, layer.index, message, "Make the cfg and the model agree, or use `export`."
        )

    if layer.kind in ("reorg", "reorg3d") and node.moved is not None:
        index = torch.arange(math.prod(layer.inputs[0])).view(1, *layer.inputs[0])
        if not np.array_equal(OPERATIONS[layer.kind](layer, index)[0], node.moved):
            yield differ("operation", "", f"[{layer.kind}]", "another order of the values")
        return
    if layer.kind != node.kind and not node.params:
        yield differ("operation", "", f"[{layer.kind}]", node.options.get("what", f"[{node.kind}]"))
        return
    if theirs.activation != node.activation and not squashes(net, layer, node):
        yield differ("activation", "activation", f"activation={theirs.activation}", node.activation)
    pools = "pool" in layer.kind and layer.kind != "avgpool"
    if pools and (pool_size(theirs) != pool_size(node)):
        yield differ("pool-size", "size", f"size={pool_size(theirs)}", pool_size(node))
    elif pools and "zeros" in node.options:
        yield differ("pool-padding", "padding", "padding that is ignored", "padding with zeros")
    elif pools:
        starts = {n.options["size"] - 2 * (n.options["padding"] // 2) for n in (theirs, node)}
        strides = all(layer[key] == node.options[key] for key in ("stride_x", "stride_y"))
        ends = strides and layer.inputs[0] == node.sources[0].shape and layer.shape != node.shape
        if len(starts) > 1 or ends:
            yield differ(
                "pool-padding", "padding", f"padding={layer['padding']}", node.options["padding"]
            )
    neutral = dict.fromkeys(
        ("stride_x", "stride_y", "dilation", "groups", "scale", "alpha", "beta"), 1
    )
    neutral |= {"temperature": 1, "group_id": 0, "scale_wh": 0}
    neutral |= {"upsample": {"stride": 1}, "convolutional": {"padding": 0}}.get(layer.kind, {})
    for key, default in neutral.items():
        if layer.options.get(key, default) != (found := node.options.get(key, default)):
            name = key.removesuffix("_x").removesuffix("_y")
            cause = name if name in ("stride", "padding") else "operation"
            yield differ(cause, name, f"{name}={layer.options.get(key, default)}", found)
            break


def squashes(net: Network, layer: Layer, node: Node) -> bool:
    """Whether the cfg takes the sigmoid of a raw head, which the model leaves to its decoder."""
    new_coords = any(reader.options.get("new_coords") for reader in net.readers[layer.index])
    return new_coords and (layer.options.get("activation"), node.activation) == (
        "logistic",
        "linear",
    )


def _unrepairable(layer: Layer) -> Difference:
    message = f"{layer.place()}: the model joins this layer's channels in another order."
    return Difference(
        "reversed-concat", layer.index, message, "Reorder layers= in the route before it."
    )


def _carry_order(
    binding: Binding, layer: Layer, node: Node, sources: list[tuple[int, int]]
) -> None:
    """Follow a concatenation's other order to the kernels that read it, and permute those."""
    orders = [binding.orders[index] for index, _ in sources]
    order = binding.inputs[layer.index] = orders[0]
    if layer.kind == "route" and layer["groups"] == 1:
        widths = [leaf.shape[0] for leaf in leaves(node)]
        positions = [position for _, position in sources]
        parts = zip(positions, orders, strict=True)
        order = np.hstack(
            [sum(widths[:p]) + (np.arange(widths[p]) if o is None else o) for p, o in parts]
        )
        binding.reversed += [layer.index] * (positions != sorted(positions))
        order = None if np.array_equal(order, np.arange(len(order))) else order
    elif node.params and (layer.arrays or "owner" in layer.options):
        params = _for_layer(node, layer)
        if order is not None and layer.options.get("groups", 1) == 1 and "kernel" in params.arrays:
            params, order = permute_inputs(params, order), None
        elif (
            order is not None
            and layer.options.get("groups", len(order)) == len(order) == layer.shape[0]
        ):
            params = replace(params, arrays={name: a[order] for name, a in params.arrays.items()})
            node.altered = True
        elif order is not None:
            binding.differences.append(_unrepairable(layer))
            order = None
        binding.params[layer.index] = params
    elif any(o is not None for o in orders):
        agree = all(
            o is not None and order is not None and np.array_equal(o, order) for o in orders
        )
        if not agree or layer.kind in ("route", "reorg", "reorg3d"):
            binding.differences.append(_unrepairable(layer))
            order = None
    binding.orders[layer.index] = order


def permute_inputs(params: Params, order: np.ndarray) -> Params:
    kernel = params.arrays["kernel"]
    moved = kernel.reshape(len(kernel), len(order), -1)[:, order].reshape(kernel.shape)
    return replace(params, arrays=params.arrays | {"kernel": moved})


def _for_layer(node: Node, layer: Layer) -> Params:
    assert node.params
    params = node.params
    if params.normalised and layer.kind != "batchnorm" and not layer["batch_normalize"]:
        params, node.altered = params.fused(), True
    if "kernel" not in layer.arrays:
        return params
    kernel = params.arrays["kernel"].reshape(layer.arrays["kernel"])
    return replace(params, arrays=params.arrays | {"kernel": kernel})


def _head_differences(
    binding: Binding, net: Network, ends: list[Value], positions: list[int]
) -> Iterator[Difference]:
    decoder = binding.decoder
    declared = None if decoder else heads.declared_anchors(binding.model.module, len(ends))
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
            if not _always_sure(binding.params[head.sources[0]]):
                yield Difference("class-ignored", head.index, message, fix)


def _always_sure(params: Params) -> bool:
    return not params.arrays["kernel"][5::6].any() and params.affine()[1][5::6].min() > 15
