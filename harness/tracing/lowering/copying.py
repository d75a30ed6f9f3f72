"""Splits, shuffles and space-to-depth in layers whose cost grows only with the channels.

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
# wrote this many channels at least. So a few channels are copied by one plain convolution.
_WRITING_COST = 8
_FEWEST_CHANNELS = 16


@dataclass
class _Term:
    """What one run of the output takes from one part of the input."""

    part: int
    filters: np.ndarray  # which of the run's channels
    picks: np.ndarray  # for each of those, the part's channel, a row and a column
    groups: int  # 0 if the run is simply the part


@dataclass
class _Plan:
    parts: int
    part_length: int
    run_length: int
    size: int
    runs: list[list[_Term]]

    def kernel_shape(self, term: _Term) -> tuple[int, int, int, int]:
        return self.run_length, self.part_length // term.groups, self.size, self.size

    def kernel_values(self) -> int:
        terms = [term for run in self.runs for term in run if term.groups]
        return sum(math.prod(self.kernel_shape(term)) for term in terms)

    def cost(self) -> int:
        """In multiplications for each cell."""
        written = [len(self.runs) * self.run_length] if len(self.runs) > 1 else []
        for run in self.runs:
            written += [self.part_length for _ in run if self.parts > 1]
            written += [self.run_length for term in run if term.groups]
            written += [self.run_length for _ in run[1:]]
        writing = sum(max(channels, _FEWEST_CHANNELS) for channels in written)
        return self.kernel_values() + _WRITING_COST * writing


def copied(source: Node, origin: Op, picks: np.ndarray, stride: int, literal: bool = False) -> Node:
    """As `graph.selection`, which is what `literal` asks for wherever its kernel fits."""
    channels = source.shape[0]
    count, rest = divmod(channels, len(picks))
    number = int(picks[0, 0]) // len(picks)
    run = number * len(picks) + np.arange(len(picks))
    if stride == 1 and not rest and np.array_equal(picks[:, 0], run):
        return graph.part(source, origin, count, number)
    size = int(picks[:, 1:].max()) + 1
    if len(picks) > _MOST_CHANNELS or (literal and graph.fits((len(picks), channels, size, size))):
        return graph.selection(source, origin, picks, stride)
    plan = _cheapest_plan(picks.astype(np.int64).tobytes(), channels, stride)
    if not graph.fits([plan.kernel_values()]):
        return graph.selection(source, origin, picks, stride)  # which says how large it would be
    runs = [
        graph.total([_built(source, origin, plan, term, stride) for term in terms], origin)
        for terms in plan.runs
    ]
    node = graph.joined(runs, origin)
    if stride == 1:
        node.reordered = _as_reordering(source, origin, picks[:, 0], plan)
    return node


def picked(source: Node, origin: Op, channels: np.ndarray) -> Node:
    """These channels, in this order."""
    picks = np.zeros((channels.size, 3), int)
    picks[:, 0] = channels.ravel()
    return copied(source, origin, picks, stride=1)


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
    return [count for count in range(1, _MOST_PIECES + 1) if length % count == 0]


def _plan(picks: np.ndarray, channels: int, runs: int, parts: int, stride: int) -> _Plan:
    size = int(picks[:, 1:].max()) + 1
    plan = _Plan(parts, channels // parts, len(picks) // runs, size, [])
    for run in np.split(picks, runs):
        owners = run[:, 0] // plan.part_length
        terms = []
        for part in np.unique(owners).tolist():
            filters = np.flatnonzero(owners == part)
            own = run[filters] - (part * plan.part_length, 0, 0)
            terms.append(_Term(part, filters, own, _most_groups(plan, filters, own[:, 0], stride)))
        plan.runs.append(terms)
    return plan


def _most_groups(plan: _Plan, filters: np.ndarray, channels: np.ndarray, stride: int) -> int:
    """The most for which each filter finds its channel in its own group."""
    is_whole = len(filters) == plan.run_length == plan.part_length
    if stride == 1 and is_whole and np.array_equal(filters, channels):
        return 0
    common = math.gcd(plan.run_length, plan.part_length)
    counts = np.arange(common, 1, -1)
    for groups in counts[common % counts == 0].tolist():
        filter_groups = filters // (plan.run_length // groups)
        if np.array_equal(filter_groups, channels // (plan.part_length // groups)):
            return groups
    return 1


def _built(source: Node, origin: Op, plan: _Plan, term: _Term, stride: int) -> Node:
    part = graph.part(source, origin, plan.parts, term.part)
    if not term.groups:
        return part
    kernel = np.zeros(plan.kernel_shape(term), np.float32)
    channels, rows, columns = term.picks.T
    kernel[term.filters, channels % kernel.shape[1], rows, columns] = 1
    return graph.made_up(part, origin, kernel, stride=(stride, stride))


def _as_reordering(
    source: Node, origin: Op, channels: np.ndarray, plan: _Plan
) -> tuple[Node, np.ndarray] | None:
    """If the channels are whole parts in another order, a kernel can read those parts instead."""
    used = np.unique(channels // plan.part_length).tolist()
    if not len(channels) == len(np.unique(channels)) == len(used) * plan.part_length:
        return None
    positions = np.argsort(np.argsort(channels))
    if len(used) == plan.parts:
        return source, positions
    parts = [graph.part(source, origin, plan.parts, number) for number in used]
    return graph.joined(parts, origin), positions
