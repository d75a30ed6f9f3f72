"""Where files live, and how they are written: whole or not at all, and never over an input."""

import functools
import hashlib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

from harness.errors import BadInput

StrPath = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R")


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


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Refuse, before any work, outputs that cannot be written or would destroy something."""
    sources = [path for path in inputs if path and os.path.exists(path)]
    seen = set()
    for output in (Path(path) for path in outputs if path):
        if os.path.exists(output) and any(os.path.samefile(output, path) for path in sources):
            raise BadInput(f"{output}: this output is also an input. Choose another output name.")
        if os.path.exists(output) and not output.is_file():
            raise BadInput(f"{output}: expected a file name, found a folder or a device.")
        if not os.path.isdir(output.parent):
            raise BadInput(f"{output}: the folder {output.parent} does not exist. Create it first.")
        if output.resolve() in seen:
            raise BadInput(f"{output}: two outputs have this name. Give each its own.")
        seen.add(output.resolve())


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
                os.fchmod(fd, target.stat().st_mode & 0o777)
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


def with_suffixes(stem: StrPath, *suffixes: str) -> list[Path]:
    """`-o model` and `-o model.weights` mean the same."""
    path = Path(stem)
    if os.fspath(stem).endswith(os.sep) or not path.name:
        raise BadInput(f"{stem}: expected a name for the files, found a folder. Add a name.")
    name = path.stem if path.suffix.lower() in suffixes else path.name
    return [path.with_name(name + suffix) for suffix in suffixes]


def clear_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Report a full disk, an unreadable file or a lack of memory as any other bad input."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            place = error.filename or tempfile.gettempdir()
            advice = "Check the path, its permissions and the free space there."
            raise BadInput(f"{place}: {error.strerror or error}. {advice}") from error
        except MemoryError as error:
            raise BadInput(
                "Out of memory. Use a smaller input size, or a larger machine."
            ) from error

    return wrapped


def sha256(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
