"""Run both sides on each image, and compare layers as they stream in and then boxes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from harness.detection.detections import Candidates, Detections, joined
from harness.detection.heads import decode
from harness.engines.job import Engine, Job, cores
from harness.engines.records import BOXES, CANDIDATES, END, PRINTED, Record, prefetched
from harness.forks.fork import Fork
from harness.formats.layer import Layer
from harness.verify.boxes import BoxComparison, BoxOutcome
from harness.verify.sides import Side

TOLERANCE = 1e-3  # of a layer's range; docs/checking.md has the measured noise


@dataclass
class BadLayer:
    layer: Layer
    image: str  # the job's name for it
    expected: np.ndarray
    found: np.ndarray


@dataclass
class Outcome:
    """Of one image."""

    image: str
    errors: dict[int, float] = field(default_factory=dict)
    bad: BadLayer | None = None
    boxes: BoxOutcome = field(default_factory=BoxOutcome)
    outputs: tuple[np.ndarray, np.ndarray] | None = None  # both sides', where there are no boxes


def layer_error(expected: Tensor, found: np.ndarray) -> float:
    """The largest difference, as a share of the range of PyTorch's output."""
    if expected.numel() != found.size:
        return math.inf
    low, high = map(float, torch.aminmax(expected))
    under, over = map(float, torch.aminmax(torch.from_numpy(found).view(expected.shape) - expected))
    if not math.isfinite(over - under):
        return math.inf
    return max(over, -under) / max(max(high, 0) - min(low, 0), 1e-30)


class _Frame:
    """One image's records. Layers that PyTorch reaches later than darknet wait here."""

    def __init__(self, records: Iterator[Record]) -> None:
        self.records, self.held = records, dict[int, np.ndarray]()
        self.last = -1

    def take(self, tag: int) -> np.ndarray | None:
        while tag not in self.held and END not in self.held and not 0 <= tag < self.last:
            key, self.held[key] = next(self.records)
            self.last = max(self.last, key)
        return self.held.get(tag) if tag == END else self.held.pop(tag, None)


@contextmanager
def _sharing_cores(engine: Engine) -> Iterator[int]:
    """Both sides run at once. Yields the engine's share."""
    before, total = torch.get_num_threads(), cores()
    share = 1 if engine.about.cuda else max(1, total // 2)
    torch.set_num_threads(max(1, min(before, total - share)))
    try:
        yield total if engine.about.name == "external" else share
    finally:
        torch.set_num_threads(before)


def compare(engine: Engine, job: Job, side: Side, tolerance: float) -> Iterator[Outcome]:
    with (
        _sharing_cores(engine) as threads,
        engine.run(job, threads) as stream,
        prefetched(stream, job.timeout) as records,
    ):
        for image in job.images:
            yield _one_image(_Frame(records), job, image, side, engine.about.fork, tolerance)


def _one_image(
    frame: _Frame, job: Job, image: str, side: Side, fork: Fork, tolerance: float
) -> Outcome:
    net, outcome = job.net, Outcome(image)
    ours: list[Candidates] = []
    theirs: list[Candidates] = []

    def emit(layer: Layer, y: Tensor) -> None:
        found = frame.take(layer.index)
        if layer.is_head:
            ours.append(decode(layer, y.numpy(), net.shape))
        if found is None:
            return
        error = outcome.errors[layer.index] = layer_error(y, found)
        if error > tolerance and (not outcome.bad or layer.index < outcome.bad.layer.index):
            outcome.bad = BadLayer(layer, image, y.contiguous().numpy().copy(), found)
        if layer.is_head and found.size == y.numel():
            theirs.append(decode(layer, found, net.shape))
        elif layer is net.output and not net.heads:
            outcome.outputs = y.numpy().flatten(), found

    own = side.run(torch.from_numpy(job.input(image)), emit)
    frame.take(END)
    if net.heads and (own or ours):
        found = {
            tag: Detections.from_rows(frame.held[tag])
            for tag in (CANDIDATES, BOXES, PRINTED)
            if tag in frame.held
        }
        if net.heads[0].kind == "detection":  # its boxes come in pixels
            _, height, width = net.shape
            size = width, height, width, height
            found = {tag: replace(each, boxes=each.boxes / size) for tag, each in found.items()}
        if CANDIDATES not in found and len(theirs) == len(net.heads):
            found[CANDIDATES] = joined(theirs).above(job.threshold)
        comparison = BoxComparison(own or joined(ours), found, net, fork, job.threshold)
        outcome.boxes = comparison.outcome(tolerance)
    return outcome
