"""Darknet's non-maximum suppression. Mirrors box.c:do_nms_sort and diounms_sort."""

import numpy as np

from harness.detection.detections import Detections, iou
from harness.forks.fork import Fork
from harness.formats.network import Network

OVERLAP = 0.45  # fixed in every fork's test_detector
# A box's fate.
DROPPED = 0
UNSURE = 1  # rounding or a tie could make darknet keep it or drop it
KEPT = 2
_GREEDY_POWER = 0.6  # fixed in box.c:box_diou

_FARTHEST = 1000.0  # in images. A centre or a side beyond this has overflowed
_ROWS = 32  # boxes whose overlaps `suppress` computes in one step
_BLOCK = 128  # candidates that `survivors` looks at in one step


def distance_power(net: Network, fork: Fork) -> float | None:
    """The exponent of the centre-distance term that `fork` takes off the IoU, if it has one."""
    if not net.heads or not fork.has_nms_kind:
        return None
    options = net.heads[-1].options
    powers = {"greedynms": _GREEDY_POWER, "diounms": options.get("beta_nms")}
    return powers.get(options.get("nms_kind", ""))


def suppress(
    detections: Detections,
    threshold: float,
    slack: float = 0,
    power: float | None = None,
    limit: float = OVERLAP,
) -> np.ndarray:
    """Return each box's fate, which is UNSURE where noise of relative size `slack` could change it.

    Darknet's order among equal scores is unspecified, and a box on the threshold or an overlap
    on the limit can fall either way. The doubt spreads to the boxes that they would suppress.
    """
    fate = np.full(len(detections), KEPT)
    fate[detections.scores <= threshold * (1 + slack)] = UNSURE
    for label in np.unique(detections.labels):
        members = np.flatnonzero(detections.labels == label)
        members = members[np.argsort(-detections.scores[members], kind="stable")]
        fate[members] = _within_a_class(detections[members], fate[members], slack, power, limit)
    return fate


def _within_a_class(
    ranked: Detections, fate: np.ndarray, slack: float, power: float | None, limit: float
) -> np.ndarray:
    """Return the fates of one class's boxes, best first. `fate` is theirs so far, and is reused."""
    scores = ranked.scores
    for start in range(0, len(ranked), _ROWS):
        rows = start + np.flatnonzero(fate[start : start + _ROWS] != DROPPED)
        overlaps = iou(ranked.boxes[rows, None], ranked.boxes, power)
        overlaps[np.arange(len(rows)), rows] = 0  # of a box with itself
        touching = overlaps > limit - slack
        for row in np.flatnonzero(touching.any(axis=1)):  # most boxes touch no other
            i = rows[row]
            if fate[i] == DROPPED:
                continue
            others = np.flatnonzero(touching[row] & (fate != DROPPED))
            is_tie = np.abs(scores[others] - scores[i]) <= slack * scores[i]
            if slack and is_tie.any():
                fate[i] = UNSURE
            later = others[others > i]
            fate[later] = UNSURE
            if fate[i] == KEPT:
                fate[later[overlaps[row, later] > limit + slack]] = DROPPED
    return fate


def survivors(detections: Detections, limit: float, most: int) -> Detections:
    """The best `most` that plain IoU leaves within each class, best first.

    Unlike `suppress`, it has no doubts, and is quick on the many candidates of a low threshold.
    """
    boxes = detections.boxes.clip(-_FARTHEST, _FARTHEST)
    ranked = Detections(boxes, detections.labels, detections.scores)
    ranked = ranked[np.argsort(-detections.scores, kind="stable")]
    # A box is only ever suppressed by a better one, so the weakest need not be looked at.
    kept = np.zeros(0, int)
    for start in range(0, len(ranked), _BLOCK):
        rivals = np.concatenate([kept, np.arange(start, min(start + _BLOCK, len(ranked)))])
        kept = rivals[_unsuppressed(ranked[rivals], limit, already_kept=len(kept))]
        if len(kept) >= most:
            break
    return ranked[kept[:most]]


def _unsuppressed(ranked: Detections, limit: float, already_kept: int) -> np.ndarray:
    """Return which of these stay. The first `already_kept` do not suppress each other."""
    better, later = np.nonzero(ranked.labels[:, None] == ranked.labels[already_kept:])
    later += already_kept
    pairs = np.flatnonzero(better < later)
    pairs = pairs[iou(ranked.boxes[better[pairs]], ranked.boxes[later[pairs]]) > limit]
    stays = [True] * len(ranked)
    for winner, loser in zip(better[pairs].tolist(), later[pairs].tolist(), strict=True):
        if stays[winner]:
            stays[loser] = False
    return np.array(stays)
