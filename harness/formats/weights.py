"""The .weights file: a header, then bare float32 arrays. Mirrors parser.c:load_weights_upto."""

import math
import struct
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from harness.files import StrPath, existing
from harness.formats.layer import Layer
from harness.formats.params import Arrays, Params, stored

HEADER = struct.pack("<iiiQ", 0, 2, 0, 0)  # every fork reads 0.2.0 alike; `seen` is 0
FLOAT_BYTES = 4
# A header has three int32 for the version, and then the count of images seen in training. That
# count is an int64 from version 0.2 on, and an int32 before.
_VERSION_BYTES = 12
_SHORT_HEADER_BYTES = 16
LONG_HEADER_BYTES = 20
_HUGE_VERSION = 1000  # load_weights_upto takes numbers from here on as flags for an old layout
_IMPLAUSIBLE_VERSION = 2 * _HUGE_VERSION  # text or floats, read as an int32, are far above it
_WRITER_THREADS = 3  # one writes while the others prepare the next layers


@dataclass(frozen=True)
class Header:
    """The start of a .weights file, as darknet reads it."""

    major: int
    minor: int
    revision: int
    seen: int
    size: int  # in bytes, as darknet takes it from the version

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}.{self.revision}"

    @property
    def transposed(self) -> bool:
        """Whether [connected] layers store their matrices as inputs × outputs."""
        return max(self.major, self.minor) > _HUGE_VERSION

    @property
    def has_huge_version(self) -> bool:
        return max(self.major, self.minor) >= _HUGE_VERSION

    @property
    def plausible(self) -> bool:
        """Whether the version is one that a darknet could have written."""
        numbers = (self.major, self.minor, self.revision)
        return all(0 <= number < _IMPLAUSIBLE_VERSION for number in numbers)


def _read_header(start: bytes) -> Header:
    """Parse the first bytes of a file. If there are too few, the rest count as zeros."""
    start = start.ljust(LONG_HEADER_BYTES, b"\0")
    major, minor, revision = struct.unpack_from("<iii", start)
    is_long = major * 10 + minor >= 2 and max(major, minor) < _HUGE_VERSION
    (seen,) = struct.unpack_from("<Q" if is_long else "<i", start, _VERSION_BYTES)
    size = LONG_HEADER_BYTES if is_long else _SHORT_HEADER_BYTES
    return Header(major, minor, revision, seen, size)


class WeightsFile:
    """A .weights file, mapped into memory. Only a cfg can say what its values are."""

    def __init__(self, path: StrPath) -> None:
        self.path: Path = existing(path, "a .weights file")
        self.size = self.path.stat().st_size
        # Copy-on-write, since torch wants writable arrays. The file never changes.
        self.bytes: np.ndarray = np.zeros(0, np.uint8)
        if self.size:
            self.bytes = np.asarray(np.memmap(self.path, np.uint8, "c"))
        self.header = _read_header(self.bytes[:LONG_HEADER_BYTES].tobytes())

    @property
    def payload_size(self) -> int:
        """The number of bytes after the header."""
        return self.size - self.header.size

    def offset(self, layer: Layer) -> int:
        """Return the byte at which the layer's arrays start."""
        return self.header.size + FLOAT_BYTES * layer.start

    def floats(self, offset: int, count: int, dtype: str = "<f4") -> np.ndarray:
        """Return up to `count` values from a byte offset, without copying them."""
        width = np.dtype(dtype).itemsize
        count = max(0, min(count, (self.size - offset) // width))
        return self.bytes[offset : offset + width * count].view(dtype)

    def holds(self, layer: Layer) -> bool:
        """Whether the file is long enough for all of the layer's arrays."""
        return self.offset(layer) + FLOAT_BYTES * layer.floats <= self.size

    def arrays(self, layer: Layer) -> Arrays:
        """Return the layer's arrays by name, as views of the file."""
        remaining = self.floats(self.offset(layer), layer.floats)
        arrays = {}
        for name, shape in layer.arrays.items():
            count = math.prod(shape)
            values = remaining[:count]
            remaining = remaining[count:]
            if self.header.transposed and len(shape) == 2 and name == "kernel":
                values = values.reshape(shape[::-1]).T
            arrays[name] = values.reshape(shape)
        return arrays


def write_weights(
    file: BinaryIO, layers: Iterable[Layer], params: Mapping[int, Params], verbatim: bool = False
) -> None:
    """Write the header and the layers' arrays. Threads prepare layers while one is written."""

    def write(layer: Layer, previous: Future[Any]) -> None:
        arrays = stored(layer, params[layer.index], verbatim)
        previous.result()  # some file systems take writes only in order
        file.writelines(array.data for array in arrays.values())

    pool = ThreadPoolExecutor(_WRITER_THREADS)
    try:
        steps: list[Future[Any]] = [pool.submit(file.write, HEADER)]
        for layer in layers:
            steps.append(pool.submit(write, layer, steps[-1]))
        for step in steps:
            step.result()
    finally:
        pool.shutdown(cancel_futures=True)
    file.flush()
