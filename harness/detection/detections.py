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
        rows = np.reshape(values, (-1, ROW)).astype(np.float64)
        return cls(rows[:, :4], rows[:, 4].astype(int), rows[:, 5])

    def rows(self) -> np.ndarray:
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
        passing = np.flatnonzero(self.scores > threshold)  # quicker than asking by row and column
        index, labels = np.divmod(passing, self.scores.shape[1])
        scores = self.scores[index, labels]
        return Detections(self.boxes[index].astype(np.float64), labels, scores.astype(np.float64))


def joined(parts: list[Candidates]) -> Candidates:
    return Candidates(np.vstack([p.boxes for p in parts]), np.vstack([p.scores for p in parts]))


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def iou(a: np.ndarray, b: np.ndarray, power: float | None = None) -> np.ndarray:
    """The boxes broadcast. With `power`, their distance is taken off, as in box.c:box_diou."""
    a_size, b_size = a[..., 2:], b[..., 2:]
    reach = (a_size + b_size) / 2
    gap = np.abs(a[..., :2] - b[..., :2])
    sides = np.minimum(reach - gap, np.minimum(a_size, b_size)).clip(0)
    shared = sides[..., 0] * sides[..., 1]
    result = shared / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared)
    if power is not None:
        hull = np.maximum(reach + gap, np.maximum(a_size, b_size))
        result = result - ((gap**2).sum(-1) / (hull**2).sum(-1)) ** power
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
