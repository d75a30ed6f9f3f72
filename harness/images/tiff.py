"""TIFF's LZW compression, which tifffile leaves to a large package that we do not require."""

import io
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import TiffImagePlugin

if TYPE_CHECKING:
    from tifffile import TiffFile

_DIFFERENCES, _FLOAT_DIFFERENCES = 2, 3  # values of the Predictor tag


def lzw_samples(file: "TiffFile") -> np.ndarray:
    """The first page's height × width × samples, at their full depth.

    Pillow has the decoder, but cuts colour to 8 bits. So it gets the same compressed strips as
    a grey picture with one pixel for each byte.
    """
    import tifffile

    page = file.pages.first
    if page.is_tiled:
        return page.asarray()
    assert page.dtype
    height, width, samples = page.shape
    depth = page.dtype.itemsize
    strips = file.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False)
    as_grey = io.BytesIO()
    tifffile.imwrite(
        as_grey,
        (cast(bytes, strip) for strip, _ in strips),
        shape=(height, width * samples * depth),
        dtype=np.uint8,
        rowsperstrip=page.rowsperstrip,
        compression="zlib",  # it refuses LZW, even for strips that are compressed already
    )
    as_grey.seek(0)
    with tifffile.TiffFile(as_grey) as written:
        written.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.LZW)
    as_grey.seek(0)
    rows = np.array(TiffImagePlugin.TiffImageFile(as_grey))
    if page.predictor == _FLOAT_DIFFERENCES:  # of bytes, with the most significant ones first
        planes = rows.reshape(height, -1, samples).cumsum(1, np.uint8).reshape(height, depth, -1)
        ordered = np.ascontiguousarray(planes.transpose(0, 2, 1))
        return ordered.view(page.dtype.newbyteorder(">")).reshape(page.shape)
    values = rows.view(page.dtype.newbyteorder(file.byteorder)).reshape(page.shape)
    return values.cumsum(1, page.dtype) if page.predictor == _DIFFERENCES else values
