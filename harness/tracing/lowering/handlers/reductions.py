"""Sums, means, maxima and softmaxes, over a map's cells or across its channels."""

import math

import numpy as np

from harness.formats.size_limits import ONE_SIZE
from harness.tracing.lowering import graph
from harness.tracing.lowering.copying import picked
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.context import Context
from harness.tracing.lowering.idioms import reduced_axes
from harness.tracing.recording.record import Op, Value

_MOST_BRANCHES = 8  # each costs two layers; ResNeSt and SK-Net add up to 4


def mean_or_sum(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a mean or a sum, over all the cells of each channel or across channels."""
    operand = op.args["self"]
    input_node = context.node(operand)
    if not result.dtype.is_floating_point:
        return None
    channels, height, width = input_node.shape
    axes = reduced_axes(op)
    count = math.prod(operand.shape[axis] for axis in axes)
    rank = len(operand.shape)
    are_last_axes = axes == list(range(rank - len(axes), rank))
    if are_last_axes and count == height * width:
        mean = Node("avgpool", [input_node], (channels, 1, 1), op)
        if op.name == "mean":
            return mean
        mean.size_step = ONE_SIZE
        return graph.affine(mean, op, count)
    sets = _channel_sets(context, operand, axes)
    if sets is None:
        return None
    gain = 1 / count if op.name == "mean" else 1
    return _sum_of_each_set(input_node, op, sets, gain)


def _sum_of_each_set(input_node: Node, op: Op, sets: np.ndarray, gain: float) -> Node | None:
    """Add up neighbouring channels by a grouped convolution, and others by shortcuts."""
    are_neighbours = np.array_equal(sets.ravel(), np.arange(sets.size))
    if are_neighbours:
        return graph.synthetic_conv(input_node, op, np.full((*sets.shape, 1, 1), gain))
    branches = sets.T
    if len(branches) > _MOST_BRANCHES:
        return None
    total = graph.total([picked(input_node, op, branch) for branch in branches], op)
    return total if gain == 1 else graph.affine(total, op, gain)


def maximum(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a maximum over all the channels, as in CBAM, by halving them until one is left."""
    if len(op.inputs) != 1:
        return None
    operand = op.args["self"]
    sets = _channel_sets(context, operand, reduced_axes(op))
    if sets is None or len(sets) > 1:
        return None
    node = context.node(operand)
    while node.shape[0] > 1:
        node = _larger_of_each_pair(node, op)
    return node


def _larger_of_each_pair(node: Node, op: Op) -> Node:
    """Keep the larger of each two neighbouring channels, as relu(a) − relu(−a) + relu(b − a)."""
    channels = node.shape[0]
    if channels % 2:  # the first channel takes part twice
        first = graph.synthetic_conv(node, op, np.eye(1, channels).reshape(1, -1, 1, 1))
        node = graph.joined([node, first], op)
    pairs = node.shape[0] // 2
    differences = np.tile([[1, 0], [-1, 0], [-1, 1]], (pairs, 1))
    signs = np.tile([1, -1, 1], (pairs, 1))
    terms = graph.synthetic_conv(node, op, differences[:, :, None, None], activation="relu")
    return graph.synthetic_conv(terms, op, signs[:, :, None, None])


def softmax(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a softmax over a whole tensor, or between pairs of channels as in split attention."""
    operand = op.args["self"]
    input_node = context.node(operand)
    axis = op.args["dim"] % len(operand.shape)
    if operand.shape[axis] == math.prod(operand.shape):
        return Node("softmax", [input_node], input_node.shape, op)
    pairs = _channel_sets(context, operand, [axis])
    if pairs is None or pairs.shape[1] != 2:
        return None
    # The softmax of a and b gives sigmoid(a − b) for a.
    partners = np.empty(input_node.shape[0], int)
    partners[pairs] = pairs[:, ::-1]
    negated_partners = graph.affine(picked(input_node, op, partners), op, -1)
    node = graph.total([input_node, negated_partners], op)
    node.options["activation"] = "logistic"
    return node


def _channel_sets(context: Context, operand: Value, axes: list[int]) -> np.ndarray | None:
    """Return a row for each output channel, with the input channels that `axes` reduce to it.

    The result is None if the axes reduce cells too.
    """
    channels = context.channel_numbers(operand)
    if channels is None or not axes or axes[-1] >= channels.ndim:
        return None
    count = math.prod(channels.shape[axis] for axis in axes)
    last_axes = range(-len(axes), 0)
    return np.moveaxis(channels, axes, last_axes).reshape(-1, count)
