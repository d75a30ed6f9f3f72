"""Find a model's own decoding of its heads, or refuse it with the reason why it cannot be read.

The heads' shapes do not say how their channels divide into anchors and entries, nor whether several
convolutions are the branches of one head. So each possibility is probed until one can be read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.detection.detections import Candidates
from harness.errors import BadInput
from harness.formats.decoding import Decoding
from harness.formats.head_layout import FIRST_CLASS, OBJECTNESS
from harness.tracing.heads.boxes.anchored import read_anchored
from harness.tracing.heads.boxes.distances import read_distances
from harness.tracing.heads.boxes.errors import Misordered, Unreadable
from harness.tracing.heads.boxes.places import BoxPlaces
from harness.tracing.heads.boxes.probe import CandidateProbe, Probe, flat_output
from harness.tracing.heads.boxes.scores import ScorePlaces, class_probabilities, sigmoid
from harness.tracing.heads.boxes.signs import box_making_op, selects_rows
from harness.tracing.heads.branches import JoinedHead, Joining, possible_joinings
from harness.tracing.heads.grids import Grid, grids_of, ops_after, possible_entries
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Op, Trace, Value


class UnreadableBoxes(BadInput):
    """The model computes something from its heads that cannot be compared with darknet's boxes."""


@dataclass
class Decoder:
    """How a model decodes its raw heads, and where its outputs hold the result."""

    raw_heads: list[Value]
    grids: list[Grid]
    positions: list[int]  # which of the model's outputs hold the boxes and the scores
    boxes: BoxPlaces
    scores: ScorePlaces
    heads: list[Decoding] | None  # None where no head of darknet's decodes like it

    @property
    def best_class_only(self) -> bool:
        """Whether the model returns only the number and the score of each box's best class."""
        return self.scores.labels is not None

    def candidates(self, outputs: list[Tensor], raw_heads: Sequence[Tensor] = ()) -> Candidates:
        """Read the boxes and the scores from what the model returned for an image.

        Darknet scores every class. With `best_class_only`, the other classes' scores are therefore
        computed from `raw_heads`, the heads' values for that image.
        """
        output = flat_output(outputs, self.positions)
        scores = self.scores.read(output)
        if self.scores.labels is not None:
            best_scores = scores[:, 0]
            best_classes = output[self.scores.labels].astype(int)
            scores = self._scores_from_heads(raw_heads)
            scores[np.arange(len(best_scores)), best_classes] = best_scores
        return Candidates(self.boxes.read(output), scores)

    def _scores_from_heads(self, raw_heads: Sequence[Tensor]) -> np.ndarray:
        by_head = [
            head.reshape(grid.anchors, -1, grid.cells).transpose(1, 2).flatten(0, 1)
            for head, grid in zip(raw_heads, self.grids, strict=True)
        ]
        logits = torch.cat(by_head).numpy()
        return sigmoid(logits[:, [OBJECTNESS]]) * class_probabilities(logits, self.scores.softmax)


def find_decoder(model: Model, trace: Trace, heads: list[Value]) -> Decoder | None:
    """Return how the model decodes its boxes, or None if it returns its heads undecoded.

    `heads` are its last convolutions. If they are branches, the decoder's own heads are joined from
    them. Raises UnreadableBoxes for an output that is neither raw heads nor readable boxes.
    """
    if not heads or trace.returned == heads:
        return None
    later_ops = ops_after(trace, heads)
    for op in later_ops:
        if selects_rows(op):
            raise _refusal(op, "it picks among them here, as a threshold or suppression does")
    try:
        return _try_each_joining(model, trace, heads)
    except Misordered as error:
        raise BadInput(
            f"{heads[0].op.place()}: the model's heads hold the {error.what}, which darknet cannot "
            f"follow. {error.fix}, and take the reordering out of forward."
        ) from None
    except Unreadable as error:
        last_op = later_ops[-1] if later_ops else heads[-1].op
        raise _refusal(box_making_op(trace, heads) or last_op, str(error)) from None


def _refusal(op: Op, reason: str) -> UnreadableBoxes:
    return UnreadableBoxes(
        f"{op.place()}: the model goes on from its raw heads to boxes that cannot be compared "
        f"with darknet's: {reason}. Make forward return the raw heads, or the decoded rows of all "
        "cells before any clipping, threshold or suppression. For masks, keypoints, angles or "
        "other formulas, use `export --raw`, and decode the outputs in your own code."
    )


def _try_each_joining(model: Model, trace: Trace, convolutions: list[Value]) -> Decoder | None:
    """Read the convolutions as branches in each possible way, and last as whole heads.

    The first decoder with known formulas wins, and failing that the first with any. If there is
    none, the first failure is raised.
    """
    with_unknown_formulas = []
    failures = []
    options: list[Sequence[Value]] = [*possible_joinings(convolutions), convolutions]
    for heads in options:
        try:
            decoder = _read_output(Probe(model, trace, list(heads)), trace)
        except Unreadable as failure:
            failures.append(failure)
            continue
        if decoder is None or decoder.heads:
            return decoder
        with_unknown_formulas.append(decoder)
    if not with_unknown_formulas:
        raise failures[0]
    return with_unknown_formulas[0]


def _read_output(probe: Probe, trace: Trace) -> Decoder | None:
    """Return the decoder for the probe's heads, or None if no output is decoded from them."""
    positions = probe.decoded_positions()
    if not positions:
        return None
    head = probe.heads[0]
    if isinstance(head, JoinedHead):
        return _read_joined_heads(probe, positions, head.joining)
    return _read_whole_heads(probe, positions, trace)


def _read_joined_heads(probe: Probe, positions: list[int], joining: Joining) -> Decoder:
    """Read heads that are joined from branches, whose widths give the number of entries."""
    grids = grids_of(probe.heads, joining.entries)
    candidate_probe = CandidateProbe(probe, positions, grids, joining.entries)
    if joining.bins:
        return Decoder(
            probe.heads, grids, positions, *read_distances(candidate_probe, joining.bins)
        )
    boxes, scores, decodings = read_anchored(candidate_probe)
    if scores.ignores_class:
        raise Unreadable("its scores leave out one of its branches")
    return Decoder(probe.heads, grids, positions, boxes, scores, decodings)


def _read_whole_heads(probe: Probe, positions: list[int], trace: Trace) -> Decoder:
    """Read heads that are one convolution each, by trying each possible number of entries."""
    failures = []
    for entries in _likeliest_entries_first(probe.heads, trace):
        grids = grids_of(probe.heads, entries)
        try:
            boxes, scores, decodings = read_anchored(
                CandidateProbe(probe, positions, grids, entries)
            )
        except Unreadable as failure:
            failures.append(failure)
            continue
        return Decoder(probe.heads, grids, positions, boxes, scores, decodings)
    if failures:
        raise failures[0]
    raise Unreadable("its heads hold more than boxes and their scores")


def _likeliest_entries_first(heads: list[Value], trace: Trace) -> list[int]:
    """Return the possible numbers of entries, starting with those that an output's shape shows."""
    lengths = {length for output in trace.outputs for length in output.shape}

    def is_shown(entries: int) -> bool:
        classes = entries - FIRST_CLASS
        return entries in lengths or classes in lengths

    return sorted(possible_entries(heads), key=lambda entries: not is_shown(entries))
