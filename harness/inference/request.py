"""What `detect` and `evaluate` were asked to run, and the kinds of file that they take."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from harness.engines.settings import Settings
from harness.files import StrPath
from harness.formats.onnx_layout import is_onnx
from harness.formats.sniff import is_checkpoint
from harness.images.resizing import Size
from harness.sources.request import SourceRequest

if TYPE_CHECKING:
    from torch import nn

# From Python, a module may stand in a file's place.
DetectorFile: TypeAlias = "Path | nn.Module"
# Images. For Yolo-Fastest the conversion takes 2.5 s, and saves 6 ms an image against OpenCV.
LONG_RUN = 500


class Kind(Enum):
    WEIGHTS = auto()
    ONNX = auto()
    CHECKPOINT = auto()
    MODULE = auto()


@dataclass(frozen=True)
class DetectorRequest:
    file: DetectorFile
    cfg: StrPath | None
    names: StrPath | None
    size: Size | None
    engine: Settings  # for a .weights file
    source: SourceRequest  # for a checkpoint or a module
    is_long_run: bool = False  # so that converting a .weights file to ONNX first pays

    @property
    def title(self) -> str:
        """The file's path, or a module's class, for messages and reports."""
        return str(self.file) if isinstance(self.file, Path) else type(self.file).__name__

    @property
    def has_own_code(self) -> bool:
        """Whether the user gave the model's code, which can do without a cfg."""
        kind = kind_of(self.file)
        return kind == Kind.MODULE or (kind == Kind.CHECKPOINT and self.source.names_a_module)

    def namesake_cfg(self) -> Path | None:
        """Return the cfg beside the file that is named as it is, if the file has use for one."""
        if not isinstance(self.file, Path) or is_onnx(self.file) or self.has_own_code:
            return None
        suffixes = [".cfg"]
        if kind_of(self.file) == Kind.WEIGHTS:
            # `convert` writes this where the weights do not fit the user's own cfg.
            suffixes.insert(0, ".deploy.cfg")
        for suffix in suffixes:
            if self.file.with_suffix(suffix).is_file():
                return self.file.with_suffix(suffix)
        return None


def kind_of(file: DetectorFile) -> Kind:
    if not isinstance(file, Path):
        return Kind.MODULE
    if is_onnx(file):
        return Kind.ONNX
    return Kind.CHECKPOINT if is_checkpoint(file) else Kind.WEIGHTS
