"""Add up each image's outcome, keeping only what the result needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.images import Placement
from harness.verify.compare import BadLayer, Outcome
from harness.verify.matching import Pairing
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
        self.needed = max(self.needed, outcome.needed)
        self.candidates_differ |= bool(outcome.before and outcome.before.unmatched)
        self.boxes_differ |= bool(outcome.unmatched)
        if len(outcome.strongest) and outcome.strongest[0] > self.best[1][0]:
            self.best = outcome.image, outcome.strongest
        image.layer_error = max(outcome.errors.values(), default=0)
        image.agrees = not outcome.bad and not outcome.unmatched
        image.unmatched = outcome.unmatched
        image.candidates_matched = outcome.before.matched if outcome.before else 0
        image.boxes_matched = outcome.after.matched if outcome.after else 0
        self.proven |= bool(image.candidates_matched or image.boxes_matched)
        if shown := outcome.after or outcome.before:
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
        def convert(rows: np.ndarray, matched: np.ndarray) -> list[Box]:
            order = np.lexsort((-rows[:, 5], matched))[:MOST_BOXES]
            places = placement.to_image(rows[order])
            return [
                Box(int(row[4]), self._name(int(row[4])), float(row[5]), _finite(place), bool(ok))
                for row, place, ok in zip(rows[order], places, matched[order], strict=True)
            ]

        shown = pairing.sure | pairing.taken
        expected = convert(pairing.expected[shown], pairing.taken[shown])
        return expected, convert(pairing.found, pairing.partner >= 0)


def _finite(place: np.ndarray) -> tuple[float, ...]:
    return tuple(place.astype(float).round(2).tolist()) if np.isfinite(place).all() else ()
