"""Read the output of heads whose candidates hold x, y, width, height, objectness and classes."""

import numpy as np

from harness.formats.decoding import Decoding
from harness.formats.head_layout import FIRST_CLASS, HEIGHT, OBJECTNESS, PLAIN_LAYOUT, WIDTH, X, Y
from harness.tracing.heads.boxes.clamps import is_clamped
from harness.tracing.heads.boxes.columns import Role, RoleEntries, find_columns
from harness.tracing.heads.boxes.formula import identify_decodings
from harness.tracing.heads.boxes.places import BoxPlaces, locate_boxes_by_role
from harness.tracing.heads.boxes.probe import CandidateProbe
from harness.tracing.heads.boxes.scores import ScorePlaces, locate_scores

_ROLE_ENTRIES: RoleEntries = {
    Role.X: X,
    Role.Y: Y,
    Role.WIDTH: WIDTH,
    Role.HEIGHT: HEIGHT,
    Role.OBJECTNESS: OBJECTNESS,
    Role.CLASSES: PLAIN_LAYOUT.classes,
}

# The logits of the first and the last class. They rise at the baseline and fall when perturbed, so
# that the number of the best class changes too. The values themselves are arbitrary.
_BASELINE_CLASSES = (0.1, 0.5)
_PERTURBED_CLASSES = (2.9, 1.1)
# x, y, width, height and objectness. Any will do whose changes do not cancel in a box's corner.
_PERTURBED_BOX = (0.71, 0.83, 0.37, 0.43, 1.3)

_RANDOM_LOGIT_LIMIT = 2.0  # further out, a small box is lost in the rounding of its corners
_BEST_CLASS_LEAD = 0.1  # added to the best class's logit, so that rounding cannot pick another


def read_anchored(probe: CandidateProbe) -> tuple[BoxPlaces, ScorePlaces, list[Decoding] | None]:
    """Return where the output has its boxes and its scores, and each head's decoding.

    The decodings are None if the boxes follow no formula that we know. Raises Unreadable if the
    boxes or the scores cannot be found at all.
    """
    baseline = _baseline_row(probe.entries)
    baseline_output = probe(np.tile(baseline, (probe.candidates, 1)))
    columns = find_columns(probe, _ROLE_ENTRIES, baseline, _perturbed_row(probe.entries))
    boxes = locate_boxes_by_role(columns, baseline_output, probe.grids, probe.image_size)

    logits = _random_logits(probe)
    output = probe(logits)
    scores = locate_scores(columns, logits, output)
    decodings = identify_decodings(
        probe.grids,
        probe.image_size,
        baseline_boxes=boxes.read(baseline_output),
        logits=logits,
        boxes=boxes.read(output),
        softmax=scores.softmax,
    )
    if decodings and is_clamped(probe, boxes, decodings, logits):
        decodings = None
    return boxes, scores, decodings


def _baseline_row(entries: int) -> np.ndarray:
    """Return the logits for which a box has its anchor's size, and has not left its cell."""
    row = np.zeros(entries, np.float32)
    row[FIRST_CLASS:] = np.linspace(*_BASELINE_CLASSES, entries - FIRST_CLASS)
    return row


def _perturbed_row(entries: int) -> np.ndarray:
    """Return logits that differ from the baseline in every entry."""
    row = np.empty(entries, np.float32)
    row[:FIRST_CLASS] = _PERTURBED_BOX
    row[FIRST_CLASS:] = np.linspace(*_PERTURBED_CLASSES, entries - FIRST_CLASS)
    return row


def _random_logits(probe: CandidateProbe) -> np.ndarray:
    """Return logits with one clearly best class a candidate, and shared classes kept equal."""
    logits = probe.random_logits(_RANDOM_LOGIT_LIMIT)
    best_class = FIRST_CLASS + logits[:, FIRST_CLASS:].argmax(1)
    logits[np.arange(probe.candidates), best_class] += _BEST_CLASS_LEAD
    logits[:, FIRST_CLASS:] = logits[probe.class_owners, FIRST_CLASS:]
    return logits
