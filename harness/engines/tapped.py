"""Our own build: the real `darknet detect`, with the tap linked around it."""

import importlib.util
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.engines.job import CFG, LIST, WEIGHTS, Description, Host, Job, Process, stopped_early
from harness.engines.records import Record, read_records


def wheel_blas() -> str:
    """OpenBLAS from its wheel, without loading it into this process."""
    spec = importlib.util.find_spec("scipy_openblas32")
    found = Path(spec.origin).parent.glob("lib/libscipy_openblas*") if spec and spec.origin else []
    return str(next(iter(found), ""))


@dataclass
class Tapped:
    about: Description
    host: Host
    binary: str
    blas: str

    @contextmanager
    def run(self, job: Job, threads: int) -> Iterator[Iterator[Record]]:
        job.stage(self.about.fork)
        command = [
            "env",
            "DARKNET_HARNESS_TAP=1",
            *([f"DARKNET_HARNESS_BLAS={self.blas}"] if self.blas else []),
            f"OPENBLAS_NUM_THREADS={threads}",
            "NVIDIA_TF32_OVERRIDE=0",
            *(self.binary, "detect", CFG, WEIGHTS, "-thresh", f"{job.threshold:.9g}"),
        ]
        with self.host.start(f"{shlex.join(command)} <{LIST}", job) as process:
            yield _records(process)


def _records(process: Process) -> Iterator[Record]:
    yield from read_records(process.stdout)
    raise stopped_early(process)
