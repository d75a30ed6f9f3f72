"""Darknet's non-maximum suppression. Mirrors box.c:do_nms_sort and diounms_sort."""

from collections.abc import Iterator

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
_ROWS = 128  # boxes whose overlaps `suppress` computes in one step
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
    for i, others, overlaps in _overlapping(ranked.boxes, fate, limit - slack, power):
        is_left = fate[others] != DROPPED
        is_tie = np.abs(scores[others] - scores[i]) <= slack * scores[i]
        if slack and (is_tie & is_left).any():
            fate[i] = UNSURE
        is_later = is_left & (others > i)
        fate[others[is_later]] = UNSURE
        if fate[i] == KEPT:
            fate[others[is_later & (overlaps > limit + slack)]] = DROPPED
    return fate


def _overlapping(
    boxes: np.ndarray, fate: np.ndarray, limit: float, power: float | None
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each box in turn, with the others that it overlaps by more than `limit` and how much.

    The caller updates `fate` meanwhile. A box that is dropped or that overlaps none is skipped.
    """
    left, top, right, bottom = _cores(boxes, limit)
    for start in range(0, len(boxes), _ROWS):
        is_left = fate != DROPPED
        rows = start + np.flatnonzero(is_left[start : start + _ROWS])
        is_near = (left[rows, None] <= right) & (left <= right[rows, None]) & is_left
        is_near &= (top[rows, None] <= bottom) & (top <= bottom[rows, None])
        row_numbers, seconds = np.divmod(np.flatnonzero(is_near), len(boxes))
        firsts = rows[row_numbers]

        overlaps = iou(boxes.take(firsts, axis=0), boxes.take(seconds, axis=0), power)
        pairs = np.flatnonzero((overlaps > limit) & (firsts != seconds))
        owners, starts = np.unique(firsts[pairs], return_index=True)
        for i, own_pairs in zip(owners.tolist(), np.split(pairs, starts[1:]), strict=False):
            if fate[i] != DROPPED:
                yield i, seconds[own_pairs], overlaps[own_pairs]


@np.errstate(invalid="ignore")
def _cores(boxes: np.ndarray, limit: float) -> np.ndarray:
    """Return rows of the left, top, right and bottom of each box, shrunk by the share `limit`.

    Two boxes can have an IoU above `limit` only if these cores meet, which is far cheaper to test.
    """
    centres, sizes = np.split(boxes.T, 2)
    reach = sizes * (1 - limit) / 2 if limit >= 0 else np.inf
    return np.ascontiguousarray(np.vstack([centres - reach, centres + reach]))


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
