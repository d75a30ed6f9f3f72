"""Hold the cfg's heads against the masks and the scale of the centres that a checkpoint records."""

from collections.abc import Iterator

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.settings import numbers_in
from harness.checkpoint.unpickle import attributes
from harness.formats.cfg import spell
from harness.formats.layer import Layer
from harness.sources.records.head_habits import yolo_heads
from harness.sources.records.recorded_anchors import MOST_NUMBERS, TOLERANCE
from harness.sources.source import Source
from harness.tracing.heads.attributes import MASK_NAMES, SCALE_NAMES
from harness.tracing.heads.raw_evidence import scale_differences


def head_differences(source: Source) -> list[Difference]:
    """A module's own boxes overrule them. An export numbers its masks anew."""
    heads = yolo_heads(source.net)
    if (source.binding and source.binding.decoder) or not source.checkpoint or not heads:
        return []
    scales = {float(v) for found in _arrays(source.checkpoint, SCALE_NAMES) for v in found.flat}
    differences = list(scale_differences(source.net, heads, sorted(scales), source.drafted))
    return (
        differences if source.drafted else differences + _mask_differences(source.checkpoint, heads)
    )


def _mask_differences(checkpoint: Checkpoint, heads: list[Layer]) -> list[Difference]:
    """Masks can be compared only as indices into the same table."""
    table = np.array(heads[0]["anchors"], float)
    for recorded in _arrays(checkpoint, ("anchors",)):
        if recorded.size == 1:  # a count of anchors
            continue
        if recorded.size != table.size or not np.allclose(recorded.ravel(), table, TOLERANCE):
            return []
    for masks in _arrays(checkpoint, MASK_NAMES):
        if masks.ndim != 2 or len(masks) != len(heads) or (masks % 1).any():
            continue
        rows = masks.astype(int).tolist()
        if head := next((head for head in heads if list(head["mask"]) not in rows), None):
            message = (
                f"{head.place('mask')}: the cfg has mask={spell(head['mask'])}, and the checkpoint "
                f"records {' and '.join(map(spell, rows))}."
            )
            return [Difference(Cause.ANCHORS, head.index, message, "Correct mask in the cfg.")]
    return []


def _arrays(checkpoint: Checkpoint, names: tuple[str, ...]) -> Iterator[np.ndarray]:
    for holder in (*checkpoint.settings.values(), *map(attributes, checkpoint.modules.values())):
        for name in names:
            found = numbers_in(holder.get(name), MOST_NUMBERS)
            if found is not None and found.size and np.isfinite(found).all():
                yield found
