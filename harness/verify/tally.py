"""Add up each image's outcome, keeping only what the result needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.detection.detections import Detections
from harness.detection.matching import NO_PARTNER
from harness.images import Placement
from harness.verify.boxes import BoxOutcome
from harness.verify.compare import BadLayer, Outcome
from harness.verify.result import Box, ImageResult

MOST_BOXES = 100  # kept for the reports, for each image and side
_TOP_CLASSES = 5  # of a classifier, as `darknet classifier predict` shows


@dataclass
class Tally:
    """The comparison of all images so far."""

    names: Sequence[str]  # of the classes
    tolerance: float
    images: list[ImageResult] = field(default_factory=list)
    errors: dict[int, float] = field(default_factory=dict)  # each layer's worst
    bad: BadLayer | None = None  # the earliest, on any image
    smallest_tolerance: float = 0.0  # that passes
    candidates_differ: bool = False
    boxes_differ: bool = False
    has_evidence: bool = False  # some box matched, or an output without boxes was not constant
    weak_candidates: int = 0  # that were compared below the threshold
    # Of the images on which no box matched, the one with the best score, and its best scores.
    strongest_image: str = ""
    strongest_scores: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def add(self, outcome: Outcome, image: ImageResult, placement: Placement) -> None:
        """Count an image's outcome, and write it into that image's result."""
        self._add_layers(outcome)
        self._add_boxes(outcome.boxes, outcome.image)
        image.layer_error = max(outcome.errors.values(), default=0)
        image.agrees = not outcome.bad and not outcome.boxes.unmatched
        self._describe_boxes(outcome.boxes, image, placement)
        if image.candidates_matched or image.boxes_matched:
            self.has_evidence = True
        if outcome.outputs:
            expected, found = outcome.outputs
            if len(expected) == 1 or np.ptp(expected) > 0:
                self.has_evidence = True
            image.torch = self._top_classes(expected, found, image.agrees)
            image.darknet = self._top_classes(found, expected, image.agrees)

    def _add_layers(self, outcome: Outcome) -> None:
        for index, error in outcome.errors.items():
            self.errors[index] = max(error, self.errors.get(index, 0))
            self.smallest_tolerance = max(self.smallest_tolerance, error)
        if outcome.bad and (not self.bad or outcome.bad.layer.index < self.bad.layer.index):
            self.bad = outcome.bad

    def _add_boxes(self, boxes: BoxOutcome, image_name: str) -> None:
        self.smallest_tolerance = max(self.smallest_tolerance, boxes.smallest_tolerance)
        if boxes.before and boxes.before.unmatched:
            self.candidates_differ = True
        if boxes.unmatched:
            self.boxes_differ = True
        if len(boxes.strongest) and boxes.strongest[0] > self.strongest_scores[0]:
            self.strongest_image = image_name
            self.strongest_scores = boxes.strongest

    def _describe_boxes(self, boxes: BoxOutcome, image: ImageResult, placement: Placement) -> None:
        """Give the image's result its counts, and both sides' boxes at the last stage shown."""
        image.unmatched = boxes.unmatched
        image.candidates_matched = boxes.before.matched if boxes.before else 0
        image.boxes_matched = boxes.after.matched if boxes.after else 0
        pairing = boxes.after or boxes.before
        if not pairing:
            return
        is_shown = pairing.sure | pairing.taken
        image.torch = self._listed(pairing.expected[is_shown], pairing.taken[is_shown], placement)
        image.darknet = self._listed(pairing.found, pairing.partner != NO_PARTNER, placement)

    def _listed(
        self, detections: Detections, is_matched: np.ndarray, placement: Placement
    ) -> list[Box]:
        """Return boxes in the image's pixels: the unmatched ones first, and then by score."""
        order = np.lexsort((-detections.scores, is_matched))[:MOST_BOXES]
        places = placement.to_image(detections.boxes[order])
        boxes = []
        for index, place in zip(order, places, strict=True):
            label = int(detections.labels[index])
            score = float(detections.scores[index])
            matched = bool(is_matched[index])
            boxes.append(Box(label, self._name(label), score, _coordinates(place), matched))
        return boxes

    def _top_classes(self, scores: np.ndarray, other_side: np.ndarray, agrees: bool) -> list[Box]:
        """Return a classifier's best classes, as boxes without coordinates."""
        others = _best_labels(other_side)
        return [
            Box(label, self._name(label), float(scores[label]), (), agrees or label in others)
            for label in _best_labels(scores)
        ]

    def _name(self, label: int) -> str:
        return self.names[label] if label < len(self.names) else f"class {label}"


def _best_labels(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind="stable")[:_TOP_CLASSES].tolist()


def _coordinates(place: np.ndarray) -> tuple[float, ...]:
    """Round for the reports. Empty where the engine printed none, or they overflowed."""
    if not np.isfinite(place).all():
        return ()
    return tuple(place.astype(float).round(2).tolist())
