"""The images that a user means by some paths."""

import os
from collections.abc import Sequence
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
    """Files as given, and the images in folders and lists. With no paths, the photographs."""
    found = []
    for path in as_paths(paths) or [shipped("images/photos")]:
        if os.path.isdir(path):
            found += _in_folder(path)
        elif path.suffix.lower() in LIST_SUFFIXES:
            found += _in_list(path)
        else:
            found.append(existing(path, "an image"))
    return found


def _in_folder(folder: Path) -> list[Path]:
    files = [p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and p.name[0] != "."]
    if not files:
        raise BadInput(f"{folder}: expected images ({' '.join(SUFFIXES)}) here, found none.")
    return sorted(files)


def _in_list(file: Path) -> list[Path]:
    """One path a line, from the working folder as darknet takes it, or else from the list's."""
    text = existing(file, "a list of images", MAX_LIST_BYTES).read_text(
        "utf-8-sig", "surrogateescape"
    )
    found = []
    for number, line in enumerate(text.split("\n"), 1):
        if not (name := line.strip()):
            continue
        path = next(filter(os.path.isfile, (Path(name), file.parent / name)), None)
        if not path:
            raise BadInput(
                f"{file}, line {number}: expected an image's path, found {name[:200]!r}, which is "
                "neither in the working folder nor beside the list. Correct the line."
            )
        found.append(path)
    if not found:
        raise BadInput(f"{file}: expected one image's path a line, found none.")
    return found
