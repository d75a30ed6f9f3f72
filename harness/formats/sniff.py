"""Tell a checkpoint from darknet's weights, which have no signature and come under any name."""

from pathlib import Path

from harness.files import StrPath, existing

CHECKPOINTS = (".pth", ".pt", ".ckpt", ".tar", ".safetensors")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def is_safetensors(path: Path) -> bool:
    return _start(path)[4:] == b"\0\0\0\0{"


def has_checkpoint_magic(path: Path) -> bool:
    return is_safetensors(path) or _start(path).startswith((b"PK", b"\x80"))


def is_checkpoint(path: StrPath) -> bool:
    file = existing(path, "a checkpoint or a .weights file")
    if file.suffix.lower() in (*CHECKPOINTS, ".weights"):
        return file.suffix.lower() != ".weights"
    return has_checkpoint_magic(file)
