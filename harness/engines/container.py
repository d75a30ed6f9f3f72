"""Scripts in a container, whose engine may be remote or rootless."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
import docker.errors
from docker.types import DeviceRequest, LogConfig, Mount

from harness.engines import transport
from harness.engines.job import Job, Process, with_status
from harness.errors import EngineError

LABEL = "darknet-harness"
ABANDONED = 3600  # seconds; long, since the engine's clock may not be ours
FAILURES = (docker.errors.DockerException, OSError)  # requests' errors are OSErrors
# Standard input closes when the client dies, however it dies, and that ends the container.
_GUARD = (
    'exec 3<&0 </dev/null; (cat <&3; kill -9 -1) >/dev/null 2>&1 & timeout -s KILL $1 sh -c "$0"'
)


def connect() -> docker.DockerClient:
    """The engine that Docker's settings name, or else Podman's, unless the user chose a host."""
    try:
        return _answering(docker.from_env(timeout=10))
    except Exception as error:  # each transport has errors of its own, such as a failed ssh login
        reason = str(error)[:200]
    if not (os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT")):
        for path in filter(os.path.exists, _podman_sockets()):
            with suppress(*FAILURES):
                return _answering(docker.DockerClient(f"unix://{path}", timeout=10))
    raise EngineError(
        f"No container engine answers ({reason}). Start Docker or Podman's socket (systemctl "
        "--user start podman.socket), set DOCKER_HOST, or use --engine native."
    )


def _answering(client: docker.DockerClient) -> docker.DockerClient:
    client.ping()
    client.api.timeout = 120
    return client


def _podman_sockets() -> Iterator[Path]:
    """The user's own service, the system's, and the virtual machine's on macOS."""
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime, "podman/podman.sock")
    elif hasattr(os, "getuid"):
        yield Path(f"/run/user/{os.getuid()}/podman/podman.sock")
    yield Path("/run/podman/podman.sock")
    if sys.platform == "darwin":  # elsewhere the temporary folder is not the user's alone
        yield Path(tempfile.gettempdir(), "podman/podman-machine-default-api.sock")


def is_local(client: docker.DockerClient) -> bool:
    return client.api.base_url == "http+docker://localhost"


def _remove_abandoned(client: docker.DockerClient) -> None:
    """Containers remove themselves, unless we were killed before we had started them."""
    with suppress(*FAILURES):
        for row in client.api.containers(all=True, filters={"label": LABEL, "status": "created"}):
            if LABEL in row["Labels"] and row["Created"] < time.time() - ABANDONED:
                client.api.remove_container(row)


@dataclass
class Container:
    client: docker.DockerClient
    image: str
    cuda: bool
    may_share: bool = False  # the job's folder, which the script then cannot write to

    @contextmanager
    def start(self, script: str, job: Job | None = None) -> Iterator[Process]:
        script = with_status(script)
        _remove_abandoned(self.client)
        with ExitStack() as stack:
            piped = self._share(stack, script, job) if job and self.may_share else None
            start = transport.COPIED if job else ""
            yield piped or stack.enter_context(self._run(start + script, job))

    def _share(self, stack: ExitStack, script: str, job: Job) -> Process | None:
        """Passing every layer through the engine's own processes would add half to the time."""
        mount = Mount(transport.MOUNT, str(job.folder), "bind", read_only=True)
        with suppress(EngineError, OSError):  # the engine may not see this machine's files
            pipe = stack.enter_context(transport.shared(job.folder))
            attached = stack.enter_context(self._run(transport.SHARED + script, job, [mount]))
            if transport.connects(pipe, attached, job.timeout):
                return transport.Piped(pipe, attached)
        stack.close()
        return None

    @contextmanager
    def _run(
        self, script: str, job: Job | None, mounts: Sequence[Mount] = ()
    ) -> Iterator[transport.Attached]:
        seconds = job.timeout * (len(job.images) + 1) if job else 60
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
                    mounts=list(mounts),
                    labels=[LABEL],
                    stdin_open=True,
                    auto_remove=True,
                )
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                attached = container.attach_socket(params=streams)
                connection = getattr(attached, "_sock", attached)
                container.start()
                if job and not mounts:
                    container.put_archive("/tmp", transport.archive(job.folder))
            except FAILURES as error:
                advice = "--cuda needs NVIDIA's Container Toolkit there." if self.cuda else ""
                reason = getattr(error, "explanation", None) or error
                raise EngineError(
                    f"The container engine cannot run {self.image}: {reason}. "
                    + (advice or "Check the engine and the image, or use --engine native.")
                ) from None
            yield transport.Attached(connection)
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
