"""The data set that a user means by --images and --labels."""

import os
from collections.abc import Sequence
from pathlib import Path

from harness.console import listed
from harness.datasets import descriptions
from harness.datasets.coco_json import read_coco
from harness.datasets.descriptions import Description, read_description
from harness.datasets.label_files import IMAGES, NAMES_FILE, find_label_files, images_folder
from harness.datasets.labelled import BACKGROUND, DataSet, LabelledImage
from harness.datasets.yolo_text import read_labels
from harness.errors import BadInput
from harness.formats.names import read_names
from harness.images.finding import find_images, holds_images


def open_data_set(images: Sequence[Path], labels: Path | None) -> DataSet:
    """Either may be a .data, YAML or COCO file. Either may be left out if it lies as is usual."""
    if labels and labels.suffix.lower() in descriptions.SUFFIXES:
        description = read_description(labels)
        if images:
            description.images = _described(images).images
        data = _from_text(description, None)
    elif labels and _is_json(labels):
        data = read_coco(labels, _without_descriptions(images))
    elif labels and not labels.is_dir():
        raise BadInput(
            f"{labels}: expected a folder of label files, or a .json, .yaml or .data file. "
            "Check the path."
        )
    elif labels:
        data = _from_text(_described(images or [images_folder(labels)]), labels)
    elif len(images) == 1 and _is_json(images[0]):
        data = read_coco(images[0], [])
    elif images:
        data = _from_text(_described(images), None)
    else:
        raise BadInput("Expected labelled images, found none. Pass them as --images.")
    if not data.used_classes:
        raise BadInput(
            f"Expected a labelled box in one of the {len(data.images)} images, found only "
            "background. Pass the right labels as --labels."
        )
    return data


def listed_images(paths: Sequence[Path]) -> list[Path]:
    """Each one once, for a command that needs no labels."""
    return _described(paths).images


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _without_descriptions(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        is_description = path.suffix.lower() in descriptions.SUFFIXES
        found += read_description(path).images if is_description else [path]
    return found


def _described(paths: Sequence[Path]) -> Description:
    whole = Description([])
    for path in paths:
        if path.suffix.lower() not in descriptions.SUFFIXES:
            is_top_folder = holds_images(path / IMAGES) and not holds_images(path)
            whole.images += find_images(path / IMAGES if is_top_folder else path)
            continue
        part = read_description(path)
        if whole.names and part.names != whole.names:
            raise BadInput(f"{path}: its classes are not {whole.names_file}'s. Score each alone.")
        part.images[:0] = whole.images
        part.notes[:0] = whole.notes
        whole = part
    whole.images = list({os.path.abspath(image): image for image in whole.images}.values())
    return whole


def _from_text(description: Description, folder: Path | None) -> DataSet:
    paths = description.images
    files = find_label_files(paths, folder)
    first = next(filter(None, files), None)
    if not first:
        where = f"in {folder}" if folder else "beside it or in a folder `labels`"
        raise BadInput(
            f"{paths[0]}: expected {paths[0].stem}.txt {where}, found no label file for any of "
            f"the {len(paths)} images. Pass their folder, or COCO's JSON, as --labels."
        )
    data = DataSet([], description.names, description.names_file, description.notes)
    for path, file in zip(paths, files, strict=True):
        truth = read_labels(file, description.has_keypoints) if file else BACKGROUND
        data.images.append(LabelledImage(path, truth, file))
    if not folder:
        folders = dict.fromkeys(file.parent for file in files if file)
        data.notes.append(f"The labels are from {listed(list(folders), 3)}.")
    if missing := files.count(None):
        data.notes.append(f"No label file for {missing} of the images, which count as background.")
    if not data.names and (names_file := _names_beside(first)) and names_file not in files:
        data.names_from = names_file
        data.names = read_names(names_file)
    return data


def _names_beside(label_file: Path) -> Path | None:
    folder = label_file.absolute().parent
    return next(filter(Path.is_file, (folder / NAMES_FILE, folder.parent / NAMES_FILE)), None)
