"""Tell a checkpoint from darknet's weights, which have no signature and come under any name."""

import json
import os
from pathlib import Path
from typing import Any

from harness.files import StrPath, existing

CHECKPOINTS = (".pth", ".pt", ".ckpt", ".tar", ".safetensors")
# In a checkpoint that we write: a zip file's comment, or a key of safetensors' metadata. Neither
# is loaded with the tensors, so a checkpoint that training saves afterwards does not inherit it.
OUR_MARK = "Written by darknet-harness from darknet's weights"
_LENGTH_BYTES = 8  # a .safetensors file starts with the length of its JSON header, little-endian
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LENGTH_BYTES + 1)


def is_safetensors(path: Path) -> bool:
    """Whether the file starts with a length below 2³², and then a JSON object."""
    return _start(path)[4:] == b"\0\0\0\0{"


def has_checkpoint_magic(path: Path) -> bool:
    """Whether the file starts as safetensors, a zip archive or a pickle does."""
    return is_safetensors(path) or _start(path).startswith((b"PK", b"\x80"))


def is_checkpoint(path: StrPath) -> bool:
    """Tell by the suffix, or by the first bytes if the suffix does not say."""
    file = existing(path, "a checkpoint or a .weights file")
    if file.suffix.lower() in (*CHECKPOINTS, ".weights"):
        return file.suffix.lower() != ".weights"
    return has_checkpoint_magic(file)


def is_our_checkpoint(path: Path) -> bool:
    """Whether the file has `OUR_MARK`, in its metadata or as the comment that ends a zip file."""
    if is_safetensors(path):
        return OUR_MARK in _metadata(path)
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - len(OUR_MARK)))
        return file.read() == OUR_MARK.encode()


def kept_entries(path: Path) -> dict[str, Any]:
    """Return what a .safetensors file of ours keeps of its template's entries, such as `epoch`."""
    return _json_object(_metadata(path).get(OUR_MARK))


def _metadata(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = _json_object(file.read(min(length, _MOST_HEADER_BYTES)))
    metadata = header.get("__metadata__")
    return metadata if isinstance(metadata, dict) else {}


def _json_object(text: Any) -> dict[str, Any]:
    """Parse a JSON object. Anything else gives an empty one."""
    try:
        found = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
