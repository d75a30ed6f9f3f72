"""A data set in memory, whichever form it was stored in."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from harness.errors import BadInput
from harness.files import StrPath
from harness.images.resizing import Size

SHARES = (1, 1)  # the canvas of boxes that are given as shares of the image
_ASPECT_SLACK = 0.02  # a scaled copy of an image keeps its shape to within rounding


@dataclass(frozen=True, slots=True)
class Truth:
    """One image's labelled boxes."""

    boxes: np.ndarray  # left, top, width and height
    labels: np.ndarray  # the data set's own class numbers
    crowds: np.ndarray  # which boxes are regions of many objects, where no detection counts
    canvas: Size | None = SHARES  # what the boxes were measured on; None for the image itself

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: np.ndarray) -> "Truth":
        return Truth(self.boxes[which], self.labels[which], self.crowds[which], self.canvas)


BACKGROUND = Truth(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, bool))


@dataclass(frozen=True, slots=True)
class LabelledImage:
    path: Path
    truth: Truth
    label_file: Path | None  # None if there is none, which makes the image background

    def truth_in_pixels(self, size: Size) -> Truth:
        """Return the boxes in the pixels of the decoded, upright image, which has `size`."""
        truth = self.truth
        if truth.canvas is None:
            return truth
        scale = np.divide(size, truth.canvas)
        if truth.canvas != SHARES and abs(scale[0] / scale[1] - 1) > _ASPECT_SLACK:
            raise BadInput(
                f"{self.path}: expected {truth.canvas[0]}×{truth.canvas[1]} pixels, as in "
                f"{self.label_file}, found {size[0]}×{size[1]}. If it was labelled without regard "
                "to its EXIF rotation, remove that tag. Otherwise correct its entry."
            )
        return Truth(truth.boxes * np.tile(scale, 2), truth.labels, truth.crowds, size)


@dataclass
class DataSet:
    images: list[LabelledImage]
    names: list[str] = field(default_factory=list)  # empty if its classes are only numbered
    names_from: StrPath | None = None  # the file or the model that has them
    notes: list[str] = field(default_factory=list)

    @property
    def used_classes(self) -> list[int]:
        """The classes that have a box to find, which a crowd is not."""
        used = set()
        for image in self.images:
            truth = image.truth
            used.update(truth.labels[~truth.crowds].tolist())
        return sorted(used)
