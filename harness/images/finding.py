"""The images that a user means by some paths."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.errors import BadInput
from harness.files import StrPath, existing, shipped

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".ppm", ".pgm", ".tif", ".tiff", ".npy")
LIST_SUFFIXES = (".txt", ".list")
MAX_LIST_BYTES = 64 << 20


def as_paths(paths: Sequence[StrPath] | StrPath) -> tuple[Path, ...]:
    if isinstance(paths, str | os.PathLike):
        return (Path(paths),)
    return tuple(map(Path, paths))


def find_images(paths: Sequence[StrPath] | StrPath) -> list[Path]:
    """Return the given files, and the images in folders and lists.

    With no paths, return the photographs that ship with the package.
    """
    found = []
    for path in as_paths(paths) or [shipped("images/photos")]:
        if os.path.isdir(path):
            found += _images_among(path.iterdir(), path)
        elif path.suffix.lower() in LIST_SUFFIXES:
            found += _in_list(path)
        else:
            found.append(existing(path, "an image"))
    return found


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def holds_images(folder: Path) -> bool:
    return os.path.isdir(folder) and any(map(_is_image, folder.iterdir()))


def images_below(folder: Path) -> list[Path]:
    """Return the images in a folder and all its subfolders."""
    return _images_among(folder.rglob("*"), folder)


def _images_among(paths: Iterable[Path], folder: Path) -> list[Path]:
    files = sorted(filter(_is_image, paths))
    if not files:
        raise BadInput(f"{folder}: expected images ({' '.join(SUFFIXES)}) here, found none.")
    return files


def locate(name: str, file: Path) -> Path | None:
    """Find the file that a list or a .data `file` means by `name`.

    Darknet takes it from its working folder, which is usually that of `file` or the one above.
    """
    portable = name.replace("\\", "/")
    places = (
        Path(name),
        Path(portable),
        file.parent / portable,
        file.absolute().parent.parent / portable,
        file.parent / portable.removeprefix("data/"),  # CVAT writes as if its folder were `data`
    )
    return next(filter(os.path.isfile, places), None)


def _in_list(file: Path) -> list[Path]:
    """Return the images that a text file lists, one path a line."""
    text = existing(file, "a list of images", MAX_LIST_BYTES).read_text(
        "utf-8-sig", "surrogateescape"
    )
    found = []
    for number, line in enumerate(text.split("\n"), 1):
        if not (name := line.strip()):
            continue
        if not (path := locate(name, file)):
            raise BadInput(
                f"{file}, line {number}: expected an image's path, found {name[:200]!r}, which is "
                "neither in the working folder nor beside the list. Correct the line."
            )
        found.append(path)
    if not found:
        raise BadInput(f"{file}: expected one image's path a line, found none.")
    return found
