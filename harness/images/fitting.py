"""An image at the network's size, as an engine would bring it there."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import Shape
from harness.images.decoding import decode
from harness.images.finding import find_images
from harness.images.resizing import Size, averaged, bilinear, corner_to_corner

LETTERBOX, STRETCH, CROP = FITS = "letterbox", "stretch", "crop"
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_FIXED_LUMA, _LUMA_BITS = np.array([9798, 19235, 3735], np.int32), 15  # as OpenCV rounds it


@dataclass(frozen=True)
class Placement:
    """Where an image of `size` lies in the network's input. All pairs are (x, y), in pixels."""

    size: tuple[int, int]
    scaled: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Relative boxes as left, top, width and height in the image's own pixels."""
        centre = boxes[:, :2] * self.canvas - self.offset
        size = boxes[:, 2:] * self.canvas
        ratio = np.divide(self.size, self.scaled)
        return np.hstack([(centre - size / 2) * ratio, size * ratio])


def fit(
    path: Path, shape: Shape, how: str = LETTERBOX, aligns_corners: bool | None = None
) -> tuple[np.ndarray, Placement]:
    """The image at exactly the network's size and channel count.

    `aligns_corners` is an engine's way of resizing. Without it, pixels are averaged.
    """
    return fit_pixels(decode(path, shape[0]), path, shape, how, aligns_corners)


def fit_pixels(
    pixels: np.ndarray, path: StrPath, shape: Shape, how: str, aligns_corners: bool | None
) -> tuple[np.ndarray, Placement]:
    """As `fit`, for an image that is decoded. `path` names it in an error."""
    channels, height, width = shape
    size = pixels.shape[1], pixels.shape[0]
    scaled = _scaled_size(size, (width, height), how)
    pixels = _with_channels(path, _resized(pixels, scaled, aligns_corners), channels)
    # Negative where the image is cropped. C's division rounds towards zero.
    x = int((width - scaled[0]) / 2)
    y = int((height - scaled[1]) / 2)
    visible = pixels[max(-y, 0) :, max(-x, 0) :][:height, :width]
    grey = 128 if pixels.dtype == np.uint8 else 0.5
    canvas = np.full((height, width, channels), grey, pixels.dtype)
    canvas[max(y, 0) :, max(x, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    return canvas, Placement(size, scaled, (x, y), (width, height))


def _scaled_size(size: Size, canvas: Size, how: str) -> Size:
    """Mirrors image.c:letterbox_image and resize_min, which round down."""
    if how == STRETCH:
        return canvas
    is_wider = size[0] * canvas[1] > size[1] * canvas[0]
    if is_wider == (how == LETTERBOX):
        return canvas[0], max(1, size[1] * canvas[0] // size[0])
    return max(1, size[0] * canvas[1] // size[1]), canvas[1]


def _resized(pixels: np.ndarray, size: Size, aligns_corners: bool | None) -> np.ndarray:
    if aligns_corners:
        return corner_to_corner(pixels, size)
    shrinks = size[0] < pixels.shape[1] or size[1] < pixels.shape[0]
    if aligns_corners is None and shrinks:
        return averaged(pixels, size)
    return bilinear(pixels, size)


def _grey(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return pixels @ _LUMA
    half = 1 << (_LUMA_BITS - 1)
    return ((pixels @ _FIXED_LUMA + half) >> _LUMA_BITS).astype(np.uint8)


def _with_channels(path: StrPath, pixels: np.ndarray, count: int) -> np.ndarray:
    found = pixels.shape[2]
    if found == count or (found, count) == (1, 3):
        return pixels
    if (found, count) == (3, 1):
        return _grey(pixels)[..., None]
    if found != 3:
        raise BadInput(f"{path}: expected {count} channels, as in the cfg, found {found}.")
    # Shifted copies stand in for the other bands: they differ, so a mix-up of channels shows.
    return np.dstack([np.roll(pixels[..., i % 3], 7 * (i // 3), (0, 1)) for i in range(count)])


def to_input(pixels: np.ndarray) -> np.ndarray:
    """1 × C × H × W floats, scaled as by darknet's loader."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
    return planes / np.float32(255) if pixels.dtype == np.uint8 else planes


def photograph(shape: Shape) -> np.ndarray:
    """An input for a quick trial."""
    return to_input(fit(find_images([])[0], shape, STRETCH)[0])
