"""Compare every row of a detector's output, also those that no threshold would let through."""

import math
from dataclasses import dataclass

import numpy as np

from harness.detection.detections import Candidates
from harness.formats.layer import Layer
from harness.formats.network import Network

CENTRES = "centres"
SIZES = "sizes"
SCORES = "scores"
PARTS = (CENTRES, SIZES, SCORES)  # of a row

_FAINT_SCORE = 1e-3  # a fast sigmoid is inexact below this
_NEAR_ZERO = 0.1  # [detection] has no sigmoid or exp, so its noise is as large at 0 as at 1
_HUGE_SIDE = 1e3  # in images. The corners of a larger box no longer hold its centre
_CORNER_ROUNDING = 1e-6  # of a box's size: what float32 corners lose of its centre


def row_count(head: Layer) -> int:
    """Return how many candidate boxes a head gives."""
    if head.kind == "detection":
        return int(head["side"] ** 2 * head["num"])
    return len(head["mask"]) * math.prod(head.shape[1:])


def _grid(head: Layer) -> tuple[int, int]:
    """Return the numbers of columns and rows in a head's grid."""
    if head.kind == "detection":
        return head["side"], head["side"]
    _, height, width = head.shape
    return width, height


@dataclass(frozen=True)
class RowUnits:
    """The units in which a difference between two rows is measured."""

    cells: np.ndarray  # each row's cell, as a share of the input's width and height
    small_size: float  # below these two, an error is absolute
    faint_score: float

    @classmethod
    def of(cls, net: Network, heads: list[Layer]) -> "RowUnits":
        """Return the units for the rows of `heads`, one after another."""
        grids = np.repeat([_grid(head) for head in heads], list(map(row_count, heads)), axis=0)
        if heads[0].kind == "detection":
            return cls(1 / grids, _NEAR_ZERO, _NEAR_ZERO)
        return cls(1 / grids, small_size=1 / max(net.shape[1:]), faint_score=_FAINT_SCORE)

    @np.errstate(all="ignore")
    def errors(self, expected: Candidates, found: Candidates) -> dict[str, np.ndarray]:
        """Return each row's errors: centres in cells, and sizes and scores as a share."""
        size = np.abs(expected.boxes[:, 2:])
        gaps = np.abs(found.boxes - expected.boxes)
        shift = gaps[:, :2] - _CORNER_ROUNDING * np.abs(found.boxes[:, 2:])
        are_both_huge = (size > _HUGE_SIDE) & (np.abs(found.boxes[:, 2:]) > _HUGE_SIDE)
        score_gaps = np.abs(found.scores - expected.scores)
        errors = {
            CENTRES: np.where(are_both_huge, 0, shift.clip(0) / self.cells),
            SIZES: np.where(are_both_huge, 0, gaps[:, 2:] / (size + self.small_size)),
            SCORES: score_gaps / (np.abs(expected.scores) + self.faint_score),
        }
        return {part: np.nan_to_num(each.max(1), nan=np.inf) for part, each in errors.items()}

    def worst(self, expected: Candidates, found: Candidates) -> float:
        """Return the largest error in any part of any row."""
        if expected.scores.shape != found.scores.shape:
            return math.inf
        return max(float(each.max()) for each in self.errors(expected, found).values())


def in_order_of(expected: Candidates, found: Candidates) -> Candidates:
    """Put the rows of `found` in the order of their nearest rows in `expected`.

    The ONNX layout leaves the order of rows open. Unless all pair off one to one, `found` comes
    back unchanged.
    """
    from scipy.spatial import KDTree

    if expected.scores.shape != found.scores.shape:
        return found
    _, order = KDTree(_as_points(found)).query(_as_points(expected))
    if len(np.unique(order)) < len(order):
        return found
    return Candidates(found.boxes[order], found.scores[order])


def _as_points(rows: Candidates) -> np.ndarray:
    points = np.column_stack([rows.boxes, rows.scores.max(1)])
    return np.nan_to_num(points).clip(-_HUGE_SIDE, _HUGE_SIDE)
