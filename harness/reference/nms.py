"""Darknet's non-maximum suppression. Mirrors box.c:do_nms_sort and diounms_sort."""

import numpy as np

from harness.forks.fork import Fork
from harness.formats.network import Network

OVERLAP = 0.45  # fixed in every fork's test_detector
DROPPED, UNSURE, KEPT = 0, 1, 2


def distance_power(net: Network, fork: Fork) -> float | None:
    """The exponent of the centre-distance term that `fork` takes off the IoU, if it has one."""
    options = net.heads[-1].options if net.heads and fork.has_nms_kind else {}
    return {"greedynms": 0.6, "diounms": options.get("beta_nms")}.get(options.get("nms_kind", ""))


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def iou(a: np.ndarray, b: np.ndarray, power: float | None = None) -> np.ndarray:
    """Of boxes that start with x, y, w, h. The arguments broadcast."""
    reach, gap = (a[..., 2:4] + b[..., 2:4]) / 2, np.abs(a[..., :2] - b[..., :2])
    sides = np.minimum(reach - gap, np.minimum(a[..., 2:4], b[..., 2:4])).clip(0)
    shared = sides[..., 0] * sides[..., 1]
    result = shared / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared)
    if power is not None:
        hull = np.maximum(reach + gap, np.maximum(a[..., 2:4], b[..., 2:4]))
        result = result - ((gap**2).sum(-1) / (hull**2).sum(-1)) ** power
    return np.asarray(result)


def suppress(
    rows: np.ndarray,
    threshold: float,
    slack: float = 0,
    power: float | None = None,
    limit: float = OVERLAP,
) -> np.ndarray:
    """Each row's fate. UNSURE where noise of relative size `slack` could change it.

    Darknet's order among equal scores is unspecified, and a box on the threshold or an overlap
    on the limit can fall either way. The doubt spreads to the boxes that they would suppress.
    """
    fate = np.full(len(rows), KEPT)
    fate[rows[:, 5] <= threshold * (1 + slack)] = UNSURE
    for label in np.unique(rows[:, 4]):
        members = np.flatnonzero(rows[:, 4] == label)
        members = members[np.argsort(-rows[members, 5], kind="stable")]
        boxes, scores, state = rows[members], rows[members, 5], fate[members]
        for i in range(len(members)):
            if state[i] == DROPPED:
                continue
            overlap = iou(boxes[i], boxes, power)
            overlap[i] = 0
            touching = overlap > limit - slack
            tied = np.abs(scores - scores[i]) <= slack * scores[i]
            if slack and (touching & tied & (state != DROPPED)).any():
                state[i] = UNSURE
            later = np.arange(len(members)) > i
            state[later & touching & (state == KEPT)] = UNSURE
            if state[i] == KEPT:
                state[later & (overlap > limit + slack)] = DROPPED
        fate[members] = state
    return fate
