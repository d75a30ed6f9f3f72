"""TIFF's LZW compression, which tifffile leaves to a large package that we do not require."""

import io
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import TiffImagePlugin

if TYPE_CHECKING:
    from tifffile import TiffFile

# Values of the Predictor tag, which says that a row holds the differences between its pixels.
_DIFFERENCES = 2
_FLOAT_DIFFERENCES = 3


def lzw_samples(file: "TiffFile") -> np.ndarray:
    """Return the first page's height × width × samples, at their full depth."""
    page = file.pages.first
    if page.is_tiled:
        return page.asarray()
    assert page.dtype
    height, width, samples = page.shape
    depth = page.dtype.itemsize
    rows = _decompressed_rows(file, height, width * samples * depth)
    if page.predictor == _FLOAT_DIFFERENCES:  # of bytes, with the most significant ones first
        summed = rows.reshape(height, -1, samples).cumsum(1, np.uint8)
        planes = summed.reshape(height, depth, -1)
        ordered = np.ascontiguousarray(planes.transpose(0, 2, 1))
        return ordered.view(page.dtype.newbyteorder(">")).reshape(page.shape)
    values = rows.view(page.dtype.newbyteorder(file.byteorder)).reshape(page.shape)
    return values.cumsum(1, page.dtype) if page.predictor == _DIFFERENCES else values


def _decompressed_rows(file: "TiffFile", height: int, row_bytes: int) -> np.ndarray:
    """Return the bytes of the first page's rows.

    Pillow has the decoder, but cuts colour to 8 bits. So it gets the same compressed strips as
    a grey picture with one pixel for each byte.
    """
    import tifffile

    page = file.pages.first
    strips = file.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
    as_grey = io.BytesIO()
    tifffile.imwrite(
        as_grey,
        (cast(bytes, strip) for strip, _ in strips),
        shape=(height, row_bytes),
        dtype=np.uint8,
        rowsperstrip=page.rowsperstrip,
        compression="zlib",  # it refuses LZW, even for strips that are compressed already
    )
    as_grey.seek(0)
    with tifffile.TiffFile(as_grey) as written:
        written.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.LZW)
    as_grey.seek(0)
    return np.array(TiffImagePlugin.TiffImageFile(as_grey))
