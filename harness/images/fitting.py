"""An image at the network's size, as an engine would bring it there."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import COLOUR_CHANNELS, Shape
from harness.images.decoding import decode
from harness.images.finding import find_images
from harness.images.resizing import Size, averaged, bilinear, corner_to_corner

LETTERBOX = "letterbox"  # keep the image's shape, and pad it with grey
STRETCH = "stretch"  # scale each side by itself
CROP = "crop"  # keep its shape, and cut off what sticks out
FITS = (LETTERBOX, STRETCH, CROP)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_LUMA_BITS = 15
_FIXED_LUMA = np.array([9798, 19235, 3735], np.int32)  # times 2 ** _LUMA_BITS, as OpenCV rounds it
_BAND_SHIFT = (
    7  # pixels between the copies that stand in for bands. It only has to make them differ
)


@dataclass(frozen=True)
class Placement:
    """Where an image of `size` lies in the network's input. All pairs are (x, y), in pixels."""

    size: tuple[int, int]
    scaled: tuple[int, int]  # its size after resizing
    offset: tuple[int, int]  # of its top left corner. Negative where it is cropped
    canvas: tuple[int, int]  # the size of the network's input

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Return boxes as left, top, width and height in the image's own pixels.

        They are given as centre and size, in shares of the network's input.
        """
        centre = boxes[:, :2] * self.canvas - self.offset
        size = boxes[:, 2:] * self.canvas
        ratio = np.divide(self.size, self.scaled)
        return np.hstack([(centre - size / 2) * ratio, size * ratio])


def fit(
    path: Path, shape: Shape, how: str = LETTERBOX, aligns_corners: bool | None = None
) -> tuple[np.ndarray, Placement]:
    """Return the image at exactly the network's size and channel count, and where it lies.

    `aligns_corners` is an engine's way of resizing. Without it, pixels are averaged.
    """
    return fit_pixels(decode(path, shape[0]), path, shape, how, aligns_corners)


def fit_pixels(
    pixels: np.ndarray, path: StrPath, shape: Shape, how: str, aligns_corners: bool | None
) -> tuple[np.ndarray, Placement]:
    """As `fit`, for an image that is decoded. `path` names it in an error."""
    channels, height, width = shape
    size = (pixels.shape[1], pixels.shape[0])
    scaled = _scaled_size(size, (width, height), how)
    resized = _resized(pixels, scaled, aligns_corners)
    pixels = _with_channels(path, resized, channels)
    # Negative where the image is cropped. C's division rounds towards zero.
    x = int((width - scaled[0]) / 2)
    y = int((height - scaled[1]) / 2)
    visible = pixels[max(-y, 0) :, max(-x, 0) :][:height, :width]
    grey = 128 if pixels.dtype == np.uint8 else 0.5
    canvas = np.full((height, width, channels), grey, pixels.dtype)
    canvas[max(y, 0) :, max(x, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    return canvas, Placement(size, scaled, (x, y), (width, height))


def _scaled_size(size: Size, canvas: Size, how: str) -> Size:
    """Return the size to resize to. Like image.c:letterbox_image and resize_min, it rounds down."""
    if how == STRETCH:
        return canvas
    width, height = size
    canvas_width, canvas_height = canvas
    is_wider = width * canvas_height > height * canvas_width
    fills_the_width = is_wider if how == LETTERBOX else not is_wider
    if fills_the_width:
        return canvas_width, max(1, height * canvas_width // width)
    return max(1, width * canvas_height // height), canvas_height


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
    """Return pixels that fill `count` channels. A colour picture serves for any number."""
    found = pixels.shape[2]
    if found == count:
        return pixels
    if found == 1 and count == COLOUR_CHANNELS:  # grey is broadcast when it is put on the canvas
        return pixels
    if found != COLOUR_CHANNELS:
        raise BadInput(f"{path}: expected {count} channels, as in the cfg, found {found}.")
    if count == 1:
        return _grey(pixels)[..., None]
    # Shifted copies stand in for the other bands: they differ, so a mix-up of channels shows.
    bands = []
    for band in range(count):
        repeat, colour = divmod(band, found)
        bands.append(np.roll(pixels[..., colour], _BAND_SHIFT * repeat, (0, 1)))
    return np.dstack(bands)


def to_input(pixels: np.ndarray) -> np.ndarray:
    """Return 1 × C × H × W floats, scaled to 0..1 as by darknet's loader."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
    return planes / np.float32(255) if pixels.dtype == np.uint8 else planes


def photograph(shape: Shape) -> np.ndarray:
    """Return one of our photographs as a network's input, for a quick trial."""
    path = find_images([])[0]
    pixels, _ = fit(path, shape, STRETCH)
    return to_input(pixels)
