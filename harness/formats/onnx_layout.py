"""What goes into and comes out of our ONNX files, and the extra that reads and writes them."""

import importlib
from pathlib import Path
from types import ModuleType

from harness.errors import BadInput
from harness.files import StrPath

INPUT = "input"  # [batch, channels, height, width], RGB in 0..1
# A detector's outputs, as Tianxiaomo's and hank-ai's converters have them.
BOXES = "boxes"  # [batch, rows, 1, 4]: left, top, right and bottom, as shares of the input
CONFS = "confs"  # [batch, rows, classes]: objectness times each class's probability
OUTPUT = "output"  # any other network's
# Keys of the metadata.
NAMES = "names"  # a JSON list
FIT = "fit"

MAX_BYTES = 2**31 - 1  # protobuf's limit for one message
INSTALL = "pip install onnx onnxruntime (the extra `onnx`)"


def is_onnx(path: StrPath | None) -> bool:
    return path is not None and Path(path).suffix.lower() == ".onnx"


def from_extra(name: str) -> ModuleType:
    """Import onnx or onnxruntime, which nothing else needs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BadInput(f"ONNX files need the package {name}: {error}. Run {INSTALL}.") from None
