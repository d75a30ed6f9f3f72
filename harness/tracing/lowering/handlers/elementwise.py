"""Activations, arithmetic with constants, and sums and products of two maps."""

import math
from typing import Any

import numpy as np
import torch

from harness.formats.params import Params
from harness.tracing.lowering import folding, graph, idioms
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.context import Context
from harness.tracing.recording.record import Op, Value

_FROZEN_EPS = 1e-5  # for a frozen batch norm that does not say. Any value gives the same function


def activation(context: Context, op: Op, result: Value) -> Node | None:
    """Give the activation to the layer before it, or else to a new layer that only copies."""
    options = idioms.activation(op)
    if not options or len(op.inputs) > 1:
        return None
    operand = op.inputs[0]
    has_slope_by_channel = np.size(options.get("slope", 0)) > 1
    if has_slope_by_channel and not context.feature_map(operand):
        return None
    node = context.extendable(operand)
    if not node or not (node.params or node.kind == "shortcut"):
        node = graph.affine(context.node(operand), op)
    node.options |= options
    node.activator = op
    return node


def arithmetic(context: Context, op: Op, result: Value) -> Node | None:
    """Lower +, −, × or ÷, of two maps or of a map and a constant."""
    if len(op.inputs) == 2:
        return _of_two_maps(context, op, result)
    return _with_constant(context, op, result)


def _with_constant(context: Context, op: Op, result: Value) -> Node | None:
    """Fold the constant into the weights of the layer before, or else give it a layer."""
    operand = op.inputs[0]
    input_node = context.node(operand)
    if operand.shape != result.shape:
        return None
    gain_and_offset = _gain_and_offset(op, channels=input_node.shape[0])
    if not gain_and_offset:
        return None
    gain, offset = gain_and_offset
    if context.extendable(operand) and input_node.params:
        if op.module in context.norms:
            _keep_statistics(context, input_node, context.norms[op.module])
        folding.rescale(input_node, gain, offset)
        return input_node
    changes_nothing = (gain == 1).all() and not offset.any()  # RepConv adds a plain 0
    if changes_nothing and not context.literal:
        return input_node
    return graph.affine(input_node, op, gain, offset)


def _keep_statistics(context: Context, node: Node, frozen_norm: Any) -> None:
    """Give the node a batch norm that has a frozen one's statistics, and changes nothing yet.

    A frozen batch norm is written as a product and a sum. Folded into the kernel, they would lose
    the statistics, which are the evidence of how the training images were scaled.
    """
    weights = node.params
    assert weights
    norm = context.params(mean=frozen_norm.running_mean, variance=frozen_norm.running_var)
    mean = norm.arrays["mean"]
    variance = norm.arrays["variance"]
    if weights.normalised or node.altered or not mean.shape == variance.shape == node.shape[:1]:
        return
    eps = getattr(frozen_norm, "eps", 0) or _FROZEN_EPS
    undoing = {"gamma": np.sqrt(variance + np.float32(eps)), "beta": mean}
    node.params = Params(weights.arrays | norm.arrays | undoing, eps, weights.keys | norm.keys)


def _gain_and_offset(op: Op, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the operation as gain · x + offset for each channel, if it has that form."""
    operand = op.inputs[0]
    map_is_self = op.args["self"] is operand
    if op.args.get("rounding_mode") or (op.name == "div" and not map_is_self):
        return None
    # Negation has no other argument, and multiplies by −1.
    argument = op.args.get("other", -1) if map_is_self else op.args["self"]
    by_cell = torch.as_tensor(argument).detach().double().expand(operand.shape)
    by_channel = by_cell.reshape(channels, -1)
    if not (by_channel == by_channel[:, :1]).all():
        return None
    constant = by_channel[:, 0].numpy()

    if op.name in ("mul", "neg"):
        return constant, np.zeros(channels)
    if op.name == "div":
        return 1 / constant, np.zeros(channels)
    # `add` and `sub` give self ± alpha · other, and `rsub` gives other − alpha · self.
    alpha_scales_map = map_is_self if op.name == "rsub" else not map_is_self
    if alpha_scales_map:
        return np.full(channels, float(_signed_alpha(op))), constant
    return np.ones(channels), constant * _signed_alpha(op)


def _signed_alpha(op: Op) -> float:
    """Return the factor of the second term, in a sum or a difference."""
    return op.args["alpha"] if op.name == "add" else -op.args["alpha"]


def _of_two_maps(context: Context, op: Op, result: Value) -> Node | None:
    first, second = op.inputs
    if len(first.shape) != len(second.shape):
        return None
    first_node = context.node(first)
    second_node = context.node(second)
    if first.shape == second.shape and first_node.shape == second_node.shape:
        return _cell_by_cell(op, first_node, second_node)
    gate, gated = sorted(op.inputs, key=lambda operand: math.prod(operand.shape))
    if op.name != "mul" or gated.shape != result.shape:
        return None
    return _gated(context, op, gate, gated)


def _cell_by_cell(op: Op, first: Node, second: Node) -> Node | None:
    if op.name == "mul":
        return graph.product(first, second, op)
    if op.name not in ("add", "sub"):
        return None
    gain = _signed_alpha(op)
    if gain != 1:
        second = graph.affine(second, op, gain)
    return graph.total([first, second], op)


def _gated(context: Context, op: Op, gate: Value, gated: Value) -> Node | None:
    """Lower a product with a gate that has one number for each channel, or one for each cell."""
    gate_node = context.node(gate)
    gated_node = context.node(gated)
    channels, height, width = gated_node.shape
    gated_is_map = context.feature_map(gated) is not None
    if not gated_is_map and gated.shape[-2:] != (height, width):
        return None
    cell_axes = 1 if gated_is_map and len(gated.shape) == 3 else 2
    input_nodes = [gate_node, gated_node]

    same_channels = gate.shape[:-cell_axes] == gated.shape[:-cell_axes]
    if same_channels and gate_node.shape == (channels, 1, 1):
        return Node("scale_channels", input_nodes, gated_node.shape, op)

    same_cells = gate.shape[-cell_axes:] == gated.shape[-cell_axes:]
    both_are_maps = gated_is_map and context.feature_map(gate) is not None
    if gate_node.shape != (1, height, width) or not (same_cells or both_are_maps):
        return None
    if context.literal:
        return Node("scale_channels", input_nodes, gated_node.shape, op, {"scale_wh": 1})
    # OpenCV lacks scale_wh, so each channel gets a copy of the gate.
    copies = graph.synthetic_conv(gate_node, op, np.ones((channels, 1, 1, 1)))
    return graph.product(copies, gated_node, op)
