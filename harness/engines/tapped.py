"""Our own build: the real `darknet detect`, with darknet/tap.c linked around it.

The tap writes out each layer as darknet computes it, and the boxes before and after suppression.
"""

import importlib.util
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.engines.job import CFG, LIST, WEIGHTS, Description, Host, Job, Process, stopped_early
from harness.engines.records import Record, read_records


def wheel_blas() -> str:
    """Return the path of OpenBLAS in its wheel, or "", without loading it into this process."""
    spec = importlib.util.find_spec("scipy_openblas32")
    if not spec or not spec.origin:
        return ""
    libraries = Path(spec.origin).parent.glob("lib/libscipy_openblas*")
    return str(next(libraries, ""))


@dataclass
class Tapped:
    """An `Engine` for the darknet that we build, on this machine or in a container."""

    about: Description
    host: Host
    binary: str
    blas: str

    @contextmanager
    def run(self, job: Job, threads: int) -> Iterator[Iterator[Record]]:
        """Start `darknet detect` on the job's images."""
        job.stage(self.about.fork)
        variables = [
            "DARKNET_HARNESS_TAP=1",
            f"OPENBLAS_NUM_THREADS={threads}",
            "NVIDIA_TF32_OVERRIDE=0",  # TF32 keeps only ten bits of each product's factors
        ]
        if self.blas:
            variables.append(f"DARKNET_HARNESS_BLAS={self.blas}")
        detect = [self.binary, "detect", CFG, WEIGHTS, "-thresh", f"{job.threshold:.9g}"]
        command = ["env", *variables, *detect]
        with self.host.start(f"{shlex.join(command)} <{LIST}", job) as process:
            yield _records(process)


def _records(process: Process) -> Iterator[Record]:
    yield from read_records(process.stdout)
    raise stopped_early(process)
