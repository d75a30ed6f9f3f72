"""OpenCV 4's own reader for darknet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from harness.detection.detections import Candidates
from harness.engines.job import CFG, WEIGHTS, Description, Job
from harness.engines.records import CANDIDATES, END, NOTHING, Record
from harness.errors import EngineError
from harness.forks.known import OPENCV
from harness.formats.kinds import ACTIVATIONS

INSTALL = 'pip install "opencv-python-headless<5" (the extra `opencv`)'
_READ: Any = getattr(cv2.dnn, "readNetFromDarknet", None)  # gone in OpenCV 5


def available() -> bool:
    return _READ is not None


class OpenCV:
    def __init__(self) -> None:
        if not available():
            raise EngineError(f"OpenCV {cv2.__version__} cannot read darknet files. Run {INSTALL}.")
        self.about = Description("opencv", OPENCV, f"OpenCV {cv2.__version__}")

    @contextmanager
    def run(self, job: Job, threads: int) -> Iterator[Iterator[Record]]:
        job.stage(OPENCV)
        yield _records(job)


def _last_names(names: list[str]) -> dict[int, str]:
    """OpenCV splits a layer into several, and numbers an activation as the layer after it."""
    found = {}
    for name in names:
        kind, _, number = name.rpartition("_")
        if number.isdecimal():
            found[int(number) - (kind in ACTIVATIONS)] = name
        else:  # a region layer, after the permutation that bears its number
            found[max(found)] = name
    return found


def _records(job: Job) -> Iterator[Record]:
    try:
        # Fusing layers overwrites their outputs, so a second copy shows the inner ones.
        files = str(job.folder / CFG), str(job.folder / WEIGHTS)
        deployed, unfused = (_READ(*files) for _ in range(2))
        unfused.enableFusion(False)
        names = _last_names(list(unfused.getLayerNames()))
        for layer in job.net.layers:
            if layer.kind == "cost":  # an identity here, and without an output in darknet
                del names[layer.index]
        ends = [layer.index for layer in job.net.heads or job.net.outputs]
        for image in job.images:
            outputs: dict[int, np.ndarray] = {}
            for model, wanted in ((unfused, [i for i in names if i not in ends]), (deployed, ends)):
                model.setInput(job.input(image))
                found = model.forward([names[i] for i in wanted]) if wanted else ()
                outputs |= {i: np.array(y) for i, y in zip(wanted, found, strict=True)}
            # A head's output is already decoded, one box a row.
            heads = [outputs.pop(x.index).reshape(-1, 5 + job.net.classes) for x in job.net.heads]
            yield from ((i, outputs.pop(i).ravel()) for i in sorted(outputs))
            if heads:
                rows = np.vstack(heads)
                yield CANDIDATES, Candidates(rows[:, :4], rows[:, 5:]).above(job.threshold).rows()
            yield END, NOTHING
    except cv2.error as error:
        raise EngineError(
            f"OpenCV cannot run this network: {str(error).strip()[-300:]} Use --darknet PATH."
        ) from None
