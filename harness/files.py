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
_NEW_FILE_MODE = 0o666  # as for any new file, before the umask
_PERMISSION_BITS = 0o777


def shipped(name: str) -> Path:
    """Return a path under darknet/, docker/ or images/, which the wheel keeps in harness/data."""
    package = Path(__file__).parent
    in_wheel = package / "data"
    root = in_wheel if in_wheel.is_dir() else package.parent
    return root / name


def existing(path: StrPath, what: str, limit: int | None = None) -> Path:
    """Return the path if it is a file of at most `limit` bytes. `what` names it in the error."""
    file = Path(path)
    if not os.path.isfile(file):
        found = "a folder" if os.path.isdir(file) else "no such file"
        raise BadInput(f"{file}: expected {what}, found {found}. Check the path.")
    if limit and (size := file.stat().st_size) > limit:
        raise BadInput(
            f"{file}: expected {what} of at most {limit:,} bytes, found {size:,}. Check the path."
        )
    return file


def read_utf8(path: StrPath, what: str, limit: int) -> str:
    """Return the text of an `existing` file, without any byte order mark."""
    try:
        return existing(path, what, limit).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None


def _create_beside(temporary: Path) -> tuple[int, bool]:
    """Open a new file in the folder of `temporary`. Also return whether it has that name yet.

    Where the system allows, it has no name, and so leaves nothing behind even after SIGKILL.
    """
    try:
        return os.open(temporary.parent, os.O_TMPFILE | os.O_WRONLY, _NEW_FILE_MODE), False
    except (AttributeError, OSError):
        return os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, _NEW_FILE_MODE), True


@contextmanager
def atomic(path: StrPath, size: int = 0) -> Iterator[BinaryIO]:
    """Open a file that appears under `path` only when the block ends without an error.

    With its `size` known ahead, it is written faster.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        fd, has_name = _create_beside(temporary)
        with open(fd, "wb") as file:
            # Not over an old file: ext4 would no longer flush the new one before replacing it.
            if size and not target.exists():
                with suppress(AttributeError, OSError):  # writing reports a full disk
                    os.posix_fallocate(fd, 0, size)
            yield file
            file.flush()
            if target.exists():
                permissions = target.stat().st_mode & _PERMISSION_BITS
                os.chmod(temporary if has_name else fd, permissions)
            if not has_name:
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
    """Return a path for each suffix. `-o model` and `-o model.weights` give the same ones."""
    path = Path(stem)
    if os.fspath(stem).endswith((os.sep, "/")) or not path.name:
        raise BadInput(f"{stem}: expected a name for the files, found a folder. Add a name.")
    name = path.stem if path.suffix.lower() in suffixes else path.name
    return [path.with_name(name + suffix) for suffix in suffixes]


def sha256(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
