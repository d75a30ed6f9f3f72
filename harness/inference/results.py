"""What `detect` returns. The fields are the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.detection.detections import ImageBoxes


@dataclass(frozen=True, slots=True)
class Detection:
    """One box.

    Attributes:
        label: Its class's number, from 0.
        name: Its class's name, or "class 3" if no names are known.
        score: Its confidence, in 0..1.
        box: Its left, top, width and height in the image's pixels.
    """

    label: int
    name: str
    score: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class ImageDetections:
    """The boxes on one image.

    Attributes:
        path: The image's file, or None for an array.
        size: Its width and height, after turning it upright.
        boxes: What was found, best first.
    """

    path: str | None
    size: tuple[int, int]
    boxes: list[Detection]


@dataclass(frozen=True)
class Method:
    """How the boxes were made.

    Attributes:
        file: The detector's file, or the name of a module's class.
        cfg: Its cfg, if it was run with one.
        computed_by: What ran the network.
        size: The width and height of the network's input.
        fit: How images were brought to that size: letterbox or stretch.
        fit_origin: Why that way, such as "as the cfg says".
        threshold: The lowest score of a box.
        overlap: The IoU above which the weaker of two boxes of a class was dropped.
        max_boxes: The most boxes for one image.
    """

    file: str
    cfg: str | None
    computed_by: str
    size: tuple[int, int]
    fit: str
    fit_origin: str
    threshold: float
    overlap: float
    max_boxes: int


@dataclass
class Detected:
    """What `detect` found.

    Attributes:
        method: How the boxes were made.
        notes: Sentences for the user, such as where the class names came from.
        images: The boxes of each image, in the order that the images were given.
    """

    method: Method
    notes: list[str]
    images: list[ImageDetections] = field(repr=False)


def as_detections(found: ImageBoxes, names: Sequence[str]) -> list[Detection]:
    """Turn arrays of boxes into records of plain Python values."""
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    return [
        Detection(label, class_name(names, label), score, tuple(box)) for label, score, box in rows
    ]


def class_name(names: Sequence[str], label: int) -> str:
    return names[label] if names else f"class {label}"
