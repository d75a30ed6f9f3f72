"""Add up each image's outcome, keeping only what the result needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.detection.detections import Detections
from harness.detection.matching import NO_PARTNER, Pairing
from harness.images import Placement
from harness.verify.compare import BadLayer, Outcome
from harness.verify.result import Box, ImageResult

MOST_BOXES = 100  # kept for the reports, for each image and side


@dataclass
class Tally:
    names: Sequence[str]
    tolerance: float
    images: list[ImageResult] = field(default_factory=list)
    errors: dict[int, float] = field(default_factory=dict)
    bad: BadLayer | None = None
    needed: float = 0.0
    candidates_differ: bool = False
    boxes_differ: bool = False
    proven: bool = False  # some box matched, or an output without boxes was not constant
    weak: int = 0  # candidates that were compared below the threshold
    best: tuple[str, np.ndarray] = ("", np.zeros(1))  # the image with the strongest candidates

    def add(self, outcome: Outcome, image: ImageResult, placement: Placement) -> None:
        for index, error in outcome.errors.items():
            self.errors[index] = max(error, self.errors.get(index, 0))
        if outcome.bad and (not self.bad or outcome.bad.layer.index < self.bad.layer.index):
            self.bad = outcome.bad
        boxes = outcome.boxes
        self.needed = max(self.needed, boxes.needed, *outcome.errors.values())
        self.candidates_differ |= bool(boxes.before and boxes.before.unmatched)
        self.boxes_differ |= bool(boxes.unmatched)
        if len(boxes.strongest) and boxes.strongest[0] > self.best[1][0]:
            self.best = outcome.image, boxes.strongest
        image.layer_error = max(outcome.errors.values(), default=0)
        image.agrees = not outcome.bad and not boxes.unmatched
        image.unmatched = boxes.unmatched
        image.candidates_matched = boxes.before.matched if boxes.before else 0
        image.boxes_matched = boxes.after.matched if boxes.after else 0
        self.proven |= bool(image.candidates_matched or image.boxes_matched)
        if shown := boxes.after or boxes.before:
            image.torch, image.darknet = self._boxes(shown, placement)
        if outcome.outputs:
            self.proven |= bool(np.ptp(outcome.outputs[0]) > 0 or (len(outcome.outputs[0]) == 1))
            tops = [np.argsort(-y, kind="stable")[:5].tolist() for y in outcome.outputs]
            image.torch, image.darknet = (
                [Box(i, self._name(i), float(y[i]), (), image.agrees or i in other) for i in top]
                for y, top, other in zip(outcome.outputs, tops, tops[::-1], strict=True)
            )

    def _name(self, label: int) -> str:
        return self.names[label] if label < len(self.names) else f"class {label}"

    def _boxes(self, pairing: Pairing, placement: Placement) -> tuple[list[Box], list[Box]]:
        def convert(detections: Detections, matched: np.ndarray) -> list[Box]:
            order = np.lexsort((-detections.scores, matched))[:MOST_BOXES]
            places = placement.to_image(detections.boxes[order])
            labels = detections.labels[order].tolist()
            scores = detections.scores[order].tolist()
            return [
                Box(label, self._name(label), score, _finite(place), bool(ok))
                for label, score, place, ok in zip(
                    labels, scores, places, matched[order], strict=True
                )
            ]

        shown = pairing.sure | pairing.taken
        expected = convert(pairing.expected[shown], pairing.taken[shown])
        return expected, convert(pairing.found, pairing.partner != NO_PARTNER)


def _finite(place: np.ndarray) -> tuple[float, ...]:
    return tuple(place.astype(float).round(2).tolist()) if np.isfinite(place).all() else ()
