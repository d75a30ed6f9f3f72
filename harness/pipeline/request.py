"""Everything that `check` or `export` was asked for."""

from dataclasses import dataclass, replace
from pathlib import Path

from harness.datasets.labelled import DataSet
from harness.engines.settings import Settings
from harness.errors import BadInput, one_of
from harness.files import StrPath
from harness.forks.fork import Fork
from harness.formats.network import Network, at_size, parse_network, read_network
from harness.formats.signature import signed
from harness.images import FITS
from harness.reference.module import Darknet
from harness.report import Reports
from harness.sources.drafted import Draft
from harness.sources.request import SourceRequest
from harness.verify.compare import TOLERANCE

THRESHOLD = 0.5  # as in the original's `darknet detect`


@dataclass(frozen=True)
class OnnxFile:
    """The ONNX file that a verdict is about."""

    path: Path
    is_ours: bool  # to be written, and not another converter's
    raw_heads: bool = False


@dataclass(frozen=True)
class Request:
    """The checked and typed form of a public function's keywords."""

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
    size: tuple[int, int] | None = None  # width and height, in place of the cfg's
    labels: DataSet | None = None
    onnx: OnnxFile | None = None  # what the verdict is about, instead of darknet's files

    def __post_init__(self) -> None:
        one_of("fit", self.fit, FITS)
        for name, value in (("--threshold", self.threshold), ("--tolerance", self.tolerance)):
            if value is not None and not 0 < value < 1:
                raise BadInput(f"Expected {name} above 0 and below 1, found {value}.")

    @property
    def is_export(self) -> bool:
        """Whether it writes a whole model, which may be kept although no engine can run it."""
        return isinstance(self.cfg, Draft) or bool(self.onnx and self.onnx.is_ours)

    def network(self) -> Network:
        """Read the user's cfg, at the size that was asked for."""
        assert not isinstance(self.cfg, Draft)
        net = read_network(self.cfg)
        resized = at_size(net, self.size) if self.size else net
        # Our edit is signed, so that a later run may replace the cfg that -o makes of it.
        return net if resized is net else parse_network(signed(resized.text), net.file)

    @property
    def inputs(self) -> list[StrPath | None]:
        """The files that the run reads, none of which an output may replace."""
        cfg = None if isinstance(self.cfg, Draft) else self.cfg
        tarball = self.engine.source if self.engine else None
        model = self.reference.model
        loaded = model.files if isinstance(model, Darknet) else []
        onnx = self.onnx.path if self.onnx and not self.onnx.is_ours else None
        pytorchs = [self.reference.checkpoint, self.reference.mapping, *loaded]
        return [*pytorchs, cfg, self.weights, onnx, self.names, tarball, *self.images]

    def reference_on(self, images: list[Path]) -> SourceRequest:
        """Return the request for PyTorch's side, whose audit gets the user's own images."""
        return replace(self.reference, images=tuple(images) if self.images else ())
