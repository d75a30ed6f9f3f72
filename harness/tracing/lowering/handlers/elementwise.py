"""Activations, arithmetic with constants, and sums and products of two maps."""

import math

import numpy as np
import torch

from harness.tracing.lowering import graph, idioms
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.lowering import Lowering
from harness.tracing.recording.record import Op, Value


def activation(low: Lowering, op: Op, value: Value) -> Node | None:
    options = idioms.activation(op)
    if not options or len(op.inputs) > 1:
        return None
    if np.size(options.get("slope", 0)) > 1 and not low.spatial(op.inputs[0]):
        return None
    node = low.open(op.inputs[0])
    if not node or not (node.params or node.kind == "shortcut"):
        node = graph.affine(low.node(op.inputs[0]), op)
    node.options |= options
    node.activator = op
    return node


def arithmetic(low: Lowering, op: Op, value: Value) -> Node | None:
    if len(op.inputs) == 2:
        return _of_two_maps(low, op, value)
    x = op.inputs[0]
    source = low.node(x)
    line = _gain_and_offset(op, source.shape[0]) if x.shape == value.shape else None
    if not line:
        return None
    gain, offset = line
    if (node := low.open(x)) and node.params:
        graph.rescale(node, gain, offset)
        return node
    if (gain == 1).all() and not offset.any() and not low.literal:  # RepConv adds a plain 0
        return source
    return graph.affine(source, op, gain, offset)


def _gain_and_offset(op: Op, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """For each channel, if the operation's constant is the same all over it."""
    a = op.args
    x = op.inputs[0]
    is_first = a["self"] is x
    if a.get("rounding_mode") or (op.name == "div" and not is_first):
        return None
    other = a.get("other", -1) if is_first else a["self"]  # negation multiplies by −1
    table = torch.as_tensor(other).detach().double().expand(x.shape).reshape(channels, -1)
    if not (table == table[:, :1]).all():
        return None
    constant = table[:, 0].numpy()
    if op.name in ("mul", "div", "neg"):
        return 1 / constant if op.name == "div" else constant, np.zeros(channels)
    # self ± alpha · other, or for rsub, other − alpha · self
    factor = a["alpha"] * (1 if op.name == "add" else -1)
    if is_first == (op.name == "rsub"):
        return np.full(channels, float(factor)), constant
    return np.ones(channels), constant * factor


def _of_two_maps(low: Lowering, op: Op, value: Value) -> Node | None:
    first, second = op.inputs
    if len(first.shape) != len(second.shape):
        return None
    a, b = low.node(first), low.node(second)
    if first.shape == second.shape and a.shape == b.shape:
        return _cell_by_cell(op, a, b)
    gate, gated = sorted(op.inputs, key=lambda x: math.prod(x.shape))
    if op.name != "mul" or gated.shape != value.shape:
        return None
    return _gated(low, op, gate, gated)


def _cell_by_cell(op: Op, a: Node, b: Node) -> Node | None:
    if op.name == "mul":
        return graph.product(a, b, op)
    if op.name not in ("add", "sub"):
        return None
    gain = op.args["alpha"] * (1 if op.name == "add" else -1)
    return graph.total([a, b if gain == 1 else graph.affine(b, op, gain)], op)


def _gated(low: Lowering, op: Op, gate: Value, gated: Value) -> Node | None:
    """By one number for each channel, or one for each cell."""
    factors, source = low.node(gate), low.node(gated)
    channels, height, width = source.shape
    if not low.spatial(gated) and gated.shape[-2:] != (height, width):
        return None
    cell_axes = 1 if low.spatial(gated) and len(gated.shape) == 3 else 2
    same_channels = gate.shape[:-cell_axes] == gated.shape[:-cell_axes]
    same_cells = gate.shape[-cell_axes:] == gated.shape[-cell_axes:]
    if same_channels and factors.shape == (channels, 1, 1):
        return Node("scale_channels", [factors, source], source.shape, op)
    is_spatial = low.spatial(gate) and low.spatial(gated)
    if factors.shape != (1, height, width) or not (same_cells or is_spatial):
        return None
    if low.literal:
        return Node("scale_channels", [factors, source], source.shape, op, {"scale_wh": 1})
    # OpenCV lacks scale_wh, so each channel gets a copy of the gate.
    copies = graph.made_up(factors, op, np.ones((channels, 1, 1, 1)))
    return graph.product(copies, source, op)
