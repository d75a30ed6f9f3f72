"""What a model shows of its heads' channels when it returns them rearranged, but not decoded.

Darknet takes each anchor's x, y, width, height, objectness and classes in turn. A model that cuts
or folds the channels along other lines keeps them in another order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from harness.tracing.heads.boxes.probe import Probe
from harness.tracing.heads.grids import FIRST_CLASS, HEIGHT, OBJECTNESS, WIDTH, X, Y

_ELSEWHERE = -1  # in place of a channel, for a number that is not from this head


@dataclass(frozen=True)
class Layout:
    """Of one head."""

    channels: list[np.ndarray]  # for each output that holds some, the channel of every number
    squashed: np.ndarray  # for each channel, whether it is returned only after a sigmoid

    def suits_darknet(self, anchors: int) -> bool:
        entries = len(self.squashed) // anchors
        by_anchor = self.squashed.reshape(anchors, entries)
        alike = all(len(np.unique(by_anchor[:, group])) == 1 for group in _groups(entries))
        return alike and all(_is_regular(found, anchors, entries) for found in self.channels)

    def squashes_sizes(self, anchors: int) -> bool:
        return bool(self.squashed.reshape(anchors, -1)[:, WIDTH].all())


def read_layouts(probe: Probe) -> list[Layout]:
    """Plants a number between −2 and −1 in each channel, which a sigmoid makes positive."""
    counts = [head.shape[1] for head in probe.heads]
    codes = -1 - torch.arange(sum(counts)) / sum(counts)
    planted = [
        own.view(1, -1, 1, 1).expand(head.shape)
        for own, head in zip(codes.split(counts), probe.heads, strict=True)
    ]
    outputs = [
        output.double()
        for position, output in enumerate(probe.outputs(planted))
        if position not in probe.unrelated
    ]
    are_plain = [(output < 0).numpy() for output in outputs]
    logits = [torch.where(output < 0, output, output.logit()) for output in outputs]
    numbers = [((-1 - found) * sum(counts)).round().long().numpy() for found in logits]
    layouts = []
    for start, count in zip(np.cumsum(counts) - counts, counts, strict=True):
        channels = []
        returned = np.zeros(count, bool)
        plain = np.zeros(count, bool)
        for found, is_plain in zip(numbers, are_plain, strict=True):
            is_own = (start <= found) & (found < start + count)
            returned[found[is_own] - start] = True
            plain[found[is_own & is_plain] - start] = True
            if is_own.any():
                channels.append(np.where(is_own, found - start, _ELSEWHERE))
        layouts.append(Layout(channels, returned & ~plain))
    return layouts


def _groups(entries: int) -> list[list[int]]:
    """The entries that code treats alike."""
    return [[X, Y], [WIDTH, HEIGHT], [OBJECTNESS], list(range(FIRST_CLASS, entries))]


def _is_regular(channels: np.ndarray, anchors: int, entries: int) -> bool:
    held = channels[channels != _ELSEWHERE]
    in_turn = held[np.sort(np.unique(held, return_index=True)[1])]
    anchor, entry = np.divmod(in_turn, entries)
    own_anchors, own_entries = np.unique(anchor), np.unique(entry)
    is_block = len(in_turn) == len(own_anchors) * len(own_entries)
    spans_one = len(own_anchors) == anchors or len(own_entries) == entries
    by_entry = entry * anchors + anchor
    is_in_order = (np.diff(in_turn) > 0).all() or (np.diff(by_entry) > 0).all()
    mixing = list(_axes_that_mix(channels, entries))
    is_folded_elsewhere = len(mixing) > 1 and any(mixing)
    is_cut_well = _is_cut_between_groups(set(own_entries), entries)
    return bool(is_block and spans_one and is_in_order and is_cut_well and not is_folded_elsewhere)


def _is_cut_between_groups(held: set[int], entries: int) -> bool:
    """The box's four numbers may also come one by one. A size never goes with a score alone."""
    box = held & {X, Y, WIDTH, HEIGHT}
    classes = {entry for entry in held if entry >= FIRST_CLASS}
    if len(classes) not in (0, entries - FIRST_CLASS):
        return False
    if box != held:
        return len(box) in (0, OBJECTNESS)
    return len(box) in (1, OBJECTNESS) or box in ({X, Y}, {WIDTH, HEIGHT})


def _axes_that_mix(channels: np.ndarray, entries: int) -> Iterator[bool]:
    """For each axis along which the channel changes, whether both the anchor and the entry do."""
    for axis in range(channels.ndim):
        along = np.moveaxis(channels, axis, 0)
        are_own = (along[1:] != _ELSEWHERE) & (along[:-1] != _ELSEWHERE)
        changes = [((part[1:] != part[:-1]) & are_own).any() for part in np.divmod(along, entries)]
        if any(changes):
            yield all(changes)
