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


@dataclass(frozen=True)
class Header:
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
        return self.major > 1000 or self.minor > 1000

    @property
    def has_huge_version(self) -> bool:
        return self.major >= 1000 or self.minor >= 1000

    @property
    def plausible(self) -> bool:
        return all(0 <= number < 2000 for number in (self.major, self.minor, self.revision))


class WeightsFile:
    def __init__(self, path: StrPath) -> None:
        self.path: Path = existing(path, "a .weights file")
        self.size = self.path.stat().st_size
        # Copy-on-write, since torch wants writable arrays. The file never changes.
        self.bytes: np.ndarray = np.zeros(0, np.uint8)
        if self.size:
            self.bytes = np.asarray(np.memmap(self.path, np.uint8, "c"))
        start = self.bytes[:20].tobytes().ljust(20, b"\0")
        major, minor, revision = struct.unpack_from("<iii", start)
        wide = major * 10 + minor >= 2 and major < 1000 and minor < 1000
        (seen,) = struct.unpack_from("<Q" if wide else "<i", start, 12)
        self.header = Header(major, minor, revision, seen, 20 if wide else 16)

    def offset(self, layer: Layer) -> int:
        return self.header.size + 4 * layer.start

    def floats(self, offset: int, count: int, dtype: str = "<f4") -> np.ndarray:
        """Up to `count` values from a byte offset."""
        width = np.dtype(dtype).itemsize
        count = max(0, min(count, (self.size - offset) // width))
        return self.bytes[offset : offset + width * count].view(dtype)

    def holds(self, layer: Layer) -> bool:
        return self.offset(layer) + 4 * layer.floats <= self.size

    def arrays(self, layer: Layer) -> Arrays:
        flat, arrays = self.floats(self.offset(layer), layer.floats), {}
        for name, shape in layer.arrays.items():
            values, flat = flat[: math.prod(shape)], flat[math.prod(shape) :]
            if self.header.transposed and len(shape) == 2 and name == "kernel":
                values = values.reshape(shape[::-1]).T
            arrays[name] = values.reshape(shape)
        return arrays


def write_weights(
    file: BinaryIO, layers: Iterable[Layer], params: Mapping[int, Params], verbatim: bool = False
) -> None:
    """The next layers are prepared while one is written."""

    def write(layer: Layer, previous: Future[Any]) -> None:
        arrays = stored(layer, params[layer.index], verbatim)
        previous.result()  # some file systems take writes only in order
        file.writelines(array.data for array in arrays.values())

    pool = ThreadPoolExecutor(3)
    try:
        steps: list[Future[Any]] = [pool.submit(file.write, HEADER)]
        for layer in layers:
            steps.append(pool.submit(write, layer, steps[-1]))
        for step in steps:
            step.result()
    finally:
        pool.shutdown(cancel_futures=True)
    file.flush()
