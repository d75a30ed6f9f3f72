"""OpenCV 4's own reader for darknet files: the user's OpenCV 4, or else our own copy."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

import numpy as np

from harness.detection.detections import Candidates
from harness.engines import opencv_copy, opencv_reader
from harness.engines.job import CFG, WEIGHTS, Description, Job
from harness.engines.local import widen
from harness.engines.opencv_reader import Plan
from harness.engines.records import CANDIDATES, END, Record, read_records
from harness.errors import EngineError
from harness.forks.known import OPENCV
from harness.formats.kinds import ACTIVATIONS


def users_opencv() -> Any:
    """The `cv2` of this environment, if it reads darknet files. OpenCV 5 does not."""
    try:
        import cv2

        return cv2 if hasattr(cv2.dnn, "readNetFromDarknet") else None
    except (ImportError, AttributeError):  # also without libGL, or half uninstalled
        return None


class OpenCV:
    def __init__(self, notes: tuple[str, ...] = ()) -> None:
        self._cv2 = users_opencv()
        if self._cv2:
            build = f"OpenCV {self._cv2.__version__}"
        else:
            self._copy = opencv_copy.installed()
            build = f"OpenCV {opencv_copy.VERSION}, {self._copy}"
        self.about = Description("opencv", OPENCV, build, notes=notes)

    @contextmanager
    def run(self, job: Job, threads: int) -> Iterator[Iterator[Record]]:
        job.stage(OPENCV)
        with self._start(_plan(job), job.folder, threads) as outputs:
            yield _with_candidates(outputs, job)

    def _start(
        self, plan: Plan, folder: Path, threads: int
    ) -> AbstractContextManager[Iterator[Record]]:
        if self._cv2:
            return nullcontext(_in_this_process(self._cv2, plan))
        return _in_another_process(self._copy, plan, folder, threads)


def _plan(job: Job) -> Plan:
    inputs = [str(job.folder / f"{name}.npy") for name in job.images]
    for name, file in zip(job.images, inputs, strict=True):
        np.save(file, job.input(name))
    net = job.net
    return Plan(
        cfg=str(job.folder / CFG),
        weights=str(job.folder / WEIGHTS),
        inputs=inputs,
        ends=[layer.index for layer in net.heads or net.outputs],
        # An identity here, and without an output in darknet.
        skipped=[layer.index for layer in net.layers if layer.kind == "cost"],
        activations=list(ACTIVATIONS),
        end_tag=END,
    )


def _in_this_process(cv2: Any, plan: Plan) -> Iterator[Record]:
    try:
        yield from opencv_reader.layer_outputs(cv2, plan)
    except cv2.error as error:
        raise _cannot_run(str(error)) from None


@contextmanager
def _in_another_process(
    copy: Path, plan: Plan, folder: Path, threads: int
) -> Iterator[Iterator[Record]]:
    """One process cannot hold two OpenCVs. If we die, this one ends at its next write."""
    plan_file = folder / "plan.json"
    plan_file.write_text(json.dumps(asdict(plan)))
    log = folder / "opencv.log"
    # -B leaves the copy as it was installed. -P keeps our modules from hiding Python's.
    command = [sys.executable, "-B", "-P", opencv_reader.__file__, str(copy)]
    env = os.environ | {"OPENCV_FOR_THREADS_NUM": str(threads)}
    with (
        plan_file.open("rb") as stdin,
        log.open("wb") as errors,
        subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=errors, env=env
        ) as child,
    ):
        stdout = cast(BufferedReader, child.stdout)
        widen(stdout)

        def records() -> Iterator[Record]:
            yield from read_records(stdout)
            if status := child.wait():
                raise _cannot_run(log.read_text(errors="replace") or f"exit status {status}.")

        try:
            yield records()
        finally:
            child.kill()


def _cannot_run(reason: str) -> EngineError:
    return EngineError(
        f"OpenCV cannot run this network: {reason.strip()[-300:]} Use --darknet PATH."
    )


def _with_candidates(outputs: Iterator[Record], job: Job) -> Iterator[Record]:
    """A head's output is already decoded, one box a row."""
    heads = {layer.index for layer in job.net.heads}
    decoded = []
    for tag, values in outputs:
        if tag in heads:
            decoded.append(values.reshape(-1, 5 + job.net.classes))
            continue
        if tag == END and decoded:
            rows = np.vstack(decoded)
            decoded.clear()
            yield CANDIDATES, Candidates(rows[:, :4], rows[:, 5:]).above(job.threshold).rows()
        yield tag, values
