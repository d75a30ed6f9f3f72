"""Where files live, and how they are written: whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harness.errors import BadInput

StrPath = str | os.PathLike[str]


def shipped(name: str) -> Path:
    """A path under darknet/, docker/ or images/, which the wheel keeps in harness/data."""
    package = Path(__file__).parent
    return (package / "data" if (package / "data").is_dir() else package.parent) / name


def existing(path: StrPath, what: str, limit: int | None = None) -> Path:
    file = Path(path)
    if not os.path.isfile(file):
        found = "a folder" if os.path.isdir(file) else "no such file"
        raise BadInput(f"{file}: expected {what}, found {found}. Check the path.")
    if limit and (size := file.stat().st_size) > limit:
        raise BadInput(
            f"{file}: expected {what} of at most {limit:,} bytes, found {size:,}. Check the path."
        )
    return file


@contextmanager
def atomic(path: StrPath, size: int = 0) -> Iterator[BinaryIO]:
    """A file that appears under `path` only when the block ends without an error.

    With its `size` known ahead, it is written faster.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        try:
            # A file with no name leaves nothing behind even after SIGKILL.
            fd, named = os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except (AttributeError, OSError):
            fd, named = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), True
        with open(fd, "wb") as file:
            # Not over an old file: ext4 would no longer flush the new one before replacing it.
            if size and not target.exists():
                with suppress(AttributeError, OSError):  # writing reports a full disk
                    os.posix_fallocate(fd, 0, size)
            yield file
            file.flush()
            if target.exists():
                os.chmod(temporary if named else fd, target.stat().st_mode & 0o777)
            if not named:
                # Any src_dir_fd makes Python call linkat, which follows the /proc link.
                os.link(f"/proc/self/fd/{fd}", temporary, src_dir_fd=fd)
        os.replace(temporary, target)
    except OSError as error:
        raise BadInput(
            f"{path}: cannot write: {error.strerror}. Free some space or choose another place."
        ) from error
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def write_bytes(path: StrPath, data: bytes) -> None:
    with atomic(path) as file:
        file.write(data)


def link_or_copy(original: Path, path: Path) -> None:
    try:
        path.symlink_to(original.absolute())
    except OSError:  # on Windows, links take a privilege
        shutil.copyfile(original, path)


def with_suffixes(stem: StrPath, *suffixes: str) -> list[Path]:
    """`-o model` and `-o model.weights` mean the same."""
    path = Path(stem)
    if os.fspath(stem).endswith((os.sep, "/")) or not path.name:
        raise BadInput(f"{stem}: expected a name for the files, found a folder. Add a name.")
    name = path.stem if path.suffix.lower() in suffixes else path.name
    return [path.with_name(name + suffix) for suffix in suffixes]


def sha256(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
