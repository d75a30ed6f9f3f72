"""OpenCV 4's own reader for darknet files: the user's OpenCV 4, or else our own copy."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from io import BufferedReader
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any, cast

import numpy as np

from harness.detection.detections import Candidates
from harness.engines import opencv_copy, opencv_reader
from harness.engines.job import CFG, WEIGHTS, Description, Job
from harness.engines.local import widen
from harness.engines.opencv_reader import Plan
from harness.engines.records import CANDIDATES, END, Record, read_records
from harness.errors import EngineError
from harness.forks.known import OPENCV
from harness.formats.head_layout import PLAIN_LAYOUT
from harness.formats.kinds import ACTIVATIONS


def users_opencv() -> Any:
    """The `cv2` of this environment, if it reads darknet files. OpenCV 5 does not."""
    try:
        import cv2

        return cv2 if hasattr(cv2.dnn, "readNetFromDarknet") else None
    except (ImportError, AttributeError):  # also without libGL, or half uninstalled
        return None


class OpenCV:
    """An `Engine` for the layers that the original darknet lacks. It needs no build."""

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
        if self._cv2:
            yield _with_candidates(_in_this_process(self._cv2, job), job)
            return
        with _in_another_process(self._copy, job, threads) as outputs:
            yield _with_candidates(outputs, job)


def _plan(job: Job) -> Plan:
    """Say what the reader needs to know, which cannot import our types."""
    net = job.net
    return Plan(
        cfg=str(job.folder / CFG),
        weights=str(job.folder / WEIGHTS),
        shape=[1, *net.shape],
        ends=[layer.index for layer in net.heads or net.outputs],
        # An identity here, and without an output in darknet.
        skipped=[layer.index for layer in net.layers if layer.kind == "cost"],
        activations=list(ACTIVATIONS),
        end_tag=END,
    )


def _in_this_process(cv2: Any, job: Job) -> Iterator[Record]:
    try:
        yield from opencv_reader.layer_outputs(cv2, _plan(job), map(job.input, job.images))
    except cv2.error as error:
        raise cannot_run(str(error)) from None


@contextmanager
def _in_another_process(copy: Path, job: Job, threads: int) -> Iterator[Iterator[Record]]:
    """Run our own copy of OpenCV in a child, since one process cannot hold two OpenCVs.

    If we die, its pipes close, and that ends it.
    """
    # -B leaves the copy as it was installed. -P keeps our modules from hiding Python's.
    command = [sys.executable, "-B", "-P", opencv_reader.__file__, str(copy)]
    env = os.environ | {"OPENCV_FOR_THREADS_NUM": str(threads)}
    log = job.folder / "opencv.log"
    with (
        log.open("wb") as errors,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, env=env) as child,
    ):
        stdout = cast(BufferedReader, child.stdout)
        widen(stdout)
        feeder = threading.Thread(target=_feed, args=(child.stdin, job), daemon=True)
        feeder.start()

        def records() -> Iterator[Record]:
            yield from read_records(stdout)
            if status := child.wait():
                raise cannot_run(log.read_text(errors="replace") or f"exit status {status}.")

        try:
            yield records()
        finally:
            child.kill()
            feeder.join()


def _feed(stdin: IO[bytes], job: Job) -> None:
    """Send the child its plan, and then the images."""
    with suppress(OSError), stdin:  # if it has stopped, its log says why
        stdin.write(json.dumps(asdict(_plan(job))).encode() + b"\n")
        for name in job.images:
            stdin.write(job.input(name).data)


def cannot_run(reason: str) -> EngineError:
    return EngineError(
        f"OpenCV cannot run this network: {reason.strip()[-300:]} Use --darknet PATH."
    )


def _with_candidates(outputs: Iterator[Record], job: Job) -> Iterator[Record]:
    """Replace the records of the heads with one of candidate boxes."""
    heads = {layer.index for layer in job.net.heads}
    head_outputs = []
    for tag, values in outputs:
        if tag in heads:
            head_outputs.append(values)
            continue
        if tag == END and head_outputs:
            candidates = candidates_of(head_outputs, job.net.classes)
            yield CANDIDATES, candidates.above(job.threshold).rows()
            head_outputs.clear()
        yield tag, values


def candidates_of(head_outputs: Iterable[np.ndarray], classes: int) -> Candidates:
    """Read OpenCV's heads, which it has decoded already: a box, objectness and scores a row."""
    entries = PLAIN_LAYOUT.entry_count(classes)
    rows = np.vstack([np.reshape(each, (-1, entries)) for each in head_outputs])
    return Candidates(rows[:, PLAIN_LAYOUT.box], rows[:, PLAIN_LAYOUT.classes])
