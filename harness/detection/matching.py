"""Pair two sides' boxes one to one."""

from dataclasses import dataclass, replace

import numpy as np

from harness.detection.detections import Detections, iou
from harness.detection.suppression import DROPPED, KEPT

NO_PARTNER = -1
_MOST_PAIRS = 4_000_000  # for the exact assignment of what the quick pass leaves over
_FORBIDDEN = 1e6  # the cost of a pair that is too far apart
_OPTIONAL = 1  # more than any allowed gap: the extra cost of a box that need not be reported
_ROUNDING = 0.0051  # of a score that was printed as a whole percent
_HUGE_SIDE = 1e6  # in images; larger sides have overflowed

# The quick pass sorts boxes along a line, on which equal boxes lie next to each other. Any
# weights would do, if few other boxes get the same sum and no two classes' sums overlap.
_BOX_WEIGHTS = np.array([1, 0.618, 0.0377, 0.0233])
_SCORE_WEIGHT = 0.0144
_CLASS_WEIGHT = 100
_LARGEST_TERM = 9  # keeps the sum of the other terms below _CLASS_WEIGHT
_NEIGHBOURS = np.arange(-3, 3)  # the places on the line that are looked at, around a box's own


@dataclass
class Pairing:
    """Which of darknet's boxes is which of PyTorch's."""

    expected: Detections  # PyTorch's, which darknet may report
    sure: np.ndarray  # which of those it must report
    found: Detections  # darknet's
    partner: np.ndarray  # for each found one, the index of its expected one or NO_PARTNER
    worst: float  # the largest gap within a pair

    @property
    def taken(self) -> np.ndarray:
        """Which of the expected ones have a partner."""
        return np.isin(np.arange(len(self.expected)), self.partner)

    @property
    def matched(self) -> int:
        """How many pairs count as evidence. A box that could go either way does not."""
        return int((self.taken & self.sure).sum())

    @property
    def unmatched(self) -> int:
        """How many boxes one side has and the other lacks."""
        missing = self.sure & ~self.taken
        surplus = self.partner == NO_PARTNER
        return int(missing.sum() + surplus.sum())


def pair(
    expected: Detections, fate: np.ndarray, found: Detections, slack: float, pixel: float
) -> Pairing:
    """Give each found box the expected one that it equals, to within `slack`.

    `fate` is what suppression makes of each expected box, and `pixel` is a pixel's share of the
    input. A quick pass pairs the obvious ones, and an exact assignment the few that are left.
    """
    expected = expected[fate != DROPPED]
    sure = fate[fate != DROPPED] == KEPT
    ours = _measurable(expected, pixel)
    theirs = _measurable(found, pixel)
    partner = _pair_neighbours(ours, theirs, slack)
    partner = _pair_the_rest(ours, sure, theirs, partner, slack)
    paired = partner != NO_PARTNER
    worst = _gap(ours[partner[paired]], theirs[paired]).max(initial=0)
    return Pairing(expected, sure, found, partner, float(worst))


def _measurable(detections: Detections, pixel: float) -> Detections:
    """Widen by a pixel and cut off overflow, so that every box has a meaningful IoU."""
    boxes = detections.boxes.copy()
    boxes[:, 2:] = np.minimum(np.abs(boxes[:, 2:]), _HUGE_SIDE) + pixel
    return replace(detections, boxes=boxes)


def _gap(expected: Detections, found: Detections) -> np.ndarray:
    """The larger of 1 − IoU and the relative difference in score. The arguments broadcast."""
    is_boxless = np.isnan(found.boxes).all(-1)
    in_place = np.where(is_boxless, 0, 1 - iou(expected.boxes, found.boxes))
    in_score = np.abs(expected.scores - found.scores) - np.where(is_boxless, _ROUNDING, 0)
    gap = np.maximum(in_place, in_score / np.abs(expected.scores))
    return np.where(expected.labels == found.labels, np.nan_to_num(gap, nan=np.inf), np.inf)


def _on_the_line(detections: Detections) -> np.ndarray:
    """Return one number for each box, which nearly equal boxes nearly share."""
    place = np.minimum(detections.boxes, _LARGEST_TERM) @ _BOX_WEIGHTS
    score = np.minimum(detections.scores, _LARGEST_TERM) * _SCORE_WEIGHT
    return place + score + detections.labels * _CLASS_WEIGHT


def _pair_neighbours(expected: Detections, found: Detections, slack: float) -> np.ndarray:
    """Pair each found box with the best of its neighbours on the line, if no other wants that."""
    partner = np.full(len(found), NO_PARTNER)
    if not len(expected) or np.isnan(found.boxes).all():
        return partner
    places = _on_the_line(expected)
    order = np.argsort(places)
    slots = np.searchsorted(places[order], _on_the_line(found))
    near = order[(slots[:, None] + _NEIGHBOURS).clip(0, len(expected) - 1)]
    each = np.arange(len(found))
    gaps = _gap(expected[near], found[each[:, None]])
    best = near[each, gaps.argmin(1)]
    is_uncontested = (gaps.min(1) <= slack) & (np.bincount(best)[best] == 1)
    partner[is_uncontested] = best[is_uncontested]
    return partner


def _pair_the_rest(
    expected: Detections, sure: np.ndarray, found: Detections, partner: np.ndarray, slack: float
) -> np.ndarray:
    """The best assignment within each class, which prefers the boxes that must be reported."""
    partner = partner.copy()
    spare = np.setdiff1d(np.arange(len(expected)), partner)
    unpaired = np.flatnonzero(partner == NO_PARTNER)
    for label in np.intersect1d(expected.labels[spare], found.labels[unpaired]):
        ours = spare[expected.labels[spare] == label]
        theirs = unpaired[found.labels[unpaired] == label]
        if len(ours) * len(theirs) > _MOST_PAIRS:
            continue
        from scipy.optimize import linear_sum_assignment

        gaps = _gap(expected[ours[:, None]], found[theirs])
        penalties = np.where(sure[ours, None], 0, _OPTIONAL)
        costs = np.where(gaps <= slack, gaps + penalties, _FORBIDDEN)
        rows, columns = linear_sum_assignment(costs)
        is_close = gaps[rows, columns] <= slack
        partner[theirs[columns[is_close]]] = ours[rows[is_close]]
    return partner
