"""The one record that every report is made from. Its fields are the keys of the JSON report."""

from dataclasses import dataclass, field

from harness.causes import Cause
from harness.facts import Claim

PASS = "pass"
FAIL = "fail"
UNVALIDATED = "unvalidated"  # an export that no engine ran
ONNX = "onnx"  # as the reference


@dataclass
class Box:
    """One side's box on one image. For a classifier, one of its best classes."""

    label: int
    name: str
    score: float
    box: tuple[float, ...]  # left, top, width and height in the image's pixels; empty if unknown
    matched: bool


@dataclass
class ImageResult:
    """How the two sides compare on one image."""

    path: str
    sha256: str
    size: tuple[int, int]  # width, height
    fit: str  # how it was brought to the network's size
    agrees: bool = True
    layer_error: float = 0.0
    boxes_matched: int = 0  # after suppression, and leaving out those that could go either way
    candidates_matched: int = 0  # before suppression
    unmatched: int = 0
    torch: list[Box] = field(default_factory=list)  # for a classifier, its top classes
    darknet: list[Box] = field(default_factory=list)


@dataclass
class LayerResult:
    """Where one layer is in each file, and how far the two sides differ in it."""

    index: int
    kind: str
    line: int  # in the cfg
    key: str | None  # in the checkpoint
    offset: int | None  # in the .weights file
    error: float | None = None  # the worst over all images, as a share of the layer's range


@dataclass
class Obstacle:
    """The first reason why a fork is left out of `runs_on`."""

    fork: str
    cause: Cause
    layer: int | None
    message: str
    fix: str


@dataclass
class Result:
    """The verdict of a check or an export, with the fields of the JSON report.

    It is true only if the verdict is a pass.
    """

    verdict: str  # PASS, FAIL or UNVALIDATED
    engine: str | None = None  # docker, native, opencv or external; None if none was chosen
    fork: str | None = None
    cuda: bool = False
    reference: str | None = None  # model, cfg or onnx
    tolerance: float | None = None
    threshold: float | None = None
    cause: Cause | None = None
    first_bad_layer: int | None = None
    message: str = ""
    fix: str = ""
    smallest_tolerance: float | None = None  # that would have passed; None if none would
    boxes_matched: int = 0
    evidence: str = ""  # empty if no engine ran
    audit: str = "not-needed"  # or confirmed, repaired, wrong or cannot-tell
    runs_on: list[str] = field(default_factory=list)
    library_only: list[str] = field(default_factory=list)  # of those, with no fit command line
    not_on: list[Obstacle] = field(default_factory=list)
    assumed: list[Claim] = field(default_factory=list)
    facts: list[Claim] = field(default_factory=list, repr=False)  # the proven ones too
    notes: list[str] = field(default_factory=list)
    images: list[ImageResult] = field(default_factory=list, repr=False)
    layers: list[LayerResult] = field(default_factory=list, repr=False)
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def __bool__(self) -> bool:
        """So that `assert harness.check(...)` cannot pass by accident."""
        return self.passed
