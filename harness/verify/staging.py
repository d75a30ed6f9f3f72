"""Put the images into a job, and remember how each was fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import images
from harness.console import progress
from harness.engines.job import Job
from harness.files import sha256
from harness.verify.result import ImageResult


@dataclass
class Staged:
    result: ImageResult
    placement: images.Placement


def stage_images(job: Job, paths: Sequence[Path], fit: str, aligns_corners: bool) -> list[Staged]:
    staged = []
    with progress("Reading images") as show:
        for path in paths:
            show(path.name)
            pixels, at = images.fit(path, job.net.shape, fit, aligns_corners)
            job.add_image(pixels)
            how = f"{fit} to {at.scaled[0]}×{at.scaled[1]} at ({at.offset[0]}, {at.offset[1]})"
            staged.append(Staged(ImageResult(str(path), sha256(path), at.size, how), at))
    return staged
