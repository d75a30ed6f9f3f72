"""Files that say where a data set's images and names are: darknet's .data and ultralytics' YAML."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from harness.errors import BadInput
from harness.files import read_utf8
from harness.formats.names import read_names
from harness.images.finding import find_images, images_below, locate

SUFFIXES = (".data", ".yaml", ".yml")
MAX_BYTES = 4 << 20


@dataclass
class Description:
    """Where a data set's images are, and what its classes are called."""

    images: list[Path]
    names: list[str] = field(default_factory=list)
    names_file: Path | None = None
    has_keypoints: bool = False
    notes: list[str] = field(default_factory=list)


def read_description(path: Path) -> Description:
    """Return the validation images and class names that a .data or YAML file describes."""
    text = read_utf8(path, "a data set's description", MAX_BYTES)
    return _from_data(path, text) if path.suffix.lower() == ".data" else _from_yaml(path, text)


def _from_data(path: Path, text: str) -> Description:
    """Read a .data file. As in option_list.c:read_data_cfg, the first of a repeated key wins."""
    entries: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        key, _, value = line.partition("=")
        if value.strip():
            entries.setdefault(key.strip(), (number, value.strip()))

    def named_by(key: str) -> Path:
        number, name = entries[key]
        if file := locate(name, path):
            return file
        raise BadInput(
            f"{path}, line {number}: expected a file for {key}, found {name[:200]!r}, which is "
            "neither in the working folder nor beside this file. Correct the line."
        )

    if not entries.keys() & {"valid", "train"}:
        raise BadInput(f"{path}: expected a line such as valid=valid.txt, found none. Add it.")
    image_list = named_by("valid" if "valid" in entries else "train")
    description = Description(find_images(image_list))
    if "valid" not in entries:
        description.notes.append(f"{path} has no valid=, so these are its training images.")
    if "names" in entries:
        description.names_file = named_by("names")
        description.names = read_names(description.names_file)
    return description


def _from_yaml(path: Path, text: str) -> Description:
    """Read `path`, `val`, `names` and `kpt_shape` from a YAML file. `download` is never run."""
    import yaml

    try:
        # This loader builds nothing but text, lists and dicts, so a class named "no" stays one.
        entries = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:300]
        raise BadInput(f"{path}: expected YAML, found an error {problem}. Correct it.") from None
    if not isinstance(entries, dict):
        entries = {}
    locations = entries.get("val") or entries.get("validation")
    if isinstance(locations, str):
        locations = [locations]
    root = entries.get("path", "")
    if not _is_list_of_text(locations) or not isinstance(root, str):
        raise BadInput(
            f"{path}: expected the validation images, as in `val: images/val`, found none. Add "
            "that line, or pass their folder as --images."
        )
    images = []
    for location in locations:
        place = _yaml_place(path, root, location)
        images += images_below(place) if place.is_dir() else find_images(place)
    names = _yaml_names(path, entries.get("names", []))
    return Description(
        images, names, names_file=path if names else None, has_keypoints="kpt_shape" in entries
    )


def _is_list_of_text(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _yaml_place(path: Path, root: str, location: str) -> Path:
    """Find the folder or list that the YAML file at `path` means by `location`, below `root`."""
    root = os.path.expanduser(root.replace("\\", "/"))
    location = location.replace("\\", "/")
    places = [
        path.parent / root / location,
        Path(root, location),
        path.parent / location,  # `path` is often that of another machine
        path.parent / location.removeprefix("../"),  # Roboflow writes one level too many
    ]
    if place := next(filter(os.path.exists, places), None):
        return place
    raise BadInput(
        f"{path}: expected the validation images at {places[0]}, found nothing there. Nothing is "
        "downloaded, so put them there, or correct `path` and `val`."
    )


def _yaml_names(path: Path, names: Any) -> list[str]:
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not _is_list_of_text(names):
        raise BadInput(
            f"{path}: expected `names` as a list, or numbered from 0 without a gap. Correct it."
        )
    return names
