"""Sums, means, maxima and softmaxes, over a map's cells or across its channels."""

import math

import numpy as np

from harness.tracing.lowering import graph
from harness.tracing.lowering.copying import picked
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.lowering import Lowering
from harness.tracing.lowering.idioms import reduced_axes
from harness.tracing.recording.record import Op, Value

_MOST_BRANCHES = 8  # each costs two layers; ResNeSt and SK-Net add up to 4


def mean_or_sum(low: Lowering, op: Op, value: Value) -> Node | None:
    x = op.args["self"]
    source = low.node(x)
    if not value.dtype.is_floating_point:
        return None
    axes = reduced_axes(op)
    count = math.prod(x.shape[axis] for axis in axes)
    are_last = axes == list(range(len(x.shape) - len(axes), len(x.shape)))
    if are_last and count == math.prod(source.shape[1:]):  # all the cells of each channel
        mean = Node("avgpool", [source], (source.shape[0], 1, 1), op)
        return mean if op.name == "mean" else graph.affine(mean, op, count)
    sets = _channel_sets(low, x, axes)
    if sets is None:
        return None
    gain = 1 / count if op.name == "mean" else 1
    if _are_neighbours(sets):
        return graph.made_up(source, op, np.full((*sets.shape, 1, 1), gain))
    if count > _MOST_BRANCHES:
        return None
    total = graph.total([picked(source, op, branch) for branch in sets.T], op)
    return total if gain == 1 else graph.affine(total, op, gain)


def maximum(low: Lowering, op: Op, value: Value) -> Node | None:
    """Over all the channels, as in CBAM. Each round keeps the larger of each two neighbours."""
    sets = _channel_sets(low, op.args["self"], reduced_axes(op)) if len(op.inputs) == 1 else None
    if sets is None or len(sets) > 1:
        return None
    node = low.node(op.args["self"])
    while (channels := node.shape[0]) > 1:
        if channels % 2:  # the first channel takes part twice
            first = graph.made_up(node, op, np.eye(1, channels).reshape(1, -1, 1, 1))
            node = graph.joined([node, first], op)
        # max(a, b) = relu(a) − relu(−a) + relu(b − a)
        pairs = node.shape[0] // 2
        differences = np.tile([[1, 0], [-1, 0], [-1, 1]], (pairs, 1))
        signs = np.tile([1, -1, 1], (pairs, 1))
        terms = graph.made_up(node, op, differences[:, :, None, None], activation="relu")
        node = graph.made_up(terms, op, signs[:, :, None, None])
    return node


def softmax(low: Lowering, op: Op, value: Value) -> Node | None:
    x = op.args["self"]
    source = low.node(x)
    axis = op.args["dim"] % len(x.shape)
    if x.shape[axis] == math.prod(x.shape):
        return Node("softmax", [source], source.shape, op)
    sets = _channel_sets(low, x, [axis])
    if sets is None or sets.shape[1] != 2:
        return None
    # Between two rivals, as in split attention, each one's share is the sigmoid of its lead.
    rivals = np.empty(source.shape[0], int)
    rivals[sets] = sets[:, ::-1]
    lead = graph.total([source, graph.affine(picked(source, op, rivals), op, -1)], op)
    lead.options["activation"] = "logistic"
    return lead


def _channel_sets(low: Lowering, x: Value, axes: list[int]) -> np.ndarray | None:
    """A row for each result, with the channels that meet in it. None if cells meet too."""
    channels = low.channels(x)
    if channels is None or not axes or axes[-1] >= channels.ndim:
        return None
    count = math.prod(channels.shape[axis] for axis in axes)
    return np.moveaxis(channels, axes, range(-len(axes), 0)).reshape(-1, count)


def _are_neighbours(sets: np.ndarray) -> bool:
    return np.array_equal(sets.ravel(), np.arange(sets.size))
