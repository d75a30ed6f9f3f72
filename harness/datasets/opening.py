"""The data set that a user means by --images and --labels."""

import os
from collections.abc import Sequence
from dataclasses import replace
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
    """Read the data set that --images and --labels describe.

    Either may be a .data, YAML or COCO file, and either may be left out if it is in the usual place
    beside the other.
    """
    if labels and _is_description(labels):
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
    """Return the images that `paths` mean, each once, for a command that needs no labels."""
    return _described(paths).images


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _is_description(path: Path) -> bool:
    return path.suffix.lower() in descriptions.SUFFIXES


def _without_descriptions(paths: Sequence[Path]) -> list[Path]:
    """Return the paths with each .data or YAML file replaced by its images."""
    found = []
    for path in paths:
        found += read_description(path).images if _is_description(path) else [path]
    return found


def _described(paths: Sequence[Path]) -> Description:
    """Return one description for any mix of images, folders, lists, .data and YAML files."""
    images = []
    notes = []
    last = Description([])  # the last file's. Its names hold for all the images
    for path in paths:
        if not _is_description(path):
            is_top_folder = holds_images(path / IMAGES) and not holds_images(path)
            images += find_images(path / IMAGES if is_top_folder else path)
            continue
        description = read_description(path)
        if last.names and description.names != last.names:
            raise BadInput(f"{path}: its classes are not {last.names_file}'s. Score each alone.")
        images += description.images
        notes += description.notes
        last = description
    each_once = {os.path.abspath(image): image for image in images}
    return replace(last, images=list(each_once.values()), notes=notes)


def _from_text(description: Description, folder: Path | None) -> DataSet:
    """Read each image's YOLO text file, from `folder` or else from the usual places."""
    paths = description.images
    files = find_label_files(paths, folder)
    found = [file for file in files if file]
    if not found:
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
        folders = dict.fromkeys(file.parent for file in found)
        data.notes.append(f"The labels are from {listed(list(folders), most=3)}.")
    if missing := files.count(None):
        data.notes.append(f"No label file for {missing} of the images, which count as background.")
    names_file = None if data.names else _names_beside(found[0])
    if names_file and names_file not in files:  # an image called "classes" has labels there
        data.names_from = names_file
        data.names = read_names(names_file)
    return data


def _names_beside(label_file: Path) -> Path | None:
    """Return the classes.txt beside a label file or one folder above, if there is one."""
    folder = label_file.absolute().parent
    return next(filter(Path.is_file, (folder / NAMES_FILE, folder.parent / NAMES_FILE)), None)
