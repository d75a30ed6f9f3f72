"""Read a head that gives the distances from a cell's centre to a box's four sides.

Each distance is the mean of a distribution over bins of one cell, as in YOLOv8. There are no
anchors and no objectness.
"""

import numpy as np
import torch

from harness.formats.decoding import Decoding
from harness.tracing.heads.boxes.columns import Columns, Role, find_columns
from harness.tracing.heads.boxes.places import BoxPlaces, cell_positions, grid_sides, match_boxes
from harness.tracing.heads.boxes.probe import CandidateProbe, Unreadable
from harness.tracing.heads.boxes.scores import ScorePlaces, find_class_scores
from harness.tracing.heads.branches import BOX_ENTRIES

_WIDEST_LOGIT = 4.0  # of the random ones, which then give distances over most of the bins


def read_distances(
    probe: CandidateProbe, bins: int
) -> tuple[BoxPlaces, ScorePlaces, list[Decoding]]:
    """Raises Unreadable unless the output holds just the boxes and scores that these give."""
    box_entries = BOX_ENTRIES * bins
    generator = np.random.default_rng(0)
    logits = generator.uniform(-_WIDEST_LOGIT, _WIDEST_LOGIT, (probe.count, probe.entries))
    logits = logits.astype(np.float32)
    columns = _columns(probe, box_entries, logits)
    output = probe(logits)

    height, width = probe.probe.image.shape[2:]
    wanted = _boxes(logits[:, :box_entries], probe)
    box_columns = [each for role, own in columns.items() if Role.X in role for each in own.T]
    boxes = match_boxes(box_columns, output, wanted, probe.grids, (width, height))
    if Role.X | Role.CLASSES in columns:
        raise Unreadable("its scores depend on its boxes")
    scores = find_class_scores(columns, logits[:, box_entries:], output)
    strides = [np.array([[width / grid.columns, height / grid.rows]]) for grid in probe.grids]
    return boxes, scores, [Decoding(stride, bins=bins) for stride in strides]


def _columns(probe: CandidateProbe, box_entries: int, logits: np.ndarray) -> Columns:
    """All four sides count as one role, since their values tell the columns apart."""
    entries = {Role.X: slice(box_entries), Role.CLASSES: slice(box_entries, None)}
    resting, moved = logits[:2]
    return find_columns(probe, entries, resting, moved)


def _boxes(logits: np.ndarray, probe: CandidateProbe) -> np.ndarray:
    """Rows of centre x, centre y, width and height, as shares of the image."""
    chances = torch.from_numpy(logits).double().unflatten(1, (BOX_ENTRIES, -1)).softmax(2).numpy()
    distances = chances @ np.arange(chances.shape[2])
    before, after = distances[:, :2], distances[:, 2:]
    centres = cell_positions(probe.grids) + 0.5 + (after - before) / 2
    return np.hstack([centres, before + after]) / np.tile(grid_sides(probe.grids), 2)
