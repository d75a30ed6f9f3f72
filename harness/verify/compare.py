"""Run both sides on each image, and compare layers as they stream in and then boxes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from harness.engines.job import Engine, Job, cores
from harness.engines.records import BOXES, CANDIDATES, END, PRINTED, Record, prefetched
from harness.forks.fork import Fork
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.reference import nms
from harness.reference.boxes import Candidates, decode, joined
from harness.verify.matching import Pairing, pair
from harness.verify.sides import Side

TOLERANCE = 1e-3  # of a layer's range; docs/checking.md has the measured noise
BOX_SLACK = 10  # boxes come from logits, whose range is ten or more
MOST_SLACK = 0.5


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
    before: Pairing | None = None  # suppression
    after: Pairing | None = None
    unmatched: int = 0
    needed: float = 0.0  # the smallest tolerance that passes
    strongest: np.ndarray = field(default_factory=lambda: np.zeros(0))  # PyTorch's best scores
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
    outcome.needed = max(outcome.errors.values(), default=0)
    if net.heads and (own or ours):
        rows = {tag: values.reshape(-1, 6) for tag, values in frame.held.items() if END < tag < 0}
        if net.heads[0].kind == "detection":  # its boxes come in pixels
            rows = {
                tag: r / (*net.shape[:0:-1], *net.shape[:0:-1], 1, 1) for tag, r in rows.items()
            }
        if CANDIDATES not in rows and len(theirs) == len(net.heads):
            rows[CANDIDATES] = joined(theirs).above(job.threshold)
        _boxes(outcome, _Boxes(own or joined(ours), rows, net, fork, job.threshold), tolerance)
    return outcome


@dataclass
class _Boxes:
    expected: Candidates
    found: dict[int, np.ndarray]
    net: Network
    fork: Fork
    threshold: float

    def pairings(self, tolerance: float) -> dict[int, Pairing]:
        slack, pixel = min(BOX_SLACK * tolerance, MOST_SLACK), 1 / max(self.net.shape[1:])
        pairings: dict[int, Pairing] = {}
        for tag, found in sorted(self.found.items(), reverse=True):  # the candidates first
            floor = self.fork.lowest_printed_score if tag == PRINTED else 0
            threshold = max(self.threshold, floor)
            rows, doubt = self.expected.above(threshold * (1 - slack)), slack
            if (before := pairings.get(CANDIDATES)) and not before.unmatched:
                # We know what darknet suppressed among, and how little it differs from these.
                doubt = min(10 * before.worst + 1e-6, slack)
                rows = before.expected[before.taken & (before.expected[:, 5] > floor * (1 - doubt))]
            fate = np.full(len(rows), nms.KEPT)
            if tag != CANDIDATES:
                fate = nms.suppress(rows, threshold, doubt, nms.distance_power(self.net, self.fork))
            elif self.fork.region_overlap and self.net.heads[0].kind == "region":
                fate = nms.suppress(rows, threshold, slack, limit=self.fork.region_overlap)
            fate[(fate == nms.KEPT) & (rows[:, 5] <= threshold * (1 + slack))] = nms.UNSURE
            pairings[tag] = pair(rows, fate, found, slack, pixel)
        return pairings


def _boxes(outcome: Outcome, boxes: _Boxes, tolerance: float) -> None:
    if not boxes.fork.suppresses and len(rows := boxes.found[CANDIDATES]) < 20_000:
        # OpenCV leaves suppression to its caller.
        boxes.found[BOXES] = rows[nms.suppress(rows, 0) == nms.KEPT]
    pairings = boxes.pairings(tolerance)
    outcome.before = pairings.get(CANDIDATES)
    outcome.after = pairings.get(BOXES) or pairings.get(PRINTED)
    outcome.unmatched = max((p.unmatched for p in pairings.values()), default=0)
    if not any(p.matched for p in pairings.values()):
        scores = boxes.expected.scores.ravel()
        outcome.strongest = -np.sort(-scores[scores >= 0.1 * scores.max()])[:20]
    if not outcome.unmatched:
        outcome.needed = max(outcome.needed, *(p.worst / BOX_SLACK for p in pairings.values()), 0)
        return
    outcome.needed = max(outcome.needed, tolerance)
    while any(p.unmatched for p in boxes.pairings(outcome.needed).values()):
        if BOX_SLACK * outcome.needed >= MOST_SLACK:
            outcome.needed = math.inf
            return
        outcome.needed *= 1.5
