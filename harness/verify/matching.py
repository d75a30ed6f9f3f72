"""Pair two sides' boxes one to one. Rows are x, y, w, h, class, score."""

from dataclasses import dataclass

import numpy as np

from harness.reference.nms import DROPPED, KEPT, iou

_NEIGHBOURS = np.arange(-3, 3)
_MOST_PAIRS = 4_000_000  # for the exact assignment of what the quick pass leaves over
_ROUNDING = 0.0051  # of a score that was printed as a whole percent


@dataclass
class Pairing:
    expected: np.ndarray  # PyTorch's rows that darknet may report
    sure: np.ndarray  # which of those it must report
    found: np.ndarray  # darknet's rows
    partner: np.ndarray  # for each found row, its expected row or -1
    worst: float  # the largest gap within a pair

    @property
    def taken(self) -> np.ndarray:
        return np.isin(np.arange(len(self.expected)), self.partner)

    @property
    def matched(self) -> int:
        return int((self.taken & self.sure).sum())

    @property
    def unmatched(self) -> int:
        return int((self.sure & ~self.taken).sum() + (self.partner < 0).sum())


def _tamed(rows: np.ndarray, pixel: float) -> np.ndarray:
    """Widen by a pixel and cut off overflow, so that every box has a meaningful IoU."""
    rows = rows.astype(np.float64)
    rows[:, 2:4] = np.minimum(np.abs(rows[:, 2:4]), 1e6) + pixel
    return rows


def _gap(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The larger of 1 − IoU and the relative difference in score. The arguments broadcast."""
    difference, boxless = np.abs(expected[..., 5] - found[..., 5]), np.isnan(found[..., :4]).all(-1)
    place = np.where(boxless, 0, 1 - iou(expected, found))
    gap = np.maximum(place, (difference - _ROUNDING * boxless) / np.abs(expected[..., 5]))
    return np.where(expected[..., 4] == found[..., 4], np.nan_to_num(gap, nan=np.inf), np.inf)


def pair(
    rows: np.ndarray, fate: np.ndarray, found: np.ndarray, slack: float, pixel: float
) -> Pairing:
    rows, sure = rows[fate != DROPPED], fate[fate != DROPPED] == KEPT
    a, b = _tamed(rows, pixel), _tamed(found, pixel)
    partner = np.full(len(b), -1)
    if len(a) and len(b) and not np.isnan(b[:, :4]).all():
        # Equal boxes lie next to each other along any line, so most pairs need no search.
        line = np.array([1, 0.618, 0.0377, 0.0233, 100, 0.0144])
        keys, wanted = (np.minimum(side, [9, 9, 9, 9, np.inf, 9]) @ line for side in (a, b))
        order = np.argsort(keys)
        near = order[
            (np.searchsorted(keys[order], wanted)[:, None] + _NEIGHBOURS).clip(0, len(a) - 1)
        ]
        gaps = _gap(a[near], b[:, None])
        best = near[np.arange(len(b)), gaps.argmin(1)]
        alone = (gaps.min(1) <= slack) & (np.bincount(best)[best] == 1)
        partner[alone] = best[alone]
    spare = np.setdiff1d(np.arange(len(a)), partner)
    for label in np.intersect1d(a[spare, 4], b[partner < 0, 4]):
        i, j = spare[a[spare, 4] == label], np.flatnonzero((partner < 0) & (b[:, 4] == label))
        if len(i) * len(j) <= _MOST_PAIRS:
            from scipy.optimize import linear_sum_assignment

            gaps = _gap(a[i, None], b[j])
            left, right = linear_sum_assignment(np.where(gaps <= slack, gaps + ~sure[i, None], 1e6))
            close = gaps[left, right] <= slack
            partner[j[right[close]]] = i[left[close]]
    worst = _gap(a[partner[partner >= 0]], b[partner >= 0]).max(initial=0)
    return Pairing(rows, sure, found, partner, float(worst))
