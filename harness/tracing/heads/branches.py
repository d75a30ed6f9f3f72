"""Heads that a model computes in separate branches, for boxes, objectness and classes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.errors import BadInput
from harness.tracing.recording.record import Op, Value

BOX_ENTRIES = 4  # x, y, width and height; or the distances to the left, top, right and bottom
_FEWEST_BINS = 2


@dataclass(frozen=True)
class Joining:
    """One reading of the branches on a grid. Each branch holds its anchors in turn."""

    order: tuple[int, ...]  # of the branches for boxes, objectness (if there is one) and classes
    anchors: int
    classes: int
    bins: int = 0  # of the distribution that gives each distance, in a head without objectness
    shares_classes: bool = False  # all of a cell's anchors have the same class scores

    @property
    def widths(self) -> list[int]:
        """How many of a candidate's entries each branch holds."""
        if self.bins:
            return [BOX_ENTRIES * self.bins, self.classes]
        return [BOX_ENTRIES, 1, self.classes]


class JoinedHead(Value):
    """The head that the branches amount to, with each anchor's entries in turn.

    The model never computes this tensor, but it can be probed as any other head is.
    """

    def __init__(self, on_one_grid: Sequence[Value], joining: Joining) -> None:
        self.joining = joining
        self.branches = [on_one_grid[position] for position in joining.order]
        first = self.branches[0].op
        number = max(branch.op.number for branch in self.branches)
        op = Op(number, "box decoding", {"branches": self.branches}, None, first.module)
        op.source = first.source
        channels = joining.anchors * sum(joining.widths)
        super().__init__(op, 0, (1, channels, *self.branches[0].shape[2:]))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """The head's values, from those of its branches."""
        grid = self.shape[2:]
        by_anchor = [
            tensor.reshape(-1, width, *grid).expand(self.joining.anchors, width, *grid)
            for tensor, width in zip(tensors, self.joining.widths, strict=True)
        ]
        return torch.cat(by_anchor, 1).reshape(self.shape)

    def split(self, values: Tensor) -> list[Tensor]:
        """The reverse of `join`. Shared classes are taken from the first anchor."""
        by_anchor = values.reshape(self.joining.anchors, -1, *self.shape[2:])
        parts = list(by_anchor.split(self.joining.widths, 1))
        if self.joining.shares_classes:
            parts[-1] = parts[-1][:1]
        return parts


def branches_of(heads: Sequence[Value]) -> list[Value]:
    """The values that the model really computes for these heads."""
    return [
        branch
        for head in heads
        for branch in (head.branches if isinstance(head, JoinedHead) else [head])
    ]


def joinings(convolutions: Sequence[Value]) -> list[list[JoinedHead]]:
    """Every way in which the shapes of a model's last convolutions let them be branches."""
    if not convolutions or any(len(value.shape) != 4 for value in convolutions):
        return []
    by_grid: dict[tuple[int, ...], list[Value]] = {}
    for value in convolutions:
        by_grid.setdefault(value.shape[2:], []).append(value)
    patterns = {tuple(value.shape[1] for value in group) for group in by_grid.values()}
    if len(patterns) > 1:
        return []
    return [
        [JoinedHead(group, joining) for group in by_grid.values()]
        for joining in _readings(patterns.pop())
    ]


def raw_joining(convolutions: Sequence[Value], classes: Sequence[int]) -> list[Value] | None:
    """The heads of a model that returns its branches undecoded, or None if it has no branches.

    `classes` are the numbers of classes that anything states.
    """
    options = [heads for heads in joinings(convolutions) if not heads[0].joining.bins]
    options = [heads for heads in options if heads[0].joining.classes in classes] or options
    if not options:
        return None
    head = options[0][0]
    counts = sorted({heads[0].joining.classes for heads in options})
    # With one class for each anchor, it does not matter which branch is the objectness.
    if len(options) == 1 or counts == [1]:
        return list(options[0])
    fix = "Make forward decode the boxes."
    if len(counts) > 1:
        fix = f"Set the model's attribute `nc` to {' or '.join(map(str, counts))}, its classes."
    raise BadInput(
        f"{head.op.place()}: the shapes of the model's branches do not say which holds the boxes, "
        f"the objectness and how many classes. {fix}"
    )


def _readings(channels: tuple[int, ...]) -> Iterator[Joining]:
    if len(channels) not in (2, 3):
        return
    for order in itertools.permutations(range(len(channels))):
        box, *objectness, classes = (channels[position] for position in order)
        count, rest = divmod(box, BOX_ENTRIES)
        if rest:
            continue
        if not objectness and count >= _FEWEST_BINS:
            yield Joining(order, anchors=1, classes=classes, bins=count)
        if objectness == [count] and classes % count == 0:
            yield Joining(order, anchors=count, classes=classes // count)
        if objectness == [count] and count > 1:
            yield Joining(order, anchors=count, classes=classes, shares_classes=True)
