"""Read the output of heads that give the distances from a cell's centre to a box's four sides.

Each distance is the mean of a distribution over bins of one cell, as in YOLOv8. There are no
anchors and no objectness. So nothing is left to measure: we compute the boxes ourselves, and look
for them in the output.
"""

import numpy as np
import torch

from harness.formats.decoding import Decoding
from harness.formats.head_layout import BOX_ENTRIES
from harness.tracing.heads.boxes.columns import Role, find_columns
from harness.tracing.heads.boxes.errors import Unreadable
from harness.tracing.heads.boxes.places import BoxPlaces, locate_known_boxes
from harness.tracing.heads.boxes.probe import CandidateProbe
from harness.tracing.heads.boxes.scores import ScorePlaces, locate_class_scores
from harness.tracing.heads.grids import Grid, cell_positions, grid_sides

_RANDOM_LOGIT_LIMIT = 4.0  # wide enough to give distances over most of the bins
_BOX_ROLE = Role.X  # stands for all four sides, since their values tell the columns apart


def read_distances(
    probe: CandidateProbe, bins: int
) -> tuple[BoxPlaces, ScorePlaces, list[Decoding]]:
    """Return where the output has its boxes and its scores, and each head's decoding.

    Raises Unreadable unless they are just the boxes and the scores that YOLOv8's formulas give.
    """
    first_class = BOX_ENTRIES * bins
    entries = {_BOX_ROLE: slice(first_class), Role.CLASSES: slice(first_class, None)}
    logits = probe.random_logits(_RANDOM_LOGIT_LIMIT)
    columns = find_columns(probe, entries, baseline=logits[0], perturbed=logits[1])
    output = probe(logits)

    box_columns: list[np.ndarray] = []
    for role, indices in columns.items():
        if _BOX_ROLE in role:
            box_columns += list(indices.T)
    expected = _expected_boxes(logits[:, :first_class], probe.grids)
    boxes = locate_known_boxes(box_columns, output, expected, probe.grids, probe.image_size)

    if (_BOX_ROLE | Role.CLASSES) in columns:
        raise Unreadable("its scores depend on its boxes")
    scores = locate_class_scores(columns, logits[:, first_class:], output)

    # A head's one anchor is its cell, which is the unit of the distances.
    width, height = probe.image_size
    strides = [np.array([[width / grid.columns, height / grid.rows]]) for grid in probe.grids]
    return boxes, scores, [Decoding(stride, bins=bins) for stride in strides]


def _expected_boxes(logits: np.ndarray, grids: list[Grid]) -> np.ndarray:
    """Decode the bins' logits to rows of centre x, centre y, width and height, in shares."""
    by_side = torch.from_numpy(logits).double().unflatten(1, (BOX_ENTRIES, -1))
    probabilities = by_side.softmax(2).numpy()
    distances = probabilities @ np.arange(probabilities.shape[2])
    left_and_top = distances[:, :2]
    right_and_bottom = distances[:, 2:]
    centres = cell_positions(grids) + 0.5 + (right_and_bottom - left_and_top) / 2
    sizes = left_and_top + right_and_bottom
    return np.hstack([centres, sizes]) / np.tile(grid_sides(grids), 2)
