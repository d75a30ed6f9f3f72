"""A model's own decoding: found, read, or refused."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.detection.detections import Candidates
from harness.errors import BadInput
from harness.formats.decoding import Decoding
from harness.tracing.heads.boxes.columns import (
    DARKNET_ENTRIES,
    find_columns,
    moved_row,
    resting_row,
)
from harness.tracing.heads.boxes.distances import read_distances
from harness.tracing.heads.boxes.formula import fit_decodings
from harness.tracing.heads.boxes.places import BoxPlaces, find_boxes
from harness.tracing.heads.boxes.probe import (
    CandidateProbe,
    Misordered,
    Probe,
    Unreadable,
    flattened,
)
from harness.tracing.heads.boxes.scores import ScorePlaces, class_chances, find_scores, sigmoid
from harness.tracing.heads.branches import JoinedHead, joinings
from harness.tracing.heads.grids import (
    FIRST_CLASS,
    OBJECTNESS,
    Grid,
    grids_of,
    ops_after,
    possible_entries,
)
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Op, Trace, Value

_SELECTIONS = ("nonzero", "masked_select", "nms")
_WIDEST_LOGIT = 2.0  # of the random ones. Further out, a small box is lost in its corners' rounding


class UnreadableBoxes(BadInput):
    """The model computes something from its heads that cannot be compared with darknet's boxes."""


@dataclass
class Decoder:
    raw_heads: list[Value]
    grids: list[Grid]
    positions: list[int]  # which of the model's outputs hold the boxes and the scores
    boxes: BoxPlaces
    scores: ScorePlaces
    heads: list[Decoding] | None  # None where no head of darknet's decodes like it

    @property
    def best_class_only(self) -> bool:
        return self.scores.labels is not None

    def candidates(self, outputs: list[Tensor], raw_heads: Sequence[Tensor] = ()) -> Candidates:
        """`raw_heads` is needed only with `best_class_only`, since darknet scores every class."""
        flat = flattened(outputs, self.positions)
        scores = self.scores.read(flat)
        if self.scores.labels is not None:
            best = scores[:, 0]
            scores = self._all_scores(raw_heads)
            scores[np.arange(len(best)), flat[self.scores.labels].astype(int)] = best
        return Candidates(self.boxes.read(flat), scores)

    def _all_scores(self, raw_heads: Sequence[Tensor]) -> np.ndarray:
        by_head = [
            head.reshape(grid.anchors, -1, grid.rows * grid.columns).transpose(1, 2).flatten(0, 1)
            for head, grid in zip(raw_heads, self.grids, strict=True)
        ]
        logits = torch.cat(by_head).numpy()
        return sigmoid(logits[:, [OBJECTNESS]]) * class_chances(logits, self.scores.softmax)


def find_decoder(model: Model, trace: Trace, heads: list[Value]) -> Decoder | None:
    """None if the model returns its raw heads. Raises UnreadableBoxes for any other output.

    `heads` are its last convolutions. The decoder's are joined from them, if they are branches.
    """
    if not heads or trace.returned == heads:
        return None
    tail = ops_after(trace, heads)
    if selection := next(filter(_selects_rows, tail), None):
        raise _refusal(selection, "it picks among them here, as a threshold or suppression does")
    try:
        return _read_any_way(model, trace, heads)
    except Misordered as error:
        what, fix = error.args
        raise BadInput(
            f"{heads[0].op.place()}: the model's heads hold the {what}, which darknet cannot "
            f"follow. {fix}, and take the reordering out of forward."
        ) from None
    except Unreadable as error:
        last = tail[-1] if tail else heads[-1].op
        raise _refusal(_making_boxes(trace, heads) or last, str(error)) from None


def clearly_makes_boxes(trace: Trace, heads: list[Value]) -> bool:
    """Whether the model works on its heads as only a detector would."""
    return _making_boxes(trace, heads) is not None


def _making_boxes(trace: Trace, heads: list[Value]) -> Op | None:
    if not heads or any(len(head.shape) != 4 for head in heads):
        return None
    sides = {side for head in heads for side in head.shape[2:] if side > 1}
    tail = ops_after(trace, heads)
    return next((op for op in tail if _selects_rows(op) or _uses_cell_positions(op, sides)), None)


def _selects_rows(op: Op) -> bool:
    by_mask = op.name == "index" and any(value.dtype == torch.bool for value in op.inputs[1:])
    return by_mask or op.name in _SELECTIONS


def _uses_cell_positions(op: Op, sides: set[int]) -> bool:
    """Whether it adds a constant with one evenly spaced value for each row or column of a grid."""
    if op.name not in ("add", "sub"):
        return False
    for constant in op.args.values():
        if isinstance(constant, Tensor) and len(values := np.unique(constant.numpy())) in sides:
            steps = np.diff(values)
            return np.allclose(steps, steps[0], 1e-3)
    return False


def _refusal(op: Op, reason: str) -> UnreadableBoxes:
    return UnreadableBoxes(
        f"{op.place()}: the model goes on from its raw heads to boxes that cannot be compared "
        f"with darknet's: {reason}. Make forward return the raw heads, or the decoded rows of all "
        "cells before any clipping, threshold or suppression. For masks, keypoints, angles or "
        "other formulas, use `export --raw`, and decode the outputs in your own code."
    )


def _read_any_way(model: Model, trace: Trace, convolutions: list[Value]) -> Decoder | None:
    """The first reading with known formulas. Failing that, the first at all, or its failure."""
    decoders = []
    failures = []
    readings: list[Sequence[Value]] = [*joinings(convolutions), convolutions]
    for heads in readings:
        try:
            decoder = _read_output(Probe(model, trace, list(heads)), trace)
        except Unreadable as failure:
            failures.append(failure)
            continue
        if decoder is None or decoder.heads:
            return decoder
        decoders.append(decoder)
    if not decoders:
        raise failures[0]
    return decoders[0]


def _read_output(probe: Probe, trace: Trace) -> Decoder | None:
    positions = probe.computed_outputs()
    if not positions:
        return None
    if isinstance(head := probe.heads[0], JoinedHead):
        entries = sum(head.joining.widths)
        candidates = CandidateProbe(probe, positions, grids_of(probe.heads, entries), entries)
        return _read_joined(candidates, head.joining.bins)
    # The right number of entries is likely to show in the output's shapes, so try those first.
    sides = {side for output in trace.outputs for side in output.shape}
    choices = possible_entries(probe.heads)
    choices.sort(key=lambda entries: not sides & {entries, entries - FIRST_CLASS})
    failures = []
    for entries in choices:
        grids = grids_of(probe.heads, entries)
        try:
            return _read_candidates(CandidateProbe(probe, positions, grids, entries))
        except Unreadable as failure:
            failures.append(failure)
    raise failures[0] if failures else Unreadable("its heads hold more than boxes and their scores")


def _read_joined(probe: CandidateProbe, bins: int) -> Decoder:
    if bins:
        found = read_distances(probe, bins)
        return Decoder(probe.probe.heads, probe.grids, probe.positions, *found)
    decoder = _read_candidates(probe)
    if decoder.scores.ignores_class:
        raise Unreadable("its scores leave out one of its branches")
    return decoder


def _read_candidates(probe: CandidateProbe) -> Decoder:
    height, width = probe.probe.image.shape[2:]
    resting = resting_row(probe.entries)
    at_rest = probe(np.tile(resting, (probe.count, 1)))
    columns = find_columns(probe, DARKNET_ENTRIES, resting, moved_row(probe.entries))
    boxes = find_boxes(columns, at_rest, probe.grids, (width, height))

    shape = (probe.count, probe.entries)
    logits = np.random.default_rng(0).uniform(-_WIDEST_LOGIT, _WIDEST_LOGIT, shape)
    logits = logits.astype(np.float32)
    # One class stands out, or rounding could decide which is the best.
    best = FIRST_CLASS + logits[:, FIRST_CLASS:].argmax(1)
    logits[np.arange(probe.count), best] += 0.1
    logits[:, FIRST_CLASS:] = logits[probe.class_owners, FIRST_CLASS:]
    output = probe(logits)
    scores = find_scores(columns, logits, output)
    decodings = fit_decodings(
        probe.grids,
        (width, height),
        boxes.read(at_rest),
        logits,
        boxes.read(output),
        scores.softmax,
    )
    return Decoder(probe.probe.heads, probe.grids, probe.positions, boxes, scores, decodings)
