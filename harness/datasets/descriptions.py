"""Files that say where a data set's images and names are: darknet's .data and ultralytics' YAML."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from harness.datasets.labelled import read_text
from harness.errors import BadInput
from harness.formats.names import read_names
from harness.images.finding import find_images, images_below, locate

SUFFIXES = (".data", ".yaml", ".yml")
MAX_BYTES = 4 << 20


@dataclass
class Description:
    images: list[Path]
    names: list[str] = field(default_factory=list)
    names_file: Path | None = None
    has_keypoints: bool = False
    notes: list[str] = field(default_factory=list)


def read_description(path: Path) -> Description:
    """The validation images."""
    text = read_text(path, "a data set's description", MAX_BYTES)
    return _from_data(path, text) if path.suffix.lower() == ".data" else _from_yaml(path, text)


def _from_data(path: Path, text: str) -> Description:
    """Mirrors option_list.c:read_data_cfg, in which the first of a repeated key wins."""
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
    description = Description(find_images(named_by("valid" if "valid" in entries else "train")))
    if "valid" not in entries:
        description.notes.append(f"{path} has no valid=, so these are its training images.")
    if "names" in entries:
        description.names_file = named_by("names")
        description.names = read_names(description.names_file)
    return description


def _from_yaml(path: Path, text: str) -> Description:
    """Only `path`, `val`, `names` and `kpt_shape` are looked at. `download` is never run."""
    import yaml

    try:
        # This loader builds nothing but text, lists and dicts, so a class named "no" stays one.
        entries = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:300]
        raise BadInput(f"{path}: expected YAML, found an error {problem}. Correct it.") from None
    if not isinstance(entries, dict):
        entries = {}
    sources = entries.get("val") or entries.get("validation")
    if isinstance(sources, str):
        sources = [sources]
    root = entries.get("path", "")
    if not _is_list_of_text(sources) or not isinstance(root, str):
        raise BadInput(
            f"{path}: expected the validation images, as in `val: images/val`, found none. Add "
            "that line, or pass their folder as --images."
        )
    images = []
    for source in sources:
        place = _yaml_place(path, root, source)
        images += images_below(place) if place.is_dir() else find_images(place)
    names = _yaml_names(path, entries.get("names", []))
    return Description(images, names, path if names else None, "kpt_shape" in entries)


def _is_list_of_text(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _yaml_place(path: Path, root: str, source: str) -> Path:
    root = os.path.expanduser(root.replace("\\", "/"))
    source = source.replace("\\", "/")
    places = [
        path.parent / root / source,
        Path(root, source),
        path.parent / source,  # `path` is often that of another machine
        path.parent / source.removeprefix("../"),  # Roboflow writes one level too many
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
