"""Ordinary picture files, read and written with Pillow.

They decode to OpenCV's pixels, but for rounding in CMYK and in 16-bit colour TIFF and PPM.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import EXTRASAMPLES, TiffImageFile

from harness.errors import BadInput

_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF")  # Image.preinit loads these quickly
_RARE_FORMATS = ("WEBP", "TIFF", "JPEG2000", "AVIF")
_SIGNATURE = 16  # bytes, by which Pillow tells formats apart
_TURNED = range(2, 9)  # of EXIF's eight orientations, all but the upright one
_STRAIGHT_ALPHA = (2,)  # in a TIFF's ExtraSamples tag


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Open a picture, and read only its header.

    Not `Image.open`: its size limit is below ours and belongs to the whole process, and
    ultralytics replaces it with a function that runs pip when a file does not open.
    """
    with path.open("rb") as file:
        signature = file.read(_SIGNATURE)
        file.seek(0)
        reader = _reader_for(signature)
        if not reader:
            raise BadInput(
                f"{path}: expected an image, found data that does not decode. Replace it."
            )
        yield reader(file, "")


def _reader_for(signature: bytes) -> Callable[[IO[bytes], str], Image.Image] | None:
    """Return Pillow's reader for a file that starts with these bytes, if it has one."""
    for load_plugins, names in ((Image.preinit, _COMMON_FORMATS), (Image.init, _RARE_FORMATS)):
        load_plugins()
        for name in names:
            reader, accepts = Image.OPEN.get(name, (None, None))
            if accepts and accepts(signature) is True:  # a string would be a refusal
                return reader
    return None


def upright_rgb(picture: Image.Image) -> np.ndarray:
    """Return height × width × 3 bytes, turned as the EXIF tag says. Alpha is dropped."""
    ImageOps.exif_transpose(picture, in_place=True)
    if isinstance(picture, TiffImageFile) and picture.tag_v2.get(EXTRASAMPLES) == _STRAIGHT_ALPHA:
        black = Image.new("RGBA", picture.size, "black")  # libtiff multiplies by alpha
        picture = Image.alpha_composite(black, picture.convert("RGBA"))
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture.info.pop("transparency", None)
    return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))


def is_turned(path: Path) -> bool:
    """Whether the picture's EXIF tag says that it is not stored upright."""
    with opened(path) as picture:
        return picture.getexif().get(ExifTags.Base.Orientation) in _TURNED


def encode(pixels: np.ndarray, kind: str = "PNG", **options: int) -> bytes:
    """Return RGB bytes as the contents of a picture file."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()
