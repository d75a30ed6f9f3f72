"""Where darknet's own loader, in a build without OpenCV, reads a picture otherwise than we do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from harness.console import listed

_BEYOND_STB = (".tif", ".tiff", ".webp")
_START = 256  # bytes, in which a JPEG's EXIF segment begins


def loader_notes(paths: Sequence[Path]) -> Iterator[str]:
    if unreadable := [path.name for path in paths if path.suffix.lower() in _BEYOND_STB]:
        yield (
            f"Darknet got {listed(unreadable, 3)} decoded by us. Built without OpenCV, it cannot "
            "read TIFF or WebP, so give it PNG or JPEG."
        )
    if turned := [path.name for path in paths if _is_turned(path)]:
        yield (
            f"Darknet got {listed(turned, 3)} turned upright, as the EXIF tag says. Built without "
            "OpenCV, it ignores that tag, so turn such pictures first."
        )


def _is_turned(path: Path) -> bool:
    with path.open("rb") as file:
        if b"Exif\0\0" not in file.read(_START):
            return False
    data, small = np.fromfile(path, np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_8
    upright = cv2.imdecode(data, small)
    as_stored = cv2.imdecode(data, small | cv2.IMREAD_IGNORE_ORIENTATION)
    return not np.array_equal(np.asarray(upright), np.asarray(as_stored))
