"""One detector's boxes against a data set's labels, image by image."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from harness.datasets.labelled import LabelledImage
from harness.detection.detections import ImageBoxes
from harness.scoring.precision import Matches, curves_by_class, image_precision, match


class Scorecard:
    """Collects one detector's matches. Add every image before reading a result, which is cached."""

    def __init__(self, class_numbers: np.ndarray, scored: Collection[int]) -> None:
        """`class_numbers` maps the detector's classes to the data set's. Only `scored` count."""
        self.class_numbers = class_numbers
        self.scored = np.array(sorted(scored))
        self.images: list[Matches] = []

    def add(self, image: LabelledImage, found: ImageBoxes) -> None:
        truth = image.truth_in_pixels(found.size)
        truth = truth[np.isin(truth.labels, self.scored)]
        found = replace(found, labels=self.class_numbers[found.labels])
        self.images.append(match(found[np.isin(found.labels, self.scored)], truth))

    @cached_property
    def curves(self) -> dict[int, np.ndarray]:
        return curves_by_class(self.images)

    @cached_property
    def by_image(self) -> np.ndarray:
        """Each image's own AP, or NaN for background."""
        return np.array([image_precision(image) for image in self.images], float)
