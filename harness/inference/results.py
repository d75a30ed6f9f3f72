"""What `detect` returns. The fields are the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.detection.detections import ImageBoxes


@dataclass(frozen=True, slots=True)
class Detection:
    label: int
    name: str
    score: float
    box: tuple[float, ...]  # left, top, width and height in the image's pixels


@dataclass(frozen=True)
class ImageDetections:
    path: str | None  # None for an array
    size: tuple[int, int]  # width and height, after turning it upright
    boxes: list[Detection]  # best first


@dataclass(frozen=True)
class Method:
    """How the boxes were made."""

    file: str
    cfg: str | None
    computed_by: str
    size: tuple[int, int]  # the network's input: width and height
    fit: str
    fit_origin: str  # such as "as the cfg says"
    threshold: float
    overlap: float  # the IoU above which the weaker of two boxes of a class is dropped
    max_boxes: int  # an image


@dataclass
class Detected:
    method: Method
    notes: list[str]
    images: list[ImageDetections] = field(repr=False)


def as_detections(found: ImageBoxes, names: Sequence[str]) -> list[Detection]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    return [
        Detection(label, class_name(names, label), score, (*box,)) for label, score, box in rows
    ]


def class_name(names: Sequence[str], label: int) -> str:
    return names[label] if names else f"class {label}"
