"""What a model shows of its heads' channels when it returns them rearranged, but not decoded.

Darknet takes each anchor's x, y, width, height, objectness and classes in turn. A model that splits
or reshapes the channels along other lines keeps them in another order. For example, with 3 anchors
of 7 entries, `head.view(3, 7, ...)` suits darknet and `head.view(7, 3, ...)` does not.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.formats.head_layout import FIRST_CLASS, HEIGHT, OBJECTNESS, WIDTH, X, Y
from harness.tracing.heads.boxes.probe import Probe

_ELSEWHERE = -1  # in place of a channel, for a number that is not from this head
_BOX = {X, Y, WIDTH, HEIGHT}


@dataclass(frozen=True)
class Layout:
    """Where the model's outputs hold the channels of one head."""

    channels: list[np.ndarray]  # for each output that holds some, the channel of every number
    has_sigmoid: np.ndarray  # for each channel, whether it is returned only after a sigmoid

    def suits_darknet(self, anchors: int) -> bool:
        """Whether the model treats the channels as if they were in darknet's order."""
        entries = len(self.has_sigmoid) // anchors
        by_anchor = self.has_sigmoid.reshape(anchors, entries)
        for group in _entry_groups(entries):
            if len(np.unique(by_anchor[:, group])) != 1:  # a sigmoid on only a part of the group
                return False
        return all(_output_suits_darknet(output, anchors, entries) for output in self.channels)

    def has_sigmoid_on_sizes(self, anchors: int) -> bool:
        return bool(self.has_sigmoid.reshape(anchors, -1)[:, WIDTH].all())


@dataclass(frozen=True)
class _TracedOutput:
    """Where each number of one output came from. Both arrays have the output's shape."""

    channel: np.ndarray  # counted through all the heads
    is_logit: np.ndarray  # it has not passed through a sigmoid


def read_layouts(probe: Probe) -> list[Layout]:
    """Return each head's layout, by filling every channel with a code that names it.

    The codes lie between −2 and −1, so a positive number in the output is the sigmoid of one.
    """
    counts = [head.shape[1] for head in probe.heads]
    total = sum(counts)
    codes = -1 - torch.arange(total) / total
    head_values = [
        own_codes.view(1, -1, 1, 1).expand(head.shape)
        for own_codes, head in zip(codes.split(counts), probe.heads, strict=True)
    ]
    outputs = [
        _read_codes(output.double(), total)
        for position, output in enumerate(probe.outputs(head_values))
        if position not in probe.unrelated
    ]
    starts = np.cumsum(counts) - counts
    return [
        _head_layout(outputs, start, count) for start, count in zip(starts, counts, strict=True)
    ]


def _read_codes(output: Tensor, total: int) -> _TracedOutput:
    """Turn the codes in an output back into channels, of which the heads have `total`."""
    is_logit = output < 0
    codes = torch.where(is_logit, output, output.logit())
    channel = ((-1 - codes) * total).round().long()
    return _TracedOutput(channel.numpy(), is_logit.numpy())


def _head_layout(outputs: list[_TracedOutput], start: int, count: int) -> Layout:
    """Return the layout of the head that has `count` channels from `start` on."""
    channels = []
    is_returned = np.zeros(count, bool)
    is_returned_as_logit = np.zeros(count, bool)
    for output in outputs:
        is_own = (start <= output.channel) & (output.channel < start + count)
        is_returned[output.channel[is_own] - start] = True
        is_returned_as_logit[output.channel[is_own & output.is_logit] - start] = True
        if is_own.any():
            channels.append(np.where(is_own, output.channel - start, _ELSEWHERE))
    return Layout(channels, has_sigmoid=is_returned & ~is_returned_as_logit)


def _entry_groups(entries: int) -> list[list[int]]:
    """Return the groups of entries that any decoding treats alike."""
    return [[X, Y], [WIDTH, HEIGHT], [OBJECTNESS], list(range(FIRST_CLASS, entries))]


def _output_suits_darknet(channels: np.ndarray, anchors: int, entries: int) -> bool:
    """Whether code that takes the head in darknet's order would make an output like this one.

    `channels` has the output's shape, and says which of the head's channels each number is from.
    """
    held = _in_order_of_appearance(channels[channels != _ELSEWHERE])
    anchor, entry = np.divmod(held, entries)
    held_anchors = set(anchor)
    held_entries = set(entry)

    has_same_entries_of_each_anchor = len(held) == len(held_anchors) * len(held_entries)
    has_all_anchors_or_all_entries = len(held_anchors) == anchors or len(held_entries) == entries
    is_in_order = _ascends(held) or _ascends(entry * anchors + anchor)  # by anchor, or by entry
    return (
        has_same_entries_of_each_anchor
        and has_all_anchors_or_all_entries
        and is_in_order
        and _is_split_between_groups(held_entries, entries)
        and not _is_reshaped_across_anchors(channels, entries)
    )


def _in_order_of_appearance(values: np.ndarray) -> np.ndarray:
    """Return each distinct value once."""
    _, first_indices = np.unique(values, return_index=True)
    return values[np.sort(first_indices)]


def _ascends(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all())


def _is_split_between_groups(held: set[int], entries: int) -> bool:
    """Whether these entries make sense as one output.

    It has all the classes or none. Beside a score it has the whole box or none of it. Without a
    score it may also have just the centre, the size, or one of the box's numbers.
    """
    box = held & _BOX
    classes = {entry for entry in held if entry >= FIRST_CLASS}
    if len(classes) not in (0, entries - FIRST_CLASS):
        return False
    has_scores = box != held
    if has_scores:
        return not box or box == _BOX
    return len(box) == 1 or box in (_BOX, {X, Y}, {WIDTH, HEIGHT})


def _is_reshaped_across_anchors(channels: np.ndarray, entries: int) -> bool:
    """Whether the channels are spread over several axes, and not as anchors and entries.

    In a reshape that suits darknet, only the anchor changes along one axis, and only the entry
    along another.
    """
    axes_with_a_change = 0
    some_axis_changes_both = False
    for axis in range(channels.ndim):
        along = np.moveaxis(channels, axis, 0)
        are_both_own = (along[1:] != _ELSEWHERE) & (along[:-1] != _ELSEWHERE)
        anchor, entry = np.divmod(along, entries)
        anchor_changes = ((anchor[1:] != anchor[:-1]) & are_both_own).any()
        entry_changes = ((entry[1:] != entry[:-1]) & are_both_own).any()
        if anchor_changes or entry_changes:
            axes_with_a_change += 1
        if anchor_changes and entry_changes:
            some_axis_changes_both = True
    return axes_with_a_change > 1 and some_axis_changes_both
