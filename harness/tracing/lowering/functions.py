"""Functions that darknet lacks, built from layers that all the newer forks and OpenCV share.

Each works on equal groups of channels, in every cell alike. Unlike the rewrites, these are not
exact, so each states its error.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node

# We take no logit to be further from 0. Adding this makes one positive, so a ReLU passes it on.
LARGEST_LOGIT = 1000.0
# The largest logit is moved this far below 0, where a sigmoid is nearly exp. Further down, the
# series would be better, but OpenCV's sigmoid is exact only to about 1e-7.
_SIGMOID_SHIFT = 4.0
_KNOT_RATIO = 1.12  # of a reciprocal's neighbouring knots. Its first estimate is within 0.2%.


def mixed(
    input_node: Node,
    matrix: ArrayLike,
    bias: ArrayLike = 0.0,
    activation: str = "linear",
) -> Node:
    """Return activation(matrix · x + bias), for each group x of one channel for each column."""
    matrix = np.asarray(matrix, np.float32)
    groups = input_node.shape[0] // matrix.shape[1]
    kernel = np.tile(matrix, (groups, 1))[:, :, None, None]
    biases = np.tile(np.broadcast_to(bias, len(matrix)), groups)
    return graph.synthetic_conv(input_node, input_node.origin, kernel, biases, activation)


def product(first: Node, second: Node) -> Node:
    return graph.product(first, second, first.origin)


def piecewise_linear(
    input_node: Node,
    argument: ArrayLike,
    function: Callable[[np.ndarray], np.ndarray],
    knots: np.ndarray,
    copies: int = 1,
) -> Node:
    """Return `copies` of function(argument · x), interpolated between rising `knots`.

    Each row of `argument` gives a result. The ReLUs open to the left, so that the steep end of a
    root or a reciprocal is a sum of terms of one sign, in which nothing cancels.
    """
    values = function(knots)
    slopes = np.diff(values) / np.diff(knots)
    bends = np.diff(slopes, append=0)  # how much the slope changes at each knot but the first
    rows = np.repeat(argument, len(bends), axis=0)
    knot_of_row = np.resize(knots[1:], len(rows))
    shortfalls = mixed(input_node, -rows, knot_of_row, "relu")  # relu(knot − argument · x)
    return mixed(shortfalls, np.tile(bends, (copies, 1)), values[-1])


def quotient(pairs: Node, lowest: float, highest: float) -> Node:
    """Return a / b within 3e-6, for each pair of channels (a, b) with b between the limits."""
    count = math.ceil(math.log(highest / lowest, _KNOT_RATIO))
    knots = np.geomspace(lowest, highest, count + 1)
    overshoot = math.log(_KNOT_RATIO) ** 2 / 8  # of the chords, on average
    estimate = piecewise_linear(pairs, [[0, 1]], lambda b: (1 - overshoot) / b, knots, copies=2)
    scaled = product(estimate, pairs)
    # One step of Newton's method: with y near 1 / b, y · (2 − b · y) is nearer.
    rough_quotient = mixed(scaled, [[1, 0]])
    correction = mixed(scaled, [[0, -1]], 2)
    return product(rough_quotient, correction)


def softmax_terms(logits: Node, count: int) -> Node:
    """Return exp(z − the largest z) for each group of `count` logits, within 1e-4 of it or 3e-6."""
    shift = _below_the_largest(logits, count)
    sigmoids = graph.total([shift, logits], shift.origin)
    sigmoids.options["activation"] = "logistic"
    # For u = sigmoid(z), exp(z) is u / (1 − u). Over u's short range, 1 / (1 − u) is nearly a line.
    gain = math.exp(_SIGMOID_SHIFT)
    slope = 1 + 1 / gain
    return product(mixed(sigmoids, [[gain * slope]], gain), sigmoids)


def _below_the_largest(logits: Node, count: int) -> Node:
    """Return what to add to each logit, to take the largest of its group to −_SIGMOID_SHIFT.

    Each layer halves the candidates for the largest, by max(a, b) = a + relu(b − a).
    """
    node = logits
    candidates = np.eye(count)  # each as a sum of the node's channels
    lift = LARGEST_LOGIT
    while len(candidates) > 1:
        firsts = candidates[::2]
        seconds = candidates[1::2]
        leads = seconds - firsts[: len(seconds)]
        bias = [lift] * len(firsts) + [0] * len(leads)
        node = mixed(node, np.vstack([firsts, leads]), bias, "relu")
        candidates = np.hstack([np.eye(len(firsts)), np.eye(len(firsts), len(leads))])
        lift = 0  # the candidates are positive now
    return mixed(node, -candidates.repeat(count, axis=0), LARGEST_LOGIT - _SIGMOID_SHIFT)


def softmax(logits: Node) -> Node:
    """Return the softmax over all the channels, in each cell."""
    count = logits.shape[0]
    if count == 1:
        return graph.ones_like(logits, logits.origin)
    terms = softmax_terms(logits, count)
    one_and_sum = mixed(terms, [np.zeros(count), np.ones(count)], [1, 0])
    reciprocal = quotient(one_and_sum, 1, count)
    return product(mixed(reciprocal, np.ones((count, 1))), terms)


def expected_bin(logits: Node, bins: int) -> Node:
    """Return the mean of 0, 1, 2…, weighted by the softmax of each group of `bins` logits."""
    terms = softmax_terms(logits, bins)
    weighted_and_plain_sum = mixed(terms, [np.arange(bins), np.ones(bins)])
    return quotient(weighted_and_plain_sum, 1, bins)
