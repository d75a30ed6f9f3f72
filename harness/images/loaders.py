"""Where darknet's own loader, in a build without OpenCV, reads a picture otherwise than we do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.console import listed
from harness.images.pictures import is_turned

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
        has_exif = b"Exif\0\0" in file.read(_START)
    return has_exif and is_turned(path)
