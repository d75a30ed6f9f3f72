"""What every kind of file becomes, and the steps around it: fit, run, suppress, and scale back."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from harness.console import progress
from harness.detection.detections import Candidates, Detections, ImageBoxes
from harness.detection.suppression import OVERLAP, survivors
from harness.errors import BadInput, one_of
from harness.formats.layer import COLOUR_CHANNELS, Shape
from harness.images import LETTERBOX, STRETCH, Placement, decode, to_input
from harness.images.decoding import from_array
from harness.images.fitting import fit_pixels
from harness.inference.results import Method

# From fitted images and a threshold, each image's boxes before suppression.
Runner = Callable[[Iterable[np.ndarray], float], Generator[Detections, None, None]]
Image = Path | np.ndarray
# As in COCO's own evaluation, and in most published figures.
SCORING_THRESHOLD = 0.001
SCORING_BOXES = 100
_READ_AHEAD = 4  # images: enough to keep the network busy, and few enough for memory
_RESIZE_OVERSHOOT = 0.25  # a bicubic resize leaves floats a little outside 0..1


@dataclass(frozen=True)
class Fit:
    """How an image is brought to the network's size, and why that way."""

    how: str  # LETTERBOX or STRETCH
    origin: str  # such as "as the cfg says"


USUAL_FIT = Fit(STRETCH, "as the newer forks do by default")


@dataclass
class Detector:
    """A network that is ready to run, whichever kind of file it came from."""

    file: str
    cfg: str | None
    computed_by: str
    run: Runner
    shape: Shape
    classes: int
    names: list[str]  # empty if none are known
    fit: Fit | None  # None if its files do not say
    aligns_corners: bool = False  # as in `Fork`
    inputs: list[Path] = field(default_factory=list)  # the files that we found for it
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Choices:
    """What the user may choose about the steps around the network."""

    threshold: float = SCORING_THRESHOLD
    overlap: float = OVERLAP
    max_boxes: int = SCORING_BOXES
    fit: str | None = None

    def __post_init__(self) -> None:
        one_of("fit", self.fit, (LETTERBOX, STRETCH))
        if not 0 < self.threshold < 1:
            raise BadInput(f"Expected --threshold above 0 and below 1, found {self.threshold}.")
        if not 0 < self.overlap <= 1:
            raise BadInput(f"Expected --overlap above 0 and at most 1, found {self.overlap}.")
        if self.max_boxes < 1:
            raise BadInput(f"Expected --max-boxes of 1 or more, found {self.max_boxes}.")

    def method(self, detector: Detector, default: Fit = USUAL_FIT) -> Method:
        """Describe how `detector` is to be run. `default` applies if nothing else gives a fit."""
        fit = Fit(self.fit, "from --fit") if self.fit else detector.fit or default
        _, height, width = detector.shape
        return Method(
            file=detector.file,
            cfg=detector.cfg,
            computed_by=detector.computed_by,
            size=(width, height),
            fit=fit.how,
            fit_origin=fit.origin,
            threshold=self.threshold,
            overlap=self.overlap,
            max_boxes=self.max_boxes,
        )


def one_by_one(predict: Callable[[np.ndarray], Candidates], file: str) -> Runner:
    """Make a runner of a network in this process, which takes one image as 1×C×H×W floats."""

    def run(images: Iterable[np.ndarray], threshold: float) -> Generator[Detections, None, None]:
        for pixels in images:
            candidates = predict(to_input(pixels))
            if np.isnan(candidates.scores).any():
                raise not_finite(file)
            yield candidates.above(threshold)

    return run


def not_finite(file: str) -> BadInput:
    return BadInput(f"{file}: expected boxes, found NaN. `darknet-harness check` finds the layer.")


def find_boxes(
    detector: Detector, method: Method, images: Sequence[Image]
) -> Generator[ImageBoxes, None, None]:
    """Yield each image's boxes in turn. Only a few images are in memory at a time."""
    placements: deque[Placement] = deque()

    def fitted() -> Iterator[np.ndarray]:
        for pixels, placement in _read_ahead(detector, method.fit, images):
            placements.append(placement)
            yield pixels

    with (
        progress(f"Running {Path(detector.file).name}") as show,
        closing(detector.run(fitted(), method.threshold)) as results,
    ):
        for number, candidates in enumerate(results, 1):
            if np.isnan(candidates.boxes).any():
                raise not_finite(detector.file)
            show(f"{number} of {len(images)} images")
            best = survivors(candidates, method.overlap, method.max_boxes)
            yield in_image(best, placements.popleft())


def in_image(found: Detections, placement: Placement) -> ImageBoxes:
    """Bring boxes to the image's own pixels, and cut them off at its edges.

    A box that lay wholly in the padding is dropped.
    """
    boxes = placement.to_image(found.boxes)
    start = boxes[:, :2].clip(0, placement.size)
    end = (boxes[:, :2] + boxes[:, 2:]).clip(0, placement.size)
    cut = ImageBoxes(np.hstack([start, end - start]), found.labels, found.scores, placement.size)
    return cut[(end > start).all(1)]


def _read_ahead(
    detector: Detector, how: str, images: Sequence[Image]
) -> Iterator[tuple[np.ndarray, Placement]]:
    """Yield each fitted image. A thread decodes it while the network works on an earlier image."""

    def read(number: int) -> tuple[np.ndarray, Placement]:
        image = images[number]
        name = str(image) if isinstance(image, Path) else f"Image {number + 1}"
        pixels = pixels_of(image, name, detector.shape[0])
        return fit_pixels(pixels, name, detector.shape, how, detector.aligns_corners)

    first = range(min(_READ_AHEAD, len(images)))
    with ThreadPoolExecutor(1) as pool:
        waiting = deque(pool.submit(read, number) for number in first)
        for number in range(len(images)):
            if number + _READ_AHEAD < len(images):
                waiting.append(pool.submit(read, number + _READ_AHEAD))
            yield waiting.popleft().result()


def pixels_of(image: Image, name: str, channels: int) -> np.ndarray:
    """Decode an image, and refuse it if it lacks channels that the network takes.

    A check may make up the bands that a picture lacks, but boxes need real ones.
    """
    pixels = decode(image, channels) if isinstance(image, Path) else _from_users_array(image, name)
    if pixels.shape[2] == COLOUR_CHANNELS and channels not in (1, COLOUR_CHANNELS):
        raise BadInput(
            f"{name}: expected {channels} channels, as the network takes, found "
            f"{COLOUR_CHANNELS}. Pass TIFF or .npy files with all of them."
        )
    return pixels


def _from_users_array(array: np.ndarray, name: str) -> np.ndarray:
    """Take an array as an image. Floats in 0..255 are refused, since they would find nonsense."""
    pixels = from_array(name, array)
    if pixels.dtype != np.uint8 and pixels.shape[2] <= COLOUR_CHANNELS:
        is_in_range = pixels.min() >= -_RESIZE_OVERSHOOT and pixels.max() <= 1 + _RESIZE_OVERSHOOT
        if array.dtype.kind == "i" or not is_in_range:
            raise BadInput(
                f"{name}: expected uint8, or floats in 0..1, found {array.dtype} from "
                f"{array.min():g} to {array.max():g}. Cast it, or divide it by 255."
            )
    return pixels
