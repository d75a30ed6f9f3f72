"""One text file an image. A line is a class, then a box or an outline in shares of the image."""

from pathlib import Path

import numpy as np

from harness.datasets.labelled import Truth, read_text
from harness.errors import BadInput
from harness.images.resizing import Size

MAX_BYTES = 16 << 20
MOST_CLASSES = 1_000_000
_BOX = 4  # values: centre x, centre y, width and height
_TRIANGLE = 6  # values in the shortest outline
_OVERHANG = 0.1  # as a share of the image. Labelling tools let a box reach a little past the edge


def read_labels(path: Path, has_keypoints: bool = False) -> Truth:
    """With `has_keypoints`, what follows a box on its line is not an outline, and is skipped."""
    labels = []
    boxes = []
    for number, line in enumerate(read_text(path, "a label file", MAX_BYTES).split("\n"), 1):
        if not (words := line.split()):
            continue
        try:
            label, *values = _numbers(words[: 1 + _BOX] if has_keypoints else words)
            labels.append(_class_number(label))
            boxes.append(_box(values))
        except ValueError as error:
            raise BadInput(
                f"{path}, line {number}: expected {error}, found {line.strip()[:80]!r}. "
                "Correct the line."
            ) from None
    return Truth(np.reshape(boxes, (-1, 4)), np.array(labels, int), np.zeros(len(labels), bool))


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
    """Left, top, width and height."""
    is_outline = len(values) >= _TRIANGLE and len(values) % 2 == 0
    if len(values) != _BOX and not is_outline:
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
    """`boxes` are left, top, width and height in the pixels of an image of `size`."""
    lines = []
    for label, (left, top, width, height) in zip(labels, boxes, strict=True):
        shares = np.divide([left + width / 2, top + height / 2, width, height], size * 2)
        lines.append(" ".join([str(label), *(f"{share:.6f}" for share in shares)]) + "\n")
    return "".join(lines).encode()
