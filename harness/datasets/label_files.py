"""Where an image's label file lies, and where a folder of labels has its images."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from harness.errors import BadInput
from harness.images.finding import holds_images

IMAGES = "images"
LABELS = "labels"
_IMAGE_FOLDERS = (IMAGES, "jpegimages")  # the second is Pascal VOC's
_LABEL_FOLDERS = (LABELS, "Labels")
NAMES_FILE = "classes.txt"  # labelImg and Label Studio write the class names there


def find_label_files(images: Sequence[Path], folder: Path | None) -> list[Path | None]:
    """Return each image's label file, or None, from `folder` or else from the usual places."""
    by_folder = defaultdict(list)
    for image in images:
        by_folder[_folder_of(image)].append(image)
    root = Path(os.path.commonpath(list(by_folder)))
    found: dict[Path, Path | None] = {}
    for parent, siblings in by_folder.items():
        places = _given_places(folder, parent, root) if folder else _usual_places(parent)
        listings = [_text_files(place) for place in dict.fromkeys(places)]
        for image in siblings:
            files = [listing[image.stem] for listing in listings if image.stem in listing]
            found[image] = _only_label_file(image, files)
    _refuse_sharing(found)
    return [found[image] for image in images]


def _folder_of(image: Path) -> Path:
    """Return the image's folder without following links, since the labels lie beside a link."""
    return Path(os.path.abspath(image.parent))


def _given_places(folder: Path, parent: Path, root: Path) -> list[Path]:
    """Return where in the user's `folder` the labels are for the images in `parent`.

    It may repeat the images' own subfolders below `root`, as in labels/val for images/val.
    """
    for subfolder in (parent.relative_to(root), Path(parent.name)):
        if subfolder.name and (folder / subfolder).is_dir():
            return [folder / subfolder]
    return [folder]


def _usual_places(parent: Path) -> list[Path]:
    """Return the folders in which people keep the labels for the images in `parent`."""
    places = [parent]
    for name in _LABEL_FOLDERS:
        places += [parent / name, _renamed(parent, _IMAGE_FOLDERS, name) or parent.parent / name]
    return places


def _renamed(folder: Path, old_names: Sequence[str], new_name: str) -> Path | None:
    """Return the path with its last part that is among `old_names` replaced, if it has one."""
    parts = folder.parts
    for position in reversed(range(len(parts))):
        if parts[position].lower() in old_names:
            return Path(*parts[:position], new_name, *parts[position + 1 :])
    return None


def _text_files(folder: Path) -> dict[str, Path]:
    """Return the folder's .txt files by their stems."""
    files = folder.iterdir() if folder.is_dir() else ()
    return {file.stem: file for file in files if file.suffix.lower() == ".txt"}


def _only_label_file(image: Path, files: list[Path]) -> Path | None:
    """Return the first of an image's label files. Refuse several that differ."""
    for other in files[1:]:
        if not filecmp.cmp(files[0], other, shallow=False):
            raise BadInput(
                f"{image}: expected one label file, found {files[0]} and {other}, which differ. "
                "Pass the right folder as --labels."
            )
    return files[0] if files else None


def _refuse_sharing(found: dict[Path, Path | None]) -> None:
    """Refuse a label file that images in different folders would share."""
    owners: dict[Path, Path] = {}
    for image, file in found.items():
        if file and owners.setdefault(file, image).parent != image.parent:
            raise BadInput(
                f"{file}: this would label both {owners[file]} and {image}. Give the labels the "
                "same subfolders as the images, or score one folder at a time."
            )


def images_folder(labels: Path) -> Path:
    """Find the images for a folder of labels that was given without them."""
    folder = Path(os.path.abspath(labels))
    for place in (folder, _renamed(folder, [LABELS], IMAGES), folder / IMAGES, folder.parent):
        if place and holds_images(place):
            return place
    raise BadInput(f"{labels}: found no images beside these labels. Pass them as --images.")
