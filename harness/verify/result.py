"""The one record that every report is made from. Its fields are the keys of the JSON report."""

from dataclasses import dataclass, field


@dataclass
class Box:
    label: int
    name: str
    score: float
    box: tuple[float, ...]  # left, top, width and height in the image's pixels; empty if unknown
    matched: bool


@dataclass
class ImageResult:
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
    index: int
    kind: str
    line: int  # in the cfg
    key: str | None  # in the checkpoint
    offset: int | None  # in the .weights file
    error: float | None = None  # the worst over all images, as a share of the layer's range


@dataclass
class Result:
    verdict: str  # pass or fail
    engine: str  # docker, native, opencv or external
    fork: str
    cuda: bool
    reference: str  # model or cfg
    tolerance: float
    threshold: float
    cause: str | None
    first_bad_layer: int | None
    message: str
    fix: str
    smallest_tolerance: float | None  # that would have passed; None if none would
    boxes_matched: int
    evidence: str
    audit: str  # not-needed, confirmed, repaired, wrong or cannot-tell
    notes: list[str]
    images: list[ImageResult] = field(repr=False)
    layers: list[LayerResult] = field(repr=False)
    files: dict[str, dict[str, str]]
    versions: dict[str, str]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        """So that `assert harness.check(...)` cannot pass by accident."""
        return self.passed
