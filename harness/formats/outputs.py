"""What an output may replace: an older file of its own kind that the run does not read."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import BadInput
from harness.files import StrPath
from harness.formats import cfg, signature
from harness.formats.sniff import CHECKPOINTS, has_checkpoint_magic, is_our_checkpoint
from harness.formats.weights import WeightsFile

_START_BYTES = 4096  # bytes that show what kind a file is
_STREAMS = (1, 2)  # standard output and standard error
_NOT_WEIGHTS = (*CHECKPOINTS, ".cfg", ".names", ".data", ".py", ".json", ".onnx")


@dataclass(frozen=True)
class Output:
    """A file that a command is going to write, and what it may replace."""

    path: Path
    kind: str  # in a sentence: "which is not ..."
    may_replace: Callable[[Path], bool]  # asked of an existing file that is not empty


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def weights_output(path: StrPath) -> Output:
    """Return an output that may replace older weights, but never a checkpoint."""

    def may_replace(old: Path) -> bool:
        if old.suffix.lower() == ".weights":
            return not has_checkpoint_magic(old)
        return WeightsFile(old).header.plausible  # darknet's own end in .backup or .conv.74

    if Path(path).suffix.lower() in _NOT_WEIGHTS:
        raise BadInput(f"{path}: this writes darknet's weights. Give it a name ending in .weights.")
    return Output(Path(path), "darknet's weights", may_replace)


def checkpoint_output(path: StrPath) -> Output:
    """Return an output that may replace only a checkpoint that we wrote.

    Anyone else's may be the only copy of a trained model.
    """
    if Path(path).suffix.lower() not in CHECKPOINTS:
        raise BadInput(f"{path}: this writes a checkpoint. Name it .pth or .safetensors.")
    return Output(Path(path), "a checkpoint as darknet-harness wrote it", is_our_checkpoint)


def cfg_output(path: StrPath, text: str) -> Output:
    """Return an output that may replace an unedited cfg of ours, or one with the same text."""

    def may_replace(old: Path) -> bool:
        found = cfg.read_text(old)
        return signature.is_ours(found) or signature.unsigned(found) == signature.unsigned(text)

    return Output(Path(path), "a cfg as darknet-harness wrote it", may_replace)


def names_output(path: StrPath, data: bytes) -> Output:
    """Return an output that may replace the same names, or those that we wrote with a cfg."""

    def may_replace(old: Path) -> bool:
        beside = old.with_suffix(".cfg")
        if beside.is_file() and signature.covers_names(cfg.read_text(beside), old.read_bytes()):
            return True
        return old.read_bytes().split() == data.split()

    return Output(Path(path), "this model's class names", may_replace)


def marked_output(path: StrPath, kind: str, mark: bytes) -> Output:
    """Return an output that may replace a file that has `mark` near its start."""
    return Output(Path(path), kind, lambda old: mark in _start(old))


def log_output(path: StrPath, mark: bytes) -> Output:
    """Return an output for Markdown that is appended to a log, or to a file with `mark`."""

    def may_extend(old: Path) -> bool:
        start = _start(old)
        return b"\0" not in start and (old.suffix.lower() in ("", ".md", ".log") or mark in start)

    return Output(Path(path), "Markdown or a log", may_extend)


def guard(outputs: Iterable[Output], inputs: Iterable[StrPath | None] = ()) -> None:
    """Refuse, before any work, outputs that cannot be written or would destroy something."""
    input_statuses = [os.stat(path) for path in inputs if path and os.path.exists(path)]
    taken = set()
    for output in outputs:
        path = output.path
        try:
            _guard_existing(output, path.stat(), input_statuses)
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(path.parent):
                message = f"{path}: the folder {path.parent} does not exist. Create it first."
                raise BadInput(message) from None
        if os.path.realpath(path) in taken:
            raise BadInput(f"{path}: two outputs have this name. Give each its own.")
        taken.add(os.path.realpath(path))


def _guard_existing(output: Output, status: os.stat_result, inputs: list[os.stat_result]) -> None:
    """Refuse to replace the file that has `status`, unless nothing is lost by that."""
    path = output.path
    if any(os.path.samestat(status, other) for other in inputs):
        raise BadInput(f"{path}: this output is also an input. Choose another output name.")
    if not stat.S_ISREG(status.st_mode):
        raise BadInput(f"{path}: expected a file name, found a folder or a device.")
    for stream in _STREAMS:
        with suppress(OSError):  # it is closed
            if os.path.samestat(status, os.fstat(stream)):
                raise BadInput(f"{path}: the command's own text goes there. Name another file.")
    if status.st_size and not output.may_replace(path):
        raise BadInput(
            f"{path}: a file is there already, and it is not {output.kind}. Choose another output "
            "name, or remove that file."
        )
