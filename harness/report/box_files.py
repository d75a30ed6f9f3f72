"""The files that `detect` writes. None of them ever replaces a user's image or label file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.datasets.yolo_text import dump_labels
from harness.errors import BadInput
from harness.files import StrPath, write_bytes
from harness.formats.layer import COLOUR_CHANNELS
from harness.formats.outputs import Output, guard, marked_output
from harness.inference.detector import Image, pixels_of
from harness.inference.results import Detected
from harness.report import boxes
from harness.report.picture import MOST_IMAGES


@dataclass(frozen=True)
class BoxFiles:
    """The images of a run, and where to write each kind of file that was asked for."""

    images: Sequence[Image]
    json: StrPath | None
    picture: StrPath | None
    labels_folder: StrPath | None
    pictures_folder: StrPath | None

    def guard(self, inputs: Iterable[StrPath | None]) -> None:
        """Refuse before any work. Only a file that shows itself to be ours may be replaced."""
        outputs = []
        if self.json:
            outputs.append(marked_output(self.json, "JSON from `detect`", boxes.JSON_MARK))
        if self.picture:
            outputs.append(_picture_output(self.picture))
        image_files = [image for image in self.images if isinstance(image, Path)]
        guard(outputs, [*inputs, *image_files])
        for path in self._paths_in(self.labels_folder, ".txt"):
            if os.path.lexists(path):  # even an empty one, which marks its image as background
                raise BadInput(
                    f"{path}: a label file is there already, and labels are never replaced. Give "
                    "--save-labels a new folder."
                )
        pictures = self._paths_in(self.pictures_folder, ".png")
        guard(_picture_output(path) for path in pictures if os.path.exists(path))

    def write(self, result: Detected) -> None:
        """Write each file of boxes, labels or pictures that was asked for."""
        for folder in filter(None, (self.labels_folder, self.pictures_folder)):
            os.makedirs(folder, exist_ok=True)
        if self.json:
            write_bytes(self.json, boxes.as_json(result))
        for index, path in enumerate(self._paths_in(self.labels_folder, ".txt")):
            found = result.images[index]
            labels = [box.label for box in found.boxes]
            write_bytes(path, dump_labels(labels, [box.box for box in found.boxes], found.size))
        if self.picture:
            write_bytes(self.picture, self._overview(result))
        for index, path in enumerate(self._paths_in(self.pictures_folder, ".png")):
            write_bytes(path, boxes.as_png(self._pixels(index), result.images[index]))

    def _overview(self, result: Detected) -> bytes:
        """Draw the only image at its own size, or else the first ones on a contact sheet."""
        if len(self.images) == 1:
            return boxes.as_png(self._pixels(0), result.images[0])
        first = enumerate(result.images[:MOST_IMAGES])
        return boxes.as_sheet([boxes.tile(self._pixels(index), found) for index, found in first])

    def _pixels(self, index: int) -> np.ndarray:
        return pixels_of(self.images[index], "An image", COLOUR_CHANNELS)

    def _paths_in(self, folder: StrPath | None, suffix: str) -> list[Path]:
        """Return a path for each image, named as it is. Arrays are numbered from 1."""
        if not folder:
            return []
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise BadInput(f"{folder}: expected a folder, found a file. Choose another name.")
        by_stem: dict[str, Image] = {}
        for number, image in enumerate(self.images, 1):
            stem = image.stem if isinstance(image, Path) else str(number)
            if stem in by_stem:
                raise BadInput(
                    f"{Path(folder, stem + suffix)}: two images would share this file. Run them "
                    "separately, each with its own folder."
                )
            by_stem[stem] = image
        return [Path(folder, stem + suffix) for stem in by_stem]


def _picture_output(path: StrPath) -> Output:
    return marked_output(path, "a picture that `detect` drew", boxes.PNG_MARK)
