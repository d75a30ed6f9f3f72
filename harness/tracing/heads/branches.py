"""Heads that a model computes in separate branches, for boxes, objectness and classes.

YOLOX has three convolutions on each grid, and YOLOv8 has two. Darknet wants one tensor a grid.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.errors import BadInput
from harness.formats.head_layout import BOX_ENTRIES
from harness.formats.layer import BATCH_AXES
from harness.tracing.recording.record import Op, Value

_FEWEST_BINS = 2  # with one bin there is no distribution, and the branch is a plain box


@dataclass(frozen=True)
class Joining:
    """One way to join the branches on a grid into a head. Each holds its anchors in turn."""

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

    @property
    def entries(self) -> int:
        return sum(self.widths)


class JoinedHead(Value):
    """The head that the branches amount to, with each anchor's entries in turn.

    The model never computes this tensor, but it can be probed as any other head is.
    """

    def __init__(self, on_one_grid: Sequence[Value], joining: Joining) -> None:
        self.joining = joining
        self.branches = [on_one_grid[position] for position in joining.order]
        first = self.branches[0].op
        number = max(branch.op.number for branch in self.branches)
        args = {"branches": self.branches}
        op = Op(number, "box decoding", args, module=first.module, source=first.source)
        channels = joining.anchors * joining.entries
        super().__init__(op, 0, (1, channels, *self.branches[0].shape[2:]))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the head's values, from those of its branches."""
        grid = self.shape[2:]
        by_anchor = [
            tensor.reshape(-1, width, *grid).expand(self.joining.anchors, width, *grid)
            for tensor, width in zip(tensors, self.joining.widths, strict=True)
        ]
        return torch.cat(by_anchor, 1).reshape(self.shape)

    def split(self, values: Tensor) -> list[Tensor]:
        """Return the branches' values, from the head's. Shared classes are the first anchor's."""
        by_anchor = values.reshape(self.joining.anchors, -1, *self.shape[2:])
        parts = list(by_anchor.split(self.joining.widths, 1))
        if self.joining.shares_classes:
            parts[-1] = parts[-1][:1]
        return parts


def is_feature_map(value: Value) -> bool:
    """Whether its axes are batch, channels, height and width."""
    return len(value.shape) == BATCH_AXES


def branches_of(heads: Sequence[Value]) -> list[Value]:
    """Return the values that the model really computes: each head's branches, or else the head."""
    branches = []
    for head in heads:
        branches += head.branches if isinstance(head, JoinedHead) else [head]
    return branches


def possible_joinings(convolutions: Sequence[Value]) -> list[list[JoinedHead]]:
    """Return the heads for each way in which a model's last convolutions could be branches."""
    if not convolutions or not all(map(is_feature_map, convolutions)):
        return []
    by_grid: dict[tuple[int, ...], list[Value]] = {}
    for value in convolutions:
        by_grid.setdefault(value.shape[2:], []).append(value)
    channels_by_grid = {tuple(value.shape[1] for value in group) for group in by_grid.values()}
    if len(channels_by_grid) > 1:  # every grid must have the same branches
        return []
    return [
        [JoinedHead(group, joining) for group in by_grid.values()]
        for joining in _joinings_for(channels_by_grid.pop())
    ]


def join_raw_branches(convolutions: Sequence[Value], classes: Sequence[int]) -> list[Value] | None:
    """Return the heads of a model that returns its branches undecoded, or None if it has none.

    Only the shapes can tell the branches apart, helped by `classes`, the numbers of classes that
    anything states. Raises BadInput if that leaves a doubt.
    """
    options = [heads for heads in possible_joinings(convolutions) if not heads[0].joining.bins]
    if not options:
        return None
    with_stated_classes = [heads for heads in options if heads[0].joining.classes in classes]
    options = with_stated_classes or options
    counts = sorted({heads[0].joining.classes for heads in options})
    # With one class for each anchor, it does not matter which branch is the objectness.
    if len(options) == 1 or counts == [1]:
        return list(options[0])
    fix = "Make forward decode the boxes."
    if len(counts) > 1:
        fix = f"Set the model's attribute `nc` to {' or '.join(map(str, counts))}, its classes."
    head = options[0][0]
    raise BadInput(
        f"{head.op.place()}: the shapes of the model's branches do not say which holds the boxes, "
        f"the objectness and how many classes. {fix}"
    )


def _joinings_for(channels: tuple[int, ...]) -> Iterator[Joining]:
    """Yield each joining that branches with these numbers of channels allow."""
    if len(channels) == 2:
        yield from _joinings_without_objectness(channels)
    elif len(channels) == 3:
        yield from _joinings_with_objectness(channels)


def _joinings_without_objectness(channels: tuple[int, ...]) -> Iterator[Joining]:
    """Yield those like YOLOv8's: a branch of 4 × bins channels, and one for the classes."""
    for order in itertools.permutations(range(len(channels))):
        box, classes = (channels[position] for position in order)
        bins, rest = divmod(box, BOX_ENTRIES)
        if not rest and bins >= _FEWEST_BINS:
            yield Joining(order, anchors=1, classes=classes, bins=bins)


def _joinings_with_objectness(channels: tuple[int, ...]) -> Iterator[Joining]:
    """Yield those like YOLOX's: 4 box channels and 1 of objectness an anchor, and the classes."""
    for order in itertools.permutations(range(len(channels))):
        box, objectness, classes = (channels[position] for position in order)
        anchors = objectness
        if box != BOX_ENTRIES * anchors:
            continue
        if classes % anchors == 0:
            yield Joining(order, anchors, classes // anchors)
        if anchors > 1:  # as in Yolo-FastestV2
            yield Joining(order, anchors, classes, shares_classes=True)
