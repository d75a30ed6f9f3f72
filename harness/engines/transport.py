"""How a job gets into a container and its output back: through the engine, or around it."""

import io
import os
import shutil
import socket
import struct
import tarfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from docker.utils.socket import STDOUT

from harness.engines.local import LOG_BYTES, widen

_FRAME = struct.Struct(">BxxxL")  # the header of a frame of output: its stream, and its size
_CHUNK = 1 << 20  # bytes
_LOG_WAIT = 10  # seconds

MOUNT = "/mnt/job"
# What a script starts with to enter its job's folder, once that is copied in or where it is shared.
COPIED = "until [ -e /tmp/job/ready ]; do sleep 0.02; done; cd /tmp/job; "
# Opening the pipe for reading too never waits, even where nobody is at its other end.
SHARED = f"cd {MOUNT} && exec 4<>pipe && echo >&4 && echo && exec >&4 || exit; "


class Attached(io.RawIOBase):
    """A container's standard output, taken out of the stream that it shares with its errors."""

    def __init__(self, connection: socket.socket) -> None:
        # The SDK's own reader makes four system calls for each small frame, of gigabytes.
        connection.settimeout(None)
        self.connection = connection
        self.frames = connection.makefile("rb", _CHUNK)
        self.left = 0  # bytes of the current frame
        self.errors = b""
        self.stdout: io.BufferedReader = io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Read from the next frame of standard output, and keep the errors that come first."""
        with suppress(OSError, ValueError, struct.error):  # a lost connection reads as the end
            while not self.left:
                stream, size = _FRAME.unpack(self.frames.read(_FRAME.size))
                if stream == STDOUT:
                    self.left = size
                else:
                    self.errors = (self.errors + self.frames.read(size))[-LOG_BYTES:]
            count = self.frames.readinto(memoryview(buffer)[: self.left]) or 0
            self.left -= count
            return count
        return 0

    def log(self) -> str:
        return self.errors.decode(errors="replace")


def archive(folder: Path) -> Iterator[bytes]:
    """A tar stream that any user can read, made without another copy of the weights."""
    (folder / "ready").touch()  # it comes last, and COPIED waits for it
    for path in sorted([folder, *folder.rglob("*")], key=lambda path: path.name == "ready"):
        entry = tarfile.TarInfo(path.relative_to(folder.parent).as_posix())
        entry.mode = 0o777
        if path.is_dir():
            entry.type = tarfile.DIRTYPE
            yield entry.tobuf()
            continue
        entry.size = path.stat().st_size
        yield entry.tobuf()
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK), b"")
        if padding := -entry.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)


@contextmanager
def shared(folder: Path) -> Iterator[io.FileIO]:
    """Open a job to the container's user, with a pipe in it. The folder above it stays private."""
    for path in [folder, *folder.rglob("*")]:
        if path.is_symlink():  # to a file of the user's, which is never mounted
            os.replace(shutil.copyfile(path, folder.parent / "copy"), path)
        path.chmod(0o755)
    name = folder / "pipe"
    os.mkfifo(name)
    try:
        name.chmod(0o666)
        with io.FileIO(os.open(name, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
            yield pipe
    finally:
        name.unlink()


def connects(pipe: io.FileIO, attached: Attached, timeout: float) -> bool:
    """Whether the line that SHARED writes into the pipe has arrived.

    An engine in a virtual machine sees a file of that name, which is not our pipe.
    """
    attached.connection.settimeout(timeout)
    attached.stdout.readline()
    attached.connection.settimeout(None)
    return bool(pipe.read(1))


class Piped:
    """A container's standard output from the pipe, and its errors through the engine."""

    def __init__(self, pipe: io.FileIO, attached: Attached) -> None:
        os.set_blocking(pipe.fileno(), True)
        widen(pipe)
        self.stdout: io.BufferedReader = io.BufferedReader(pipe)
        self.attached = attached
        self.listener = threading.Thread(target=attached.stdout.read, daemon=True)
        self.listener.start()

    def log(self) -> str:
        self.listener.join(_LOG_WAIT)  # the last words take the longer way
        return self.attached.log()
