"""Compare the cfg's heads with the masks and the scale_x_y that a checkpoint records."""

from collections.abc import Iterator

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.settings import numbers_in
from harness.checkpoint.unpickle import attributes
from harness.formats.cfg import format_value
from harness.formats.layer import Layer
from harness.sources.records.anchor_records import MOST_NUMBERS, TOLERANCE
from harness.sources.records.head_habits import yolo_heads
from harness.sources.source import Source
from harness.tracing.heads.attributes import MASK_NAMES, SCALE_NAMES
from harness.tracing.heads.raw_evidence import scale_differences


def head_differences(source: Source) -> list[Difference]:
    """Return where the records differ from the heads. A module's own boxes overrule records."""
    heads = yolo_heads(source.net)
    if source.has_own_boxes or not source.checkpoint or not heads:
        return []
    scales: set[float] = set()
    for recorded in _recorded_arrays(source.checkpoint, SCALE_NAMES):
        scales.update(map(float, recorded.flat))
    differences = list(scale_differences(source.net, heads, sorted(scales), source.drafted))
    if not source.drafted:  # an export numbers its masks anew
        differences += _mask_differences(source.checkpoint, heads)
    return differences


def _mask_differences(checkpoint: Checkpoint, heads: list[Layer]) -> list[Difference]:
    """Return a difference for the first head whose mask is not among the recorded ones.

    Masks are indices, so they are compared only if both sides have the same table of anchors.
    """
    table = np.array(heads[0]["anchors"], float)
    for recorded in _recorded_arrays(checkpoint, ("anchors",)):
        if recorded.size == 1:  # a count of anchors
            continue
        if recorded.size != table.size or not np.allclose(recorded.ravel(), table, TOLERANCE):
            return []
    for masks in _recorded_arrays(checkpoint, MASK_NAMES):
        if masks.ndim != 2 or len(masks) != len(heads) or (masks % 1).any():
            continue
        rows = masks.astype(int).tolist()
        for head in heads:
            if list(head["mask"]) in rows:
                continue
            message = (
                f"{head.place('mask')}: the cfg has mask={format_value(head['mask'])}, and the "
                f"checkpoint records {' and '.join(map(format_value, rows))}."
            )
            return [Difference(Cause.ANCHORS, head.index, message, "Correct mask in the cfg.")]
    return []


def _recorded_arrays(checkpoint: Checkpoint, names: tuple[str, ...]) -> Iterator[np.ndarray]:
    """Yield the numbers that the checkpoint's settings and modules hold under these names."""
    for holder in (*checkpoint.settings.values(), *map(attributes, checkpoint.modules.values())):
        for name in names:
            found = numbers_in(holder.get(name), MOST_NUMBERS)
            if found is not None and found.size and np.isfinite(found).all():
                yield found
