"""Boxes with scores. A box is centre x, centre y, width and height, as shares of the input."""

from dataclasses import dataclass

import numpy as np

ROW = 6  # values in the form that engines send: the box, the class and the score


@dataclass(frozen=True)
class Detections:
    """One entry for each box and class that reached a threshold."""

    boxes: np.ndarray  # NaN where an engine prints no coordinates
    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_rows(cls, values: np.ndarray) -> "Detections":
        """Read the form that engines send."""
        rows = np.reshape(values, (-1, ROW)).astype(np.float64)
        return cls(rows[:, :4], rows[:, 4].astype(int), rows[:, 5])

    def rows(self) -> np.ndarray:
        """Return the form that engines send."""
        return np.column_stack([self.boxes, self.labels, self.scores])

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray | slice) -> "Detections":
        """An array of indices gives its own shape to the result, so that pairs can broadcast."""
        return Detections(self.boxes[which], self.labels[which], self.scores[which])


@dataclass
class Candidates:
    """Every box that a network predicts, before any threshold."""

    boxes: np.ndarray
    scores: np.ndarray  # one column a class

    def above(self, threshold: float) -> Detections:
        """Return each box once for every class in which it scores above the threshold."""
        passing = np.flatnonzero(self.scores > threshold)  # quicker than asking by row and column
        index, labels = np.divmod(passing, self.scores.shape[1])
        scores = self.scores[index, labels]
        return Detections(self.boxes[index].astype(np.float64), labels, scores.astype(np.float64))


def joined(parts: list[Candidates]) -> Candidates:
    """Return the candidates of several heads, one head after another."""
    boxes = np.vstack([part.boxes for part in parts])
    scores = np.vstack([part.scores for part in parts])
    return Candidates(boxes, scores)


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def iou(a: np.ndarray, b: np.ndarray, power: float | None = None) -> np.ndarray:
    """Return the intersection over union of boxes, which broadcast.

    With `power`, a term for the distance of their centres is taken off, as in box.c:box_diou.
    """
    # One axis at a time, since NumPy is several times slower on a last dimension of 2.
    a_x, a_y, a_width, a_height = np.moveaxis(a, -1, 0)
    b_x, b_y, b_width, b_height = np.moveaxis(b, -1, 0)
    across = np.abs(a_x - b_x)
    down = np.abs(a_y - b_y)
    shared = _shared_length(a_width, b_width, across) * _shared_length(a_height, b_height, down)
    result = shared / (a_width * a_height + b_width * b_height - shared)
    if power is not None:
        hull_width = _hull_length(a_width, b_width, across)
        hull_height = _hull_length(a_height, b_height, down)
        result = result - ((across**2 + down**2) / (hull_width**2 + hull_height**2)) ** power
    return np.asarray(result)


@dataclass(frozen=True)
class ImageBoxes:
    """What is left after suppression, best first, in the pixels of the image itself."""

    boxes: np.ndarray  # left, top, width and height
    labels: np.ndarray
    scores: np.ndarray
    size: tuple[int, int]  # the image's width and height

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray) -> "ImageBoxes":
        return ImageBoxes(self.boxes[which], self.labels[which], self.scores[which], self.size)


def _shared_length(first: np.ndarray, second: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Return the overlap of two lengths whose centres are `gap` apart."""
    return np.maximum(np.minimum((first + second) / 2 - gap, np.minimum(first, second)), 0)


def _hull_length(first: np.ndarray, second: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Return the span of two lengths whose centres are `gap` apart."""
    return np.maximum((first + second) / 2 + gap, np.maximum(first, second))
