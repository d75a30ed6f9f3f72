"""Scripts in a container. Files are copied in, so the engine may be remote or rootless."""

import io
import socket
import struct
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import docker
import docker.errors
from docker.types import DeviceRequest, LogConfig
from docker.utils.socket import STDOUT

from harness.engines.job import Job, Process, with_status
from harness.errors import EngineError

LABEL = "darknet-harness"
FAILURES = (docker.errors.DockerException, OSError)  # requests' errors are OSErrors
# Standard input closes when the client dies, however it dies, and that ends the container.
_GUARD = (
    'exec 3<&0 </dev/null; (cat <&3; kill -9 -1) >/dev/null 2>&1 & timeout -s KILL $1 sh -c "$0"'
)
_WAIT = "until [ -e /tmp/job/ready ]; do sleep 0.02; done; cd /tmp/job; "


def connect() -> docker.DockerClient:
    try:
        client = docker.from_env(timeout=10)
        client.ping()
    except FAILURES as error:
        raise EngineError(
            f"No container engine answers ({str(error)[:200]}). Start Docker or Podman's socket, "
            "set DOCKER_HOST, or use --engine native."
        ) from None
    client.api.timeout = 120
    return client


def is_local(client: docker.DockerClient) -> bool:
    return client.api.base_url == "http+docker://localhost"


class _Output(io.RawIOBase):
    """A container's standard output, taken out of the stream that it shares with its errors."""

    def __init__(self, connection: socket.socket) -> None:
        # The SDK's own reader makes four system calls for each small frame, of gigabytes.
        connection.settimeout(None)
        self.frames = connection.makefile("rb", 1 << 20)
        self.left, self.errors = 0, b""  # left: of the current frame
        self.stdout: io.BufferedReader = io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with suppress(OSError, ValueError, struct.error):  # a lost connection reads as the end
            while not self.left:
                stream, size = struct.unpack(">BxxxL", self.frames.read(8))
                if stream == STDOUT:
                    self.left = size
                else:
                    self.errors = (self.errors + self.frames.read(size))[-4000:]
            count = self.frames.readinto(memoryview(buffer)[: self.left]) or 0
            self.left -= count
            return count
        return 0

    def log(self) -> str:
        return self.errors.decode(errors="replace")


class Container:
    def __init__(self, client: docker.DockerClient, image: str, cuda: bool) -> None:
        self.client, self.image, self.cuda = client, image, cuda

    @contextmanager
    def start(self, script: str, job: Job | None = None) -> Iterator[Process]:
        seconds = job.timeout * (len(job.images) + 1) if job else 60
        script = (_WAIT if job else "") + with_status(script)
        container: Any = None
        connection: Any = None
        try:
            try:
                container = self.client.containers.create(
                    self.image,
                    entrypoint=["sh", "-c", _GUARD, script, f"{seconds:.0f}"],
                    user="65534:65534",
                    network_mode="none",
                    cap_drop=["ALL"],
                    security_opt=["no-new-privileges"],
                    mem_limit=job.memory + self.cuda * (4 << 30) if job else "2g",
                    device_requests=[DeviceRequest(count=-1, capabilities=[["gpu"]])] * self.cuda,
                    log_config=LogConfig(type="none"),  # the layers are gigabytes
                    labels=[LABEL],
                    stdin_open=True,
                    auto_remove=True,
                )
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                attached = container.attach_socket(params=streams)
                connection = getattr(attached, "_sock", attached)
                container.start()
                if job:
                    container.put_archive("/tmp", _archive(job.folder))
            except FAILURES as error:
                advice = "--cuda needs NVIDIA's Container Toolkit there." if self.cuda else ""
                reason = getattr(error, "explanation", None) or error
                raise EngineError(
                    f"The container engine cannot run {self.image}: {reason}. "
                    + (advice or "Check the engine and the image, or use --engine native.")
                ) from None
            yield _Output(connection)
        finally:
            if container:
                self.client.api.timeout = 10  # the engine may be what hangs
                with suppress(*FAILURES):
                    container.remove(force=True)
                with suppress(*FAILURES):  # it may have been removing itself already
                    container.wait(condition="removed", timeout=10)
                self.client.api.timeout = 120
            if connection:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                connection.close()


def _archive(folder: Path) -> Iterator[bytes]:
    """A tar stream that any user can read, made without another copy of the weights."""
    (folder / "ready").touch()
    for path in sorted([folder, *folder.rglob("*")], key=lambda path: path.name == "ready"):
        entry = tarfile.TarInfo(str(path.relative_to(folder.parent)))
        entry.mode = 0o777
        if path.is_dir():
            entry.type = tarfile.DIRTYPE
            yield entry.tobuf()
            continue
        entry.size = path.stat().st_size
        yield entry.tobuf()
        with path.open("rb") as file:
            yield from iter(partial(file.read, 1 << 20), b"")
        if padding := -entry.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
