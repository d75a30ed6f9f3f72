"""COCO's JSON: images, annotations and categories, with boxes in pixels."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from harness.datasets.label_files import IMAGES
from harness.datasets.labelled import DataSet, LabelledImage, Truth
from harness.errors import BadInput
from harness.files import read_utf8
from harness.images.finding import find_images
from harness.images.resizing import Size

MAX_BYTES = 1 << 30  # twice COCO's own file of training labels
_LISTS = ("images", "annotations", "categories")


@dataclass
class _Entry:
    """One record of `images`, with the annotations that belong to it."""

    file_name: PurePosixPath
    size: Size | None
    rows: list[list[float]] = field(default_factory=list)  # the box, the class and iscrowd

    def truth(self) -> Truth:
        rows = np.reshape(self.rows, (-1, 6))
        return Truth(rows[:, :4], rows[:, 4].astype(int), rows[:, 5] != 0, self.size)


def read_coco(path: Path, images: Sequence[Path]) -> DataSet:
    """Read a COCO file, and find the images that it lists.

    `images` are the files, folders and lists to look in. Without any, it looks near the file.
    """
    document = _document(path)
    names, classes = _categories(path, document["categories"])
    entries = _entries(path, document["images"])
    _add_annotations(path, document["annotations"], entries, classes)
    found = _labelled_images(path, entries.values(), images)
    if not found:
        raise BadInput(f"{path}: found none of the images it lists. Pass their folder as --images.")
    data = DataSet(found, names, path)
    if len(found) < len(entries):
        data.notes.append(f"Only {len(found)} of the {len(entries)} images in {path} were found.")
    return data


def _labelled_images(
    path: Path, entries: Iterable[_Entry], places: Sequence[Path]
) -> list[LabelledImage]:
    """Pair each entry with its image in `places`. Entries without one are left out."""
    folders = [place for place in places if place.is_dir()] if places else _near(path)
    files_by_name = defaultdict(list)
    if others := [place for place in places if not place.is_dir()]:
        for file in find_images(others):
            files_by_name[file.name].append(file)
    found: dict[Path, LabelledImage] = {}
    for entry in entries:
        image = _image_file(entry.file_name, folders, files_by_name)
        if not image:
            continue
        if image in found:
            raise BadInput(
                f"{path}: expected one entry for {image}, found several. Pass the folder that "
                "their file_name starts from as --images."
            )
        found[image] = LabelledImage(image, entry.truth(), path)
    return list(found.values())


def _document(path: Path) -> dict[str, Any]:
    """Parse the file, and require COCO's three lists in it."""

    def without_outlines(entries: dict[str, Any]) -> dict[str, Any]:
        entries.pop("segmentation", None)  # most of the memory
        return entries

    try:
        document = json.loads(read_utf8(path, "labels", MAX_BYTES), object_hook=without_outlines)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: expected JSON, found an error: {error}. Correct it.") from None
    for key in _LISTS:
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise BadInput(
                f"{path}: expected COCO's lists {', '.join(_LISTS)}, found no {key}. Export the "
                "labels in COCO's format, or as YOLO text."
            )
    return document


@contextmanager
def _reading(path: Path, key: str, position: int, record: Any, expected: str) -> Iterator[None]:
    """Turn any error in reading one record into a message that names the record."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError):
        raise BadInput(
            f"{path}, {key}[{position}]: expected {expected}, found {str(record)[:200]}. "
            "Correct that entry."
        ) from None


def _categories(path: Path, records: list[Any]) -> tuple[list[str], dict[int, int]]:
    """Return the names in the order of their ids, and each id's class number. Ids may have gaps."""
    by_id: dict[int, str] = {}
    for position, record in enumerate(records):
        with _reading(path, "categories", position, record, "a name and a number of its own as id"):
            if int(record["id"]) in by_id or record["name"] in (None, ""):
                raise ValueError
            by_id[int(record["id"])] = str(record["name"])
    # Roboflow adds the whole project as a category, often under the name of a real one.
    names = list(dict.fromkeys(by_id[key] for key in sorted(by_id)))
    numbers = {name: number for number, name in enumerate(names)}
    return names, {key: numbers[name] for key, name in by_id.items()}


def _entries(path: Path, records: list[Any]) -> dict[str, _Entry]:
    """Return the images' entries by id, as yet without boxes."""
    entries = {}
    for position, record in enumerate(records):
        with _reading(path, "images", position, record, "a file_name and an id of its own"):
            if str(record["id"]) in entries:
                raise ValueError
            name = PurePosixPath(str(record["file_name"]).replace("\\", "/"))
            width = int(record.get("width") or 0)
            height = int(record.get("height") or 0)
            size = (width, height) if width > 0 and height > 0 else None
            entries[str(record["id"])] = _Entry(name, size)
    return entries


def _add_annotations(
    path: Path, records: list[Any], entries: dict[str, _Entry], classes: dict[int, int]
) -> None:
    """Append each annotation to the rows of its image's entry."""
    expected = "a listed image_id, a listed category_id, and a bbox of left, top, width and height"
    for position, record in enumerate(records):
        with _reading(path, "annotations", position, record, expected):
            left, top, width, height = map(float, record["bbox"])
            if not math.isfinite(left + top + width + height) or min(width, height) < 0:
                raise ValueError
            label = classes[int(record["category_id"])]
            is_crowd = bool(int(record.get("iscrowd") or 0))
            row = [left, top, width, height, label, is_crowd]
            entries[str(record["image_id"])].rows.append(row)


def _near(path: Path) -> list[Path]:
    """Return the folders near a COCO file in which its images usually are.

    COCO keeps the images of annotations/instances_val2017.json in val2017.
    """
    folder = path.absolute().parent
    split = path.stem.rpartition("_")[2]
    below = (Path(IMAGES, split), Path(split), Path(IMAGES), Path())
    return [base / name for base in (folder, folder.parent) for name in below]


def _image_file(
    name: PurePosixPath, folders: list[Path], files: dict[str, list[Path]]
) -> Path | None:
    """Find the image that a file_name means, in `folders` or among `files`, by their names.

    The name may start with folders that exist only where it was labelled, so ever shorter ends of
    it are tried.
    """
    for start in range(len(name.parts)):
        tail = name.parts[start:]
        places = [folder.joinpath(*tail) for folder in folders]
        places += [file for file in files.get(name.name, ()) if file.parts[-len(tail) :] == tail]
        if place := next(filter(os.path.isfile, places), None):
            return place
    return None
