"""Splits, shuffles and space-to-depth in layers whose cost grows only with the channels.

What to copy is given as `picks`. That has a row for each output channel, with the input's channel,
and the row and column within each block of `stride` × `stride` cells.

One convolution can copy any channels, but its kernel has a row for each output and a column for
each input. So the output is cut into equal runs, and the input into equal parts, which a route
takes for nothing. What one run needs from one part is then often a grouped convolution's work.
A shuffle of two halves, for example, spreads each half over every other channel and adds them.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op

_MOST_PIECES = 16  # runs or parts; ShuffleNet has up to 8 groups, and a split then halves them
_MOST_CHANNELS = 1 << 14  # more are a flattened map, which no plan makes cheap
# A layer is counted as this many multiplications for each value that it writes, and as if it
# wrote this many channels at least. Both are judgements, which make one plain convolution the
# cheapest way to copy a few channels.
_WRITING_COST = 8
_FEWEST_CHANNELS = 16


@dataclass
class _Term:
    """What one run of the output takes from one part of the input."""

    part: int
    filters: np.ndarray  # which of the run's channels
    picks: np.ndarray  # for each of those, the part's channel, a row and a column
    groups: int  # of its convolution; 0 if it needs none, because the run is simply the part


@dataclass
class _Plan:
    """One way to cut up a copy. Each run of the output is the sum of its terms."""

    parts: int
    part_length: int
    run_length: int
    kernel_size: int
    runs: list[list[_Term]]

    def kernel_shape(self, term: _Term) -> tuple[int, int, int, int]:
        return self.run_length, self.part_length // term.groups, self.kernel_size, self.kernel_size

    def kernel_values(self) -> int:
        convolutions = [term for run in self.runs for term in run if term.groups]
        return sum(math.prod(self.kernel_shape(term)) for term in convolutions)

    def layer_widths(self) -> list[int]:
        """Return the number of channels that each of the plan's layers writes."""
        widths = []
        for run in self.runs:
            routes = len(run) if self.parts > 1 else 0
            convolutions = sum(1 for term in run if term.groups)
            shortcuts = len(run) - 1
            widths += [self.part_length] * routes
            widths += [self.run_length] * (convolutions + shortcuts)
        if len(self.runs) > 1:  # a route joins them
            widths.append(len(self.runs) * self.run_length)
        return widths

    def cost(self) -> int:
        """Return the cost in multiplications for each cell."""
        written = sum(max(width, _FEWEST_CHANNELS) for width in self.layer_widths())
        return self.kernel_values() + _WRITING_COST * written


def copied(
    input_node: Node, origin: Op, picks: np.ndarray, stride: int, literal: bool = False
) -> Node:
    """Return the cheapest layers that copy `picks`.

    With `literal`, it is one layer wherever that layer's kernel is affordable.
    """
    channels = input_node.shape[0]
    if stride == 1 and (part := _as_one_part(input_node, origin, picks[:, 0])):
        return part
    wants_one_layer = literal and graph.is_affordable(_selection_shape(picks, channels))
    if wants_one_layer or len(picks) > _MOST_CHANNELS:
        return selection(input_node, origin, picks, stride)
    plan = _cheapest_plan(picks.astype(np.int64).tobytes(), channels, stride)
    if not graph.is_affordable([plan.kernel_values()]):
        return selection(input_node, origin, picks, stride)  # which says how large it would be
    runs = []
    for terms in plan.runs:
        nodes = [_term_node(input_node, origin, plan, term, stride) for term in terms]
        runs.append(graph.total(nodes, origin))
    node = graph.joined(runs, origin)
    if stride == 1:
        node.reordered = _as_reordering(input_node, origin, picks[:, 0], plan)
    return node


def picked(input_node: Node, origin: Op, channels: np.ndarray) -> Node:
    """Return the cheapest layers that give these channels, in this order."""
    return copied(input_node, origin, channel_picks(channels), stride=1)


def channel_picks(channels: np.ndarray) -> np.ndarray:
    """Return the picks that copy these channels, and leave each cell where it is."""
    picks = np.zeros((channels.size, 3), int)
    picks[:, 0] = channels.ravel()
    return picks


def selection(input_node: Node, origin: Op, picks: np.ndarray, stride: int = 1) -> Node:
    """Return one convolution that copies. Its kernel grows with the square of the channels."""
    channels, height, width = input_node.shape
    kernel_shape = _selection_shape(picks, channels)
    if not graph.is_affordable(kernel_shape):
        size = _kernel_size(picks)
        shape = (len(picks), (height - size) // stride + 1, (width - size) // stride + 1)
        return graph.oversized(input_node, shape, origin, "this rearrangement", kernel_shape)
    kernel = np.zeros(kernel_shape, np.float32)
    kernel[np.arange(len(picks)), *picks.T] = 1
    return graph.synthetic_conv(input_node, origin, kernel, stride=(stride, stride))


def _selection_shape(picks: np.ndarray, channels: int) -> tuple[int, int, int, int]:
    size = _kernel_size(picks)
    return len(picks), channels, size, size


def _kernel_size(picks: np.ndarray) -> int:
    return int(picks[:, 1:].max()) + 1


def _as_one_part(input_node: Node, origin: Op, channels: np.ndarray) -> Node | None:
    """Return a grouped route, if the channels are just one of the input's equal parts."""
    length = len(channels)
    count, remainder = divmod(input_node.shape[0], length)
    number = int(channels[0]) // length
    if remainder or not np.array_equal(channels, number * length + np.arange(length)):
        return None
    return graph.part(input_node, origin, count, number)


@functools.lru_cache(256)  # a model repeats its shuffles, and is lowered once for each fork
def _cheapest_plan(picks_as_bytes: bytes, channels: int, stride: int) -> _Plan:
    picks = np.frombuffer(picks_as_bytes, np.int64).reshape(-1, 3)
    plans = (
        _plan(picks, channels, runs, parts, stride)
        for runs in _piece_counts(len(picks))
        for parts in _piece_counts(channels)
    )
    return min(plans, key=_Plan.cost)


def _piece_counts(length: int) -> list[int]:
    """Return the numbers of equal pieces that this many channels can be cut into."""
    return [count for count in range(1, _MOST_PIECES + 1) if length % count == 0]


def _plan(picks: np.ndarray, channels: int, runs: int, parts: int, stride: int) -> _Plan:
    part_length = channels // parts
    run_length = len(picks) // runs
    terms = [_terms(run, part_length, stride) for run in np.split(picks, runs)]
    return _Plan(parts, part_length, run_length, _kernel_size(picks), terms)


def _terms(run: np.ndarray, part_length: int, stride: int) -> list[_Term]:
    """Return a term for each part of the input that this run of picks reads."""
    part_of_pick = run[:, 0] // part_length
    terms = []
    for part in np.unique(part_of_pick).tolist():
        filters = np.flatnonzero(part_of_pick == part)
        picks = run[filters] - (part * part_length, 0, 0)
        channels = picks[:, 0]
        is_whole_part = len(filters) == len(run) == part_length
        if stride == 1 and is_whole_part and np.array_equal(filters, channels):
            groups = 0
        else:
            groups = _most_groups(filters, len(run), channels, part_length)
        terms.append(_Term(part, filters, picks, groups))
    return terms


def _most_groups(
    filters: np.ndarray, run_length: int, channels: np.ndarray, part_length: int
) -> int:
    """Return the most groups for which each filter finds its channel in its own group."""
    common = math.gcd(run_length, part_length)
    counts = np.arange(common, 1, -1)
    divisors = counts[common % counts == 0]
    for groups in divisors.tolist():
        filter_groups = filters // (run_length // groups)
        channel_groups = channels // (part_length // groups)
        if np.array_equal(filter_groups, channel_groups):
            return groups
    return 1


def _term_node(input_node: Node, origin: Op, plan: _Plan, term: _Term, stride: int) -> Node:
    part = graph.part(input_node, origin, plan.parts, term.part)
    if not term.groups:
        return part
    kernel = np.zeros(plan.kernel_shape(term), np.float32)
    channels, rows, columns = term.picks.T
    kernel[term.filters, channels % kernel.shape[1], rows, columns] = 1
    return graph.synthetic_conv(part, origin, kernel, stride=(stride, stride))


def _as_reordering(
    input_node: Node, origin: Op, channels: np.ndarray, plan: _Plan
) -> tuple[Node, np.ndarray] | None:
    """Return `Node.reordered`, if the channels are those of whole parts in another order.

    A convolution that follows can then read those parts instead.
    """
    used_parts = np.unique(channels // plan.part_length).tolist()
    if not len(channels) == len(np.unique(channels)) == len(used_parts) * plan.part_length:
        return None
    positions = np.argsort(np.argsort(channels))  # the rank of each channel
    if len(used_parts) == plan.parts:
        return input_node, positions
    parts = [graph.part(input_node, origin, plan.parts, number) for number in used_parts]
    return graph.joined(parts, origin), positions
