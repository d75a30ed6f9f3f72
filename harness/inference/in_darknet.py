"""A .weights file in darknet itself: our build of the original, or the user's own."""

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from harness.detection.detections import Detections, joined
from harness.detection.heads import decode
from harness.engines.folders import scratch
from harness.engines.job import WEIGHTS, Engine, Job, cores
from harness.engines.records import CANDIDATES, END, PRINTED, Record, prefetched
from harness.errors import EngineError
from harness.files import link_or_copy
from harness.formats.network import Network
from harness.inference.detector import not_finite

_VALUES_A_JOB = 64 << 20  # which bounds the scratch folder. Darknet starts anew for each job


@dataclass
class DarknetRunner:
    """A `Runner` that hands the images to darknet in jobs of a bounded size."""

    engine: Engine
    net: Network
    weights: Path
    timeout: float

    def __call__(
        self, images: Iterable[np.ndarray], threshold: float
    ) -> Generator[Detections, None, None]:
        remaining = iter(images)
        images_a_job = max(1, _VALUES_A_JOB // math.prod(self.net.shape))
        while True:
            with scratch() as folder:
                job = Job(folder, self.net, self.timeout, threshold)
                for pixels in islice(remaining, images_a_job):
                    job.add_image(pixels)
                if not job.images:
                    return
                link_or_copy(self.weights, folder / WEIGHTS)
                with (
                    self.engine.run(job, cores()) as stream,
                    prefetched(stream, self.timeout) as records,
                ):
                    for _ in job.images:
                        yield self._one_image(records, threshold)

    def _one_image(self, records: Iterator[Record], threshold: float) -> Detections:
        """Read one image's boxes.

        They come from the earliest stage that the engine shows, so that all are suppressed alike.
        """
        net = self.net
        wanted = {CANDIDATES, PRINTED, *(head.index for head in net.heads)}
        held = {}
        for tag, values in records:
            if tag == END:
                break
            if tag in wanted:
                held[tag] = values
        head_outputs = [held[head.index] for head in net.heads if head.index in held]
        if any(np.isnan(output).any() for output in head_outputs):
            raise not_finite(str(self.weights))
        if CANDIDATES in held:
            return self._in_shares(Detections.from_rows(held[CANDIDATES]))
        if len(head_outputs) == len(net.heads):
            heads = [decode(head, held[head.index], net.shape) for head in net.heads]
            return joined(heads).above(threshold)
        if not self.engine.about.fork.writes_json:
            raise EngineError(
                f"This build of {self.engine.about.fork.title} prints no coordinates, and has no "
                "libdarknet.so beside it. Build its library, or use --engine native."
            )
        return Detections.from_rows(held[PRINTED])

    def _in_shares(self, found: Detections) -> Detections:
        """Return the boxes as shares of the network's input."""
        if self.net.heads[0].kind != "detection":
            return found
        _, height, width = self.net.shape  # only this kind of head gives pixels
        return replace(found, boxes=found.boxes / (width, height, width, height))
