"""Tie a model to a cfg: each layer's arrays, where its output appears, and what differs.

A model may concatenate channels in another order than the cfg's route. That order is carried along
to the kernels that read it, and those are permuted, so that the cfg computes the same.
"""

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
from harness.tracing.heads.evidence import BoxEvidence, compare_heads, gather_evidence
from harness.tracing.heads.grids import raw_heads
from harness.tracing.heads.layers import is_expressible
from harness.tracing.heads.outputs import final_outputs, is_raw, raw_outputs
from harness.tracing.lowering.graph import Node
from harness.tracing.matching.differences import layer_differences, strip_preprocessing
from harness.tracing.matching.match import REORG_KINDS, Link, Match, Mismatch, in_cfg_order, match
from harness.tracing.matching.structure import flat_inputs
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value, trace
from harness.tracing.writing.styles import likely_styles

Order = np.ndarray | None  # the model's channel for each of darknet's; None where they agree


@dataclass
class Binding:
    """What each layer of a cfg is in a model."""

    model: Model
    nodes: dict[int, Node]  # by layer
    params: dict[int, Params] = field(default_factory=dict)
    unfused: dict[int, Params] = field(default_factory=dict)  # where the cfg lacks the batch norm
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
    """Tie the model to the cfg, or raise `Mismatch` if their structures differ.

    A caller that has the trace or the evidence already may pass them, to save time.
    """
    traced = traced or trace(model, net.shape)
    if net.heads:
        evidence = evidence or gather_evidence(model, traced, raw_heads(traced), net.classes)
        ends = evidence.heads
    elif is_raw(net):
        ends = raw_outputs(traced)
    else:
        ends = final_outputs(traced)
    if not ends:
        raise Mismatch("The model returns nothing that it computed from its input. Check forward.")
    binding, matched = _closest_binding(model, net, traced, ends, _likely_decodings(net, evidence))
    binding.ends = ends
    if evidence:
        heads = _heads_in_model_order(net, matched)
        findings = compare_heads(net, heads, evidence)
        binding.feeders = [head.input_indices[0] for head in heads]
        binding.decoder = evidence.decoder
        binding.differences += findings.differences
        binding.claims = findings.claims
    binding.differences.sort(key=lambda difference: difference.layer or 0)
    return binding


def _closest_binding(
    model: Model,
    net: Network,
    traced: Trace,
    ends: list[Value],
    likely_decodings: list[list[Decoding] | None],
) -> tuple[Binding, Match]:
    """Try each way of writing the model, and return the first with the fewest differences.

    If none has the cfg's structure, raise the mismatch of the one that got furthest.
    """
    attempts: list[tuple[Binding, Match]] = []
    errors: list[Mismatch] = []
    for style, decodings in itertools.product(likely_styles(net), likely_decodings):
        try:
            binding, matched = _bind_graph(model, net, style.nodes(traced, ends, decodings))
        except Mismatch as error:
            errors.append(error)
            continue
        binding.decodings = decodings
        if not binding.differences:
            return binding, matched
        attempts.append((binding, matched))
    if not attempts:
        raise max(errors, key=lambda error: error.progress)
    return min(attempts, key=lambda attempt: len(attempt[0].differences))


def _likely_decodings(net: Network, evidence: BoxEvidence | None) -> list[list[Decoding] | None]:
    """Return what the layers between the model's heads and the cfg's may stand for.

    Each choice has a decoding for each head, or is None for no such layers.
    """
    if not evidence:
        return [None]
    if evidence.decoder:
        measured = evidence.decoder.heads
        if measured and all(map(is_expressible, evidence.heads, measured)):
            return [measured]
        return [None]
    first_head = evidence.heads[0]
    if not isinstance(first_head, JoinedHead):
        return [None]
    stated = Decoding.of(net, net.heads[0])
    choices = [replace(stated, softmax=False), replace(stated, softmax=True)]
    head_count = len(evidence.heads)
    return [[choice] * head_count for choice in choices if is_expressible(first_head, choice)]


def _heads_in_model_order(net: Network, matched: Match) -> list[Layer]:
    links = in_cfg_order(matched.outputs)
    by_position = {link.model_position: head for head, link in zip(net.heads, links, strict=True)}
    return [by_position[position] for position in sorted(by_position)]


def _bind_graph(model: Model, net: Network, ends: list[Node]) -> tuple[Binding, Match]:
    """Tie the cfg to the model as one style has written it."""
    preprocessing = strip_preprocessing(net, ends)
    matched = match(net, ends)
    binding = Binding(model, matched.nodes, orders={IMAGE: None}, differences=preprocessing)
    for layer in net.layers:
        if node := matched.nodes.get(layer.index):
            cfg_node = matched.cfg_nodes[layer.index]
            binding.differences += layer_differences(net, layer, cfg_node, node)
            _add_layer(binding, layer, node, in_cfg_order(matched.inputs[layer.index]))
    for layer in net.weighted:
        if layer.index not in binding.params:
            raise Mismatch(f"{layer.place()}: no output of the cfg needs this layer. Remove it.")
    for link in in_cfg_order(matched.outputs):
        if binding.orders[link.layer] is not None:
            binding.differences.append(_unrepairable(net.layers[link.layer]))
    return binding, matched


def _add_layer(binding: Binding, layer: Layer, node: Node, links: list[Link]) -> None:
    """Note the layer's arrays, and the order of the channels that it reads and writes."""
    input_orders = [binding.orders[link.layer] for link in links]
    binding.inputs[layer.index] = input_orders[0]
    if layer.kind == "route" and layer["groups"] == 1:
        positions = [link.model_position for link in links]
        if positions != sorted(positions):
            binding.reversed.append(layer.index)
        order = _concatenated_order(node, positions, input_orders)
    elif node.params and (layer.arrays or "owner" in layer.options):
        order = _add_params(binding, layer, node, input_orders[0])
    elif _passes_order_on(layer, input_orders):
        order = input_orders[0]
    else:
        binding.differences.append(_unrepairable(layer))
        order = None
    binding.orders[layer.index] = order


def _concatenated_order(node: Node, positions: list[int], input_orders: list[Order]) -> Order:
    """Return a route's order, given where the model has each of its inputs, and their orders."""
    widths = [input_node.shape[0] for input_node in flat_inputs(node)]
    parts = []
    for position, input_order in zip(positions, input_orders, strict=True):
        start = sum(widths[:position])
        channels = np.arange(widths[position]) if input_order is None else input_order
        parts.append(start + channels)
    order = np.hstack(parts)
    return None if np.array_equal(order, np.arange(len(order))) else order


def _add_params(binding: Binding, layer: Layer, node: Node, order: Order) -> Order:
    """Note the layer's arrays, permuted for an input in this order. Return its output's order."""
    params = _params_for_layer(node, layer)
    if order is None and node.params and node.params.normalised and not params.normalised:
        binding.unfused[layer.index] = node.params
    output_order = None
    if order is not None:
        groups = layer.options.get("groups")
        if groups in (None, 1) and "kernel" in params.arrays:  # every filter reads every channel
            params = permute_inputs(params, order)
        elif groups in (None, len(order)) and len(order) == layer.shape[0]:  # each reads its own
            arrays = {name: array[order] for name, array in params.arrays.items()}
            params = replace(params, arrays=arrays)
            node.altered = True
            output_order = order
        else:
            binding.differences.append(_unrepairable(layer))
    binding.params[layer.index] = params
    return output_order


def _passes_order_on(layer: Layer, input_orders: list[Order]) -> bool:
    """Return whether a layer without weights computes the same on inputs in these orders."""
    reordered = [order for order in input_orders if order is not None]
    if not reordered:
        return True
    moves_channels = layer.kind in ("route", *REORG_KINDS)
    if moves_channels or len(reordered) != len(input_orders):
        return False
    return all(np.array_equal(order, reordered[0]) for order in reordered)


def _unrepairable(layer: Layer) -> Difference:
    message = f"{layer.place()}: the model joins this layer's channels in another order."
    fix = "Reorder layers= in the route before it."
    return Difference(Cause.REVERSED_CONCAT, layer.index, message, fix)


def permute_inputs(params: Params, order: np.ndarray) -> Params:
    """Return the params with the kernel's input channels in this order."""
    kernel = params.arrays["kernel"]
    by_channel = kernel.reshape(len(kernel), len(order), -1)
    permuted = by_channel[:, order].reshape(kernel.shape)
    return replace(params, arrays=params.arrays | {"kernel": permuted})


def _params_for_layer(node: Node, layer: Layer) -> Params:
    """Return the node's arrays in the layer's shapes. A batch norm that the cfg lacks is fused."""
    assert node.params
    params = node.params
    if params.normalised and layer.kind != "batchnorm" and not layer["batch_normalize"]:
        params = params.fused()
        node.altered = True
    if "kernel" not in layer.arrays:
        return params
    kernel = params.arrays["kernel"].reshape(layer.arrays["kernel"])
    return replace(params, arrays=params.arrays | {"kernel": kernel})
