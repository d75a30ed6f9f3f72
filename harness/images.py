"""Reference images: found, decoded and fitted once, so that both sides get the same pixels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import imagesize
import numpy as np

from harness.errors import BadInput
from harness.files import StrPath, existing, shipped
from harness.formats.layer import Shape, dims

MAX_VALUES = 600_000_000  # 200 megapixels in colour
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".ppm", ".pgm", ".tif", ".tiff", ".npy")
FITS = ("letterbox", "stretch")


@dataclass(frozen=True)
class Placement:
    """Where an image of `size` lies in the network's input. All pairs are (x, y), in pixels."""

    size: tuple[int, int]
    scaled: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]

    def to_image(self, rows: np.ndarray) -> np.ndarray:
        """Relative boxes as left, top, width and height in the image's own pixels."""
        centre = rows[:, :2] * self.canvas - self.offset
        size = rows[:, 2:4] * self.canvas
        ratio = np.divide(self.size, self.scaled)
        return np.hstack([(centre - size / 2) * ratio, size * ratio])


def find_images(paths: Sequence[StrPath] | StrPath) -> list[Path]:
    """Files as given and the images in folders. With no paths, the shipped photographs."""
    found = []
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    for path in map(Path, given or [shipped("images/photos")]):
        if not os.path.isdir(path):
            found.append(existing(path, "an image"))
            continue
        files = [p for p in path.iterdir() if p.suffix.lower() in SUFFIXES and p.name[0] != "."]
        if not files:
            raise BadInput(f"{path}: expected images ({' '.join(SUFFIXES)}) here, found none.")
        found += sorted(files)
    return found


def decode(path: Path) -> np.ndarray:
    """Height × width × channels: uint8 RGB for a picture, and raw values for an array."""
    try:
        if path.suffix.lower() == ".npy":
            return _from_array(path, np.load(path, mmap_mode="r"))
        if path.suffix.lower() in (".tif", ".tiff") and (bands := _bands(path)) is not None:
            return _from_array(path, bands)
        _check_size(path, (*imagesize.get(path), 3))
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    except BadInput:
        raise
    except Exception as error:  # each decoder has its own ways to say "broken file"
        raise BadInput(f"{path}: cannot read this image ({error}). Save it again.") from None
    if pixels is None:
        raise BadInput(f"{path}: expected an image, found data that does not decode. Replace it.")
    return pixels


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    if np.prod(shape, dtype=float) > MAX_VALUES:
        raise BadInput(f"{path}: {dims(shape)} is past the limit of 200 megapixels. Scale it down.")


def _bands(path: Path) -> np.ndarray | None:
    """A TIFF's values, unless it is an ordinary grey or colour picture."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        _check_size(path, series.shape)
        plain = series.ndim == 2 or (series.ndim == 3 and series.shape[2] == 3)
        return None if plain and series.dtype.kind == "u" else np.asarray(series.asarray())


def _from_array(path: Path, array: np.ndarray) -> np.ndarray:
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
    top = np.iinfo(array.dtype).max if array.dtype.kind in "ui" else 1
    values = np.ascontiguousarray(array, np.float32) / np.float32(top)
    if not np.isfinite(values).all():
        raise BadInput(f"{path}: expected finite values, found NaN or infinity. Fill them in.")
    return values


def fit(path: Path, shape: Shape, how: str = "letterbox") -> tuple[np.ndarray, Placement]:
    """The image at exactly the network's size and channel count."""
    pixels = decode(path)
    (c, h, w), (height, width, found) = shape, pixels.shape
    ratio = min(w / width, h / height)
    scaled = (max(1, round(width * ratio)), max(1, round(height * ratio)))
    scaled = scaled if how == "letterbox" else (w, h)
    x, y = (w - scaled[0]) // 2, (h - scaled[1]) // 2
    method = cv2.INTER_AREA if ratio < 1 else cv2.INTER_LINEAR
    groups = [pixels[..., i : i + 4] for i in range(0, found, 4)]  # OpenCV resizes four at most
    pixels = np.dstack([cv2.resize(group, scaled, interpolation=method) for group in groups])
    canvas = np.full((h, w, c), 128 if pixels.dtype == np.uint8 else 0.5, pixels.dtype)
    canvas[y : y + scaled[1], x : x + scaled[0]] = _with_channels(path, pixels, c)
    return canvas, Placement((width, height), scaled, (x, y), (w, h))


def _with_channels(path: Path, pixels: np.ndarray, count: int) -> np.ndarray:
    found = pixels.shape[2]
    if found == count or (found, count) == (1, 3):
        return pixels
    if (found, count) == (3, 1):
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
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
    return to_input(fit(find_images([])[0], shape, "stretch")[0])


def preview(path: Path, longest: int) -> np.ndarray:
    """A BGR picture to draw on."""
    pixels = decode(path)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1) * 255).astype(np.uint8)
    ratio = longest / max(pixels.shape[:2])
    size = [max(1, round(side * ratio)) for side in pixels.shape[1::-1]]
    method = cv2.INTER_AREA if ratio < 1 else cv2.INTER_CUBIC
    return cv2.resize(np.ascontiguousarray(pixels[..., ::-1]), size, interpolation=method)
