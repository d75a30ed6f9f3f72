"""An image file as an array."""

from pathlib import Path

import numpy as np
from PIL import Image

from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import COLOUR_CHANNELS, dims
from harness.images import pictures
from harness.images.tiff import lzw_samples

MAX_VALUES = 600_000_000  # 200 megapixels in colour
_RGBA = 4


def decode(path: Path, channels: int = COLOUR_CHANNELS) -> np.ndarray:
    """Return height × width × channels: uint8 RGB for a picture, and the values of an array.

    `channels` is what the network takes, which decides whether a fourth band is data or alpha.
    """
    try:
        if path.suffix.lower() == ".npy":
            return from_array(path, np.load(path, mmap_mode="r"))
        is_tiff = path.suffix.lower() in (".tif", ".tiff")
        if is_tiff and (bands := _bands(path, channels)) is not None:
            return from_array(path, bands)
        with pictures.opened(path) as picture:
            _check_size(path, (*picture.size, COLOUR_CHANNELS))
            return pictures.upright_rgb(picture)
    except BadInput:
        raise
    except Exception as error:  # each decoder has its own ways to say "broken file"
        raise BadInput(f"{path}: cannot read this image ({error}). Save it again.") from None


def _check_size(path: StrPath, shape: tuple[int, ...]) -> None:
    if np.prod(shape, dtype=float) > MAX_VALUES:
        raise BadInput(f"{path}: {dims(shape)} is past the limit of 200 megapixels. Scale it down.")


def _bands(path: Path, channels: int) -> np.ndarray | None:
    """Return a TIFF's values, or None if it is an ordinary grey or colour picture."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        _check_size(path, series.shape)
        page = series.keyframe
        is_rgba = page.photometric == tifffile.PHOTOMETRIC.RGB and series.shape[2:] == (_RGBA,)
        is_picture = series.shape[2:] in ((), (COLOUR_CHANNELS,)) or (is_rgba and channels != _RGBA)
        if is_picture and series.dtype.kind == "u" and series.dtype.itemsize <= 2:
            return None
        if is_rgba and page.compression == tifffile.COMPRESSION.LZW:  # as OpenCV saves four bands
            return lzw_samples(file)
        return np.asarray(series.asarray())


def from_array(path: StrPath, array: np.ndarray) -> np.ndarray:
    """Return an array of pixels as `decode` would. `path` names it in an error.

    The channels come last. Bytes stay bytes, and other integers are divided by their type's
    maximum.
    """
    _check_size(path, array.shape)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uif":
        raise BadInput(
            f"{path}: expected numbers shaped H×W, H×W×C or C×H×W, found {dims(array.shape)} "
            f"of {array.dtype}."
        )
    array = np.atleast_3d(array)
    if array.shape[0] < array.shape[2]:  # the shorter end holds the channels
        array = array.transpose(1, 2, 0)
    if array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    full_scale = np.iinfo(array.dtype).max if array.dtype.kind in "ui" else 1
    values = np.ascontiguousarray(array, np.float32) / np.float32(full_scale)
    if not np.isfinite(values).all():
        raise BadInput(f"{path}: expected finite values, found NaN or infinity. Fill them in.")
    return values


def preview(path: Path, longest: int) -> np.ndarray:
    """Return an RGB picture to draw on, whose longer side has `longest` pixels."""
    return as_picture(decode(path), longest)


def as_picture(pixels: np.ndarray, longest: int) -> np.ndarray:
    """As `preview`, for an image that is decoded."""
    has_colour = pixels.shape[2] >= COLOUR_CHANNELS
    pixels = pixels[..., :COLOUR_CHANNELS] if has_colour else pixels[..., [0, 0, 0]]
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1) * 255).astype(np.uint8)
    ratio = longest / max(pixels.shape[:2])
    height = max(1, round(pixels.shape[0] * ratio))
    width = max(1, round(pixels.shape[1] * ratio))
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
