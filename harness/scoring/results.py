"""What `evaluate` returns. The fields are the keys of its JSON."""

from dataclasses import dataclass, field

from harness.inference.results import Detection, Method
from harness.verify.result import FAIL

SCORED = "scored"  # the verdict where there is nothing to compare with


@dataclass(frozen=True)
class ClassScore:
    """One class's average precision, at an IoU of 0.5 and over IoUs from 0.5 to 0.95."""

    name: str
    boxes: int  # that are labelled
    ap50: float
    ap: float
    curve: list[float] = field(repr=False)  # precision at IoU 0.5, for recalls of 0, 0.01, ... 1


@dataclass(frozen=True)
class Score:
    """One detector's mAP, and how it was run."""

    map50: float  # in 0..1, at an IoU of 0.5
    map: float  # the mean over IoUs from 0.5 to 0.95
    method: Method
    classes: list[ClassScore] = field(repr=False)  # those that have a labelled box


@dataclass(frozen=True)
class ImageDifference:
    """An image on which a detector and the one that it is compared with score differently."""

    path: str
    size: tuple[int, int]  # width and height
    ap: float  # the image's own, with its classes pooled
    against_ap: float
    boxes: list[Detection] = field(repr=False)  # the confident ones
    against_boxes: list[Detection] = field(repr=False)
    labelled: list[Detection] = field(repr=False)


@dataclass(frozen=True)
class Evaluation:
    """A detector's score on a data set and, with `against`, its comparison with another's."""

    verdict: str  # scored; with `against`, pass or fail
    map50: float
    map: float
    method: Method
    protocol: str
    images: int
    boxes: int  # that are labelled
    notes: list[str]
    classes: list[ClassScore] = field(repr=False)
    against: Score | None = None
    margin: float | None = None
    differences: list[ImageDifference] = field(default_factory=list, repr=False)  # largest first

    @property
    def passed(self) -> bool:
        return self.verdict != FAIL

    def __bool__(self) -> bool:
        """Be false for a failure, so that `assert harness.evaluate(...)` cannot pass by mistake."""
        return self.passed
