"""One text file an image. A line is a class, then a box or an outline in shares of the image."""

from pathlib import Path

import numpy as np

from harness.datasets.labelled import Truth
from harness.errors import BadInput
from harness.files import read_utf8
from harness.images.resizing import Size

MAX_BYTES = 16 << 20
MOST_CLASSES = 1_000_000  # far above any real data set, so a higher number is a mistake
_BOX_VALUES = 4  # centre x, centre y, width and height
_LEAST_OUTLINE_VALUES = 6  # a triangle's
_OVERHANG = 0.1  # as a share of the image. Labelling tools let a box reach a little past the edge


def read_labels(path: Path, has_keypoints: bool = False) -> Truth:
    """Return the boxes in a label file. An outline counts as the box around it.

    With `has_keypoints`, what follows a box on its line is not an outline, and is skipped.
    """
    labels = []
    boxes = []
    text = read_utf8(path, "a label file", MAX_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := line.split()):
            continue
        try:
            label, *values = _numbers(words[: 1 + _BOX_VALUES] if has_keypoints else words)
            labels.append(_class_number(label))
            boxes.append(_box(values))
        except ValueError as error:  # its text says what was expected
            raise BadInput(
                f"{path}, line {number}: expected {error}, found {line.strip()[:80]!r}. "
                "Correct the line."
            ) from None
    return Truth(
        np.reshape(boxes, (-1, _BOX_VALUES)), np.array(labels, int), np.zeros(len(labels), bool)
    )


def _numbers(words: list[str]) -> list[float]:
    try:
        return [float(word) for word in words]
    except ValueError:
        raise ValueError("numbers with decimal points, and spaces between them") from None


def _class_number(value: float) -> int:
    if not (0 <= value < MOST_CLASSES and value.is_integer()):
        raise ValueError("a class number from 0 first")
    return int(value)


def _box(values: list[float]) -> list[float]:
    """Return the left, top, width and height of a box or an outline."""
    is_outline = len(values) >= _LEAST_OUTLINE_VALUES and len(values) % 2 == 0
    if len(values) != _BOX_VALUES and not is_outline:
        raise ValueError("a class, centre x, centre y, width and height, or a class and an outline")
    if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values):
        raise ValueError("shares of the image from 0 to 1, not pixels or percentages")
    if is_outline:
        xs = values[0::2]
        ys = values[1::2]
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError("a width and a height that are not negative")
    return [x - width / 2, y - height / 2, width, height]


def dump_labels(labels: list[int], boxes: list[tuple[float, ...]], size: Size) -> bytes:
    """Return the contents of a label file.

    `boxes` are left, top, width and height, in the pixels of an image of `size`.
    """
    lines = []
    for label, (left, top, width, height) in zip(labels, boxes, strict=True):
        in_pixels = [left + width / 2, top + height / 2, width, height]
        shares = np.divide(in_pixels, [*size, *size])
        lines.append(" ".join([str(label), *(f"{share:.6f}" for share in shares)]) + "\n")
    return "".join(lines).encode()
