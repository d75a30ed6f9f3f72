"""Tie a model to a cfg: each layer's arrays, where its output appears, and what differs."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from harness.causes import Cause, Difference
from harness.facts import Claim
from harness.formats.decoding import Decoding
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.tracing.heads.boxes.decoder import Decoder
from harness.tracing.heads.branches import JoinedHead
from harness.tracing.heads.evidence import BoxEvidence, gather_evidence, weigh_heads
from harness.tracing.heads.grids import raw_heads
from harness.tracing.heads.layers import is_expressible
from harness.tracing.heads.outputs import final_outputs, is_raw, raw_outputs
from harness.tracing.lowering.graph import Node
from harness.tracing.matching.differences import layer_differences, strip_preprocessing
from harness.tracing.matching.match import Match, Mismatch, leaves, match
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value, trace
from harness.tracing.writing.styles import likely_styles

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
    decoder: Decoder | None = None  # only if the model's own boxes can be compared
    claims: list[Claim] = field(default_factory=list)  # about its heads
    ends: list[Value] = field(default_factory=list)  # its heads, or else its outputs
    feeders: list[int] = field(default_factory=list)  # for each head, the layer that holds it
    decodings: list[Decoding] | None = None  # for each head, if layers may have been added for it


def bind(
    model: Model, net: Network, traced: Trace | None = None, evidence: BoxEvidence | None = None
) -> Binding:
    traced = traced or trace(model, net.shape)
    if net.heads:
        evidence = evidence or gather_evidence(model, traced, raw_heads(traced), net.classes)
        ends = evidence.heads
    else:
        ends = raw_outputs(traced) if is_raw(net) else final_outputs(traced)
    if not ends:
        raise Mismatch("The model returns nothing that it computed from its input. Check forward.")
    attempts: list[tuple[Binding, Match]] = []
    errors: list[Mismatch] = []
    for style, decodings in itertools.product(likely_styles(net), _decodings(net, evidence)):
        try:
            attempts.append(_attempt(model, net, style.nodes(traced, ends, decodings)))
        except Mismatch as error:
            errors.append(error)
            continue
        attempts[-1][0].decodings = decodings
        if not attempts[-1][0].differences:
            break
    if not attempts:
        raise max(errors, key=lambda error: error.progress)
    binding, matched = min(attempts, key=lambda attempt: len(attempt[0].differences))
    binding.ends = ends
    if evidence:
        _bind_heads(binding, net, matched.sources[len(net.layers)], evidence)
    binding.differences.sort(key=lambda difference: difference.layer or 0)
    return binding


def _decodings(net: Network, evidence: BoxEvidence | None) -> list[list[Decoding] | None]:
    """Those that the layers between the model's heads and the cfg's may stand for."""
    if not evidence:
        return [None]
    if evidence.decoder:
        measured = evidence.decoder.heads
        return [
            measured if measured and all(map(is_expressible, evidence.heads, measured)) else None
        ]
    if not isinstance(evidence.heads[0], JoinedHead):
        return [None]
    stated = Decoding.of(net, net.heads[0])
    options = [replace(stated, softmax=softmax) for softmax in (False, True)]
    return [
        [decoding] * len(evidence.heads)
        for decoding in options
        if is_expressible(evidence.heads[0], decoding)
    ]


def _bind_heads(
    binding: Binding, net: Network, feeders: list[tuple[int, int]], evidence: BoxEvidence
) -> None:
    """`feeders` has, for each of the cfg's heads, the layer it reads and the model's position."""
    by_position = {position: head for head, (_, position) in zip(net.heads, feeders, strict=True)}
    heads = [by_position[position] for position in sorted(by_position)]
    findings = weigh_heads(net, heads, evidence)
    binding.feeders = [head.sources[0] for head in heads]
    binding.decoder = evidence.decoder
    binding.differences += findings.differences
    binding.claims = findings.claims


def _attempt(model: Model, net: Network, ends: list[Node]) -> tuple[Binding, Match]:
    preprocessing = list(strip_preprocessing(net, ends))
    matched, theirs = match(net, ends)
    binding = Binding(model, matched.nodes, orders={IMAGE: None}, differences=preprocessing)
    for layer in net.layers:
        if node := matched.nodes.get(layer.index):
            binding.differences += layer_differences(net, layer, theirs[layer.index], node)
            _carry_order(binding, layer, node, matched.sources[layer.index])
    for layer in net.weighted:
        if layer.index not in binding.params:
            raise Mismatch(f"{layer.place()}: no output of the cfg needs this layer. Remove it.")
    for index, _ in matched.sources[len(net.layers)]:
        if binding.orders[index] is not None:
            binding.differences.append(_unrepairable(net.layers[index]))
    return binding, matched


def _unrepairable(layer: Layer) -> Difference:
    message = f"{layer.place()}: the model joins this layer's channels in another order."
    return Difference(
        Cause.REVERSED_CONCAT, layer.index, message, "Reorder layers= in the route before it."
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
