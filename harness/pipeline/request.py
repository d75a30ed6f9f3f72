"""Everything that `check` or `export` was asked for."""

from dataclasses import dataclass
from pathlib import Path

from harness.engines.settings import Settings
from harness.errors import BadInput, one_of
from harness.files import StrPath
from harness.forks.fork import Fork
from harness.images import FITS
from harness.reference.module import Darknet
from harness.report import Reports
from harness.sources.drafted import Draft
from harness.sources.request import SourceRequest
from harness.verify.compare import TOLERANCE

THRESHOLD = 0.5  # as in the original's `darknet detect`


@dataclass(frozen=True)
class Request:
    reference: SourceRequest
    cfg: StrPath | Draft  # the user's, or how to write one
    engine: Settings | None  # None if no engine is to run
    reports: Reports
    images: tuple[Path, ...] = ()  # as given: files, folders and lists
    weights: StrPath | None = None  # the user's, instead of a conversion
    names: StrPath | None = None
    output: Path | None = None  # where converted weights are kept
    target: Fork | None = None
    verbatim: bool = False
    for_training: bool = False
    untrained: bool = False
    fit: str | None = None
    threshold: float | None = None
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        one_of("fit", self.fit, FITS)
        for name, value in (("--threshold", self.threshold), ("--tolerance", self.tolerance)):
            if value is not None and not 0 < value < 1:
                raise BadInput(f"Expected {name} above 0 and below 1, found {value}.")

    @property
    def inputs(self) -> list[StrPath | None]:
        """The files that it names."""
        cfg = None if isinstance(self.cfg, Draft) else self.cfg
        tarball = self.engine.source if self.engine else None
        reference = self.reference.checkpoint, self.reference.mapping
        model = self.reference.model
        loaded = model.files if isinstance(model, Darknet) else []
        return [*reference, *loaded, cfg, self.weights, self.names, tarball, *self.images]
