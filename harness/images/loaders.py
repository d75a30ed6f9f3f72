"""Where darknet's own loader, in a build without OpenCV, reads a picture otherwise than we do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.console import listed
from harness.images.pictures import is_turned

_BEYOND_STB = (".tif", ".tiff", ".webp")  # darknet's own loader, stb_image, lacks these
_MOST_LISTED = 3
_START_BYTES = 256  # within which a JPEG's EXIF segment begins


def loader_notes(paths: Sequence[Path]) -> Iterator[str]:
    """Yield a note for each kind of picture among `paths` that darknet would read otherwise."""
    if unreadable := [path.name for path in paths if path.suffix.lower() in _BEYOND_STB]:
        yield (
            f"Darknet got {listed(unreadable, _MOST_LISTED)} decoded by us. Built without OpenCV, "
            "it cannot read TIFF or WebP, so give it PNG or JPEG."
        )
    if turned := [path.name for path in paths if _is_turned(path)]:
        yield (
            f"Darknet got {listed(turned, _MOST_LISTED)} turned upright, as the EXIF tag says. "
            "Built without OpenCV, it ignores that tag, so turn such pictures first."
        )


def _is_turned(path: Path) -> bool:
    """As `is_turned`, but Pillow opens only the files that have an EXIF segment."""
    with path.open("rb") as file:
        has_exif = b"Exif\0\0" in file.read(_START_BYTES)
    return has_exif and is_turned(path)
