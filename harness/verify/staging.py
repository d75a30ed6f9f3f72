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
    """An image in a job: its result, still to be filled, and its place in the input."""

    result: ImageResult
    placement: images.Placement


def stage_images(job: Job, paths: Sequence[Path], fit: str, aligns_corners: bool) -> list[Staged]:
    """Fit each image to the network, and store it in the job for both sides to read."""
    staged = []
    with progress("Reading images") as show:
        for path in paths:
            show(path.name)
            pixels, placement = images.fit(path, job.net.shape, fit, aligns_corners)
            job.add_image(pixels)
            width, height = placement.scaled
            left, top = placement.offset
            how = f"{fit} to {width}×{height} at ({left}, {top})"
            result = ImageResult(str(path), sha256(path), placement.size, how)
            staged.append(Staged(result, placement))
    return staged
