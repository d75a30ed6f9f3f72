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
from harness.engines.records import CANDIDATES, ImageRecords, prefetched
from harness.forks.fork import Fork
from harness.formats.layer import Layer
from harness.verify.boxes import BoxComparison, BoxOutcome
from harness.verify.sides import Side

TOLERANCE = 1e-3  # of a layer's range; docs/checking.md has the measured noise
_SMALLEST_RANGE = 1e-30  # stands in for the range of a layer that is all zeros


@dataclass
class BadLayer:
    """A layer whose output differs by more than the tolerance, on one image."""

    layer: Layer
    image: str  # the job's name for it
    expected: np.ndarray  # PyTorch's output
    found: np.ndarray  # the engine's


@dataclass
class Outcome:
    """What the comparison of one image found."""

    image: str
    errors: dict[int, float] = field(default_factory=dict)  # by the layer's index
    bad: BadLayer | None = None  # the earliest
    boxes: BoxOutcome = field(default_factory=BoxOutcome)
    outputs: tuple[np.ndarray, np.ndarray] | None = None  # both sides', where there are no boxes


def layer_error(expected: Tensor, found: np.ndarray) -> float:
    """Return the largest difference, as a share of the range of PyTorch's output.

    The range includes zero, so that a nearly constant output does not magnify rounding.
    """
    if expected.numel() != found.size:
        return math.inf
    differences = torch.from_numpy(found).view(expected.shape) - expected
    most_under, most_over = map(float, torch.aminmax(differences))
    if not math.isfinite(most_over - most_under):
        return math.inf
    lowest, highest = map(float, torch.aminmax(expected))
    value_range = max(highest, 0) - min(lowest, 0)
    return max(most_over, -most_under) / max(value_range, _SMALLEST_RANGE)


def compare(engine: Engine, job: Job, side: Side, tolerance: float) -> Iterator[Outcome]:
    """Yield the outcome of each of the job's images, while the engine works on the next."""
    with (
        _sharing_cores(engine) as threads,
        engine.run(job, threads) as stream,
        prefetched(stream, job.timeout) as records,
    ):
        for image in job.images:
            comparison = _ImageComparison(job, image, ImageRecords(records), tolerance)
            own_boxes = side.run(torch.from_numpy(job.input(image)), comparison.add_layer)
            comparison.add_boxes(own_boxes, engine.about.fork)
            yield comparison.outcome


@contextmanager
def _sharing_cores(engine: Engine) -> Iterator[int]:
    """Divide the cores between the two sides, which run at once. Yields the engine's share."""
    torch_threads = torch.get_num_threads()
    total = cores()
    share = 1 if engine.about.cuda else max(1, total // 2)
    torch.set_num_threads(max(1, min(torch_threads, total - share)))
    try:
        # The user's darknet prints all its boxes first, and PyTorch waits for that.
        yield total if engine.about.name == "external" else share
    finally:
        torch.set_num_threads(torch_threads)


class _ImageComparison:
    """Fills one image's outcome, as PyTorch's side hands over its layers."""

    def __init__(self, job: Job, image: str, records: ImageRecords, tolerance: float) -> None:
        self.outcome = Outcome(image)
        self._job = job
        self._records = records
        self._tolerance = tolerance
        # Each side's head outputs, decoded by our formulas.
        self._expected_heads: list[Candidates] = []
        self._found_heads: list[Candidates] = []

    def add_layer(self, layer: Layer, expected: Tensor) -> None:
        """Compare PyTorch's output of a layer with the engine's, if the engine shows it."""
        net = self._job.net
        found = self._records.take_layer(layer.index)
        if layer.is_head:
            self._expected_heads.append(decode(layer, expected.numpy(), net.shape))
        if found is None:
            return
        self._record_error(layer, expected, found)
        if layer.is_head and found.size == expected.numel():
            self._found_heads.append(decode(layer, found, net.shape))
        elif layer is net.output and not net.heads:
            self.outcome.outputs = (expected.numpy().flatten(), found)

    def add_boxes(self, own_boxes: Candidates | None, fork: Fork) -> None:
        """Finish the image. `own_boxes` are those that the model decoded itself, if it does."""
        net = self._job.net
        found = self._engines_boxes()
        if not net.heads or not (own_boxes or self._expected_heads):
            return
        expected = own_boxes or joined(self._expected_heads)
        comparison = BoxComparison(expected, found, net, fork, self._job.threshold)
        self.outcome.boxes = comparison.outcome(self._tolerance)

    def _record_error(self, layer: Layer, expected: Tensor, found: np.ndarray) -> None:
        outcome = self.outcome
        error = layer_error(expected, found)
        outcome.errors[layer.index] = error
        is_earliest = not outcome.bad or layer.index < outcome.bad.layer.index
        if error > self._tolerance and is_earliest:
            kept = expected.contiguous().numpy().copy()  # the model may go on in place
            outcome.bad = BadLayer(layer, outcome.image, kept, found)

    def _engines_boxes(self) -> dict[int, Detections]:
        """Return the engine's boxes at each stage that it shows, as shares of the input."""
        net = self._job.net
        found = self._records.take_boxes()
        if not net.heads:
            return {}
        if net.heads[0].kind == "detection":  # its boxes come in pixels
            _, height, width = net.shape
            pixels = (width, height, width, height)
            found = {tag: replace(each, boxes=each.boxes / pixels) for tag, each in found.items()}
        if CANDIDATES not in found and len(self._found_heads) == len(net.heads):
            found[CANDIDATES] = joined(self._found_heads).above(self._job.threshold)
        return found
