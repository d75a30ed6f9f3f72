"""Run scripts in a container, whose engine may be remote or rootless."""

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
_SHORT_WAIT = 10  # seconds, for an engine that may not be there
_LONG_WAIT = 120  # for one that has answered, and may be copying weights
_NOBODY = "65534:65534"
_SECONDS_WITHOUT_A_JOB = 60  # such a script only asks for darknet's version
_MEMORY_WITHOUT_A_JOB = 2 << 30
_CUDA_MEMORY = 4 << 30  # room for CUDA's libraries
# Standard input closes when the client dies, however it dies, and that ends the container.
_GUARD = (
    'exec 3<&0 </dev/null; (cat <&3; kill -9 -1) >/dev/null 2>&1 & timeout -s KILL $1 sh -c "$0"'
)


def connect() -> docker.DockerClient:
    """The engine that Docker's settings name, or else Podman's, unless the user chose a host."""
    try:
        return _answering(docker.from_env(timeout=_SHORT_WAIT))
    except Exception as error:  # each transport has errors of its own, such as a failed ssh login
        reason = str(error)[:200]
    if not (os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT")):
        for path in filter(os.path.exists, _podman_sockets()):
            with suppress(*FAILURES):
                return _answering(docker.DockerClient(f"unix://{path}", timeout=_SHORT_WAIT))
    raise EngineError(
        f"No container engine answers ({reason}). Start Docker or Podman's socket (systemctl "
        "--user start podman.socket), set DOCKER_HOST, or use --engine native."
    )


def _answering(client: docker.DockerClient) -> docker.DockerClient:
    client.ping()
    client.api.timeout = _LONG_WAIT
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
    """Remove our containers that never started, because we were killed. The rest end alone."""
    with suppress(*FAILURES):
        for row in client.api.containers(all=True, filters={"label": LABEL, "status": "created"}):
            if LABEL in row["Labels"] and row["Created"] < time.time() - ABANDONED:
                client.api.remove_container(row)


@dataclass
class Container:
    """A `Host` that runs each script in a new container of one image."""

    client: docker.DockerClient
    image: str
    cuda: bool
    may_share: bool = False  # the job's folder, which the script then cannot write to

    @contextmanager
    def start(self, script: str, job: Job | None = None) -> Iterator[Process]:
        """Start a script in the job's folder, which is shared if it can be, or else copied."""
        script = with_status(script)
        _remove_abandoned(self.client)
        with ExitStack() as stack:
            if not job:
                yield stack.enter_context(self._run(script, None))
            elif self.may_share and (piped := self._share(stack, script, job)):
                yield piped
            else:
                yield stack.enter_context(self._run(transport.COPIED + script, job))

    def _share(self, stack: ExitStack, script: str, job: Job) -> Process | None:
        """Start the script with the job's folder mounted. None if that does not work.

        Its output then comes through a pipe in that folder. Passing every layer through the
        engine's own processes would add half to the time.
        """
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
        """Run a script in a new container, which is gone when the block ends."""
        with ExitStack() as stack:
            try:
                container = self._create(script, job, mounts)
                closing = stack.enter_context(ExitStack())  # ends after the container is gone
                stack.callback(self._remove, container)
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                attached = container.attach_socket(params=streams)
                connection = getattr(attached, "_sock", attached)
                closing.callback(_hang_up, connection)
                container.start()
                if job and not mounts:
                    container.put_archive("/tmp", transport.archive(job.folder))
            except FAILURES as error:
                raise self._cannot_run(error) from None
            yield transport.Attached(connection)

    def _create(self, script: str, job: Job | None, mounts: Sequence[Mount]) -> Any:
        """Make a container with no network and no privileges, and limits on time and memory."""
        seconds: float = _SECONDS_WITHOUT_A_JOB
        memory = _MEMORY_WITHOUT_A_JOB
        if job:
            seconds = job.timeout * (len(job.images) + 1)  # one more, for loading
            memory = job.memory + (_CUDA_MEMORY if self.cuda else 0)
        every_gpu = DeviceRequest(count=-1, capabilities=[["gpu"]])
        return self.client.containers.create(
            self.image,
            entrypoint=["sh", "-c", _GUARD, script, f"{seconds:.0f}"],
            user=_NOBODY,
            network_mode="none",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=memory,
            device_requests=[every_gpu] if self.cuda else [],
            log_config=LogConfig(type="none"),  # the layers are gigabytes
            mounts=list(mounts),
            labels=[LABEL],
            stdin_open=True,
            auto_remove=True,
        )

    def _remove(self, container: Any) -> None:
        self.client.api.timeout = _SHORT_WAIT  # the engine may be what hangs
        with suppress(*FAILURES):
            container.remove(force=True)
        with suppress(*FAILURES):  # it may have been removing itself already
            container.wait(condition="removed", timeout=_SHORT_WAIT)
        self.client.api.timeout = _LONG_WAIT

    def _cannot_run(self, error: Exception) -> EngineError:
        reason = getattr(error, "explanation", None) or error
        advice = "Check the engine and the image, or use --engine native."
        if self.cuda:
            advice = "--cuda needs NVIDIA's Container Toolkit there."
        return EngineError(f"The container engine cannot run {self.image}: {reason}. {advice}")


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
