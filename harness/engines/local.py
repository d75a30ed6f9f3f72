"""Run scripts on this machine."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader, IOBase
from typing import IO, cast

from harness.console import follow
from harness.engines.job import Job, Process, with_status
from harness.errors import EngineError

LOG_BYTES = 4000  # that are kept from the end of a script's standard error
_PIPE_BYTES = 1 << 20  # the most that Linux allows any user by default


@dataclass
class _Process:
    stdout: BufferedReader
    errors: IO[bytes]

    def log(self) -> str:
        start = max(0, os.fstat(self.errors.fileno()).st_size - LOG_BYTES)
        return os.pread(self.errors.fileno(), LOG_BYTES, start).decode(errors="replace")


def widen(pipe: IOBase) -> None:
    """Enlarge a pipe where the system allows it, since gigabytes of layers pass through."""
    with suppress(OSError, ImportError, AttributeError):  # a larger pipe is only faster
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


class Local:
    """The `Host` that is this machine."""

    @contextmanager
    def start(self, script: str, job: Job | None = None) -> Iterator[Process]:
        """Start a script in the job's folder. Leaving the block ends all of its processes."""
        if sys.platform == "win32":
            raise EngineError(
                "We cannot run a darknet binary on Windows. Use WSL, --image or --engine opencv."
            )
        # Standard input closes when we die, however we die, and that ends the whole group.
        guarded = (
            f"exec 3<&0 </dev/null; (cat <&3; kill -9 0) >/dev/null 2>&1 & {with_status(script)}"
        )
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(
                ["sh", "-c", guarded],
                cwd=job.folder if job else None,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            ) as child,
        ):
            stdout = cast(BufferedReader, child.stdout)
            widen(stdout)
            try:
                yield _Process(stdout, errors)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def run_commands(title: str, *commands: list[object]) -> None:
    """Run commands one after another, show their progress, and raise if one fails."""
    script = " && ".join(shlex.join(map(str, command)) for command in commands)
    with Local().start(f"({script}) 2>&1") as process:
        log = follow(title, (line.decode(errors="replace") for line in process.stdout))
        if not process.log().endswith("status 0\n"):
            raise EngineError(f"{title} failed:\n{log}")
