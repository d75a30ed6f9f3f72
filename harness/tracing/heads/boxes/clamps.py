"""Find a clamp in a model's decoding. The small logits that give the formula do not show it."""

import numpy as np

from harness.formats.decoding import Decoding
from harness.formats.head_layout import HEIGHT, X
from harness.tracing.heads.boxes.places import BoxPlaces
from harness.tracing.heads.boxes.probe import CandidateProbe
from harness.tracing.heads.boxes.scores import sigmoid
from harness.tracing.heads.grids import Grid, cell_positions

_SMALLEST_SIZE = 0.25  # of a cell. Smaller objects are left to a finer head, or to none
_SATURATED = 9.0  # a logit whose sigmoid is within about 1e-4 of 1
_FARTHEST_LINEAR_CENTRE = 3.0  # in cells. YOLOX trains the cells within 2.5 of a box's centre
# Of a size, or of a cell. A clamp at ±5 before a sigmoid moves a box by less, and so passes.
_SLACK = 0.02


def is_clamped(
    probe: CandidateProbe, places: BoxPlaces, decodings: list[Decoding], logits: np.ndarray
) -> bool:
    """Whether the model leaves its formulas at the largest or the smallest box that matters.

    `logits` supplies the scores.
    """
    for is_largest in (True, False):
        extremes = [
            _extreme_boxes(grid, decoding, probe.image_size, is_largest)
            for grid, decoding in zip(probe.grids, decodings, strict=True)
        ]
        box_logits, expected, slack = map(np.vstack, zip(*extremes, strict=True))
        far = logits.copy()
        far[:, X : HEIGHT + 1] = box_logits
        if not (np.abs(places.read(probe(far)) - expected) <= slack).all():
            return True
    return False


def _extreme_boxes(
    grid: Grid, decoding: Decoding, image_size: tuple[int, int], is_largest: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one head's box logits, the boxes that they should give, and how far off those may be.

    Boxes are in shares of the image. The largest have the highest centres too.
    """
    cell = 1 / np.array([grid.columns, grid.rows])
    anchors = (decoding.anchors / image_size).repeat(grid.cells, axis=0)
    ratios = (1 if is_largest else _SMALLEST_SIZE * cell) / anchors
    if decoding.v5:
        chances = np.minimum(np.sqrt(ratios) / 2, 1 / (1 + np.exp(-_SATURATED)))
        size_logits = np.log(chances / (1 - chances))
        sizes = (2 * chances) ** 2 * anchors
    else:
        size_logits = np.log(ratios)
        sizes = ratios * anchors

    reach = _FARTHEST_LINEAR_CENTRE if decoding.linear_centres else _SATURATED
    centre_logits = np.full_like(sizes, reach if is_largest else -reach)
    offsets = centre_logits
    if not decoding.linear_centres:
        offsets = (sigmoid(centre_logits) - 0.5) * decoding.scale + 0.5
    centres = (cell_positions([grid]) + offsets) * cell
    slack = _SLACK * np.hstack([np.broadcast_to(cell, sizes.shape), sizes])
    return np.hstack([centre_logits, size_logits]), np.hstack([centres, sizes]), slack
