"""Which of a data set's classes each class of a model is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.console import listed
from harness.datasets.labelled import DataSet
from harness.errors import BadInput
from harness.formats.names import plain_name

NOT_IN_THE_DATA = -1
_MOST_LISTED = 3
# Darknet's coco.names keeps Pascal VOC's words for these classes of COCO.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class ClassMatch:
    numbers: np.ndarray  # for each class of the model, the data set's number or NOT_IN_THE_DATA
    notes: list[str] = field(default_factory=list)


def match_classes(data: DataSet, count: int, names: Sequence[str], model: str) -> ClassMatch:
    """Pair a model's `count` classes with the data set's.

    They are paired by name where both have names, and otherwise by number. `model` stands for the
    model in messages.
    """
    in_order = np.arange(count)
    if not data.names:
        _require_below(data, count, model)
        return ClassMatch(in_order)
    _require_below(data, len(data.names), str(data.names_from))
    if not names:
        if count != len(data.names):
            raise BadInput(
                f"{data.names_from}: expected {count} classes as in {model}, found "
                f"{len(data.names)}. Pass the model's class names as --names, to pair them by name."
            )
        return ClassMatch(in_order, [f"{model} has no class names, so they go by order."])
    in_model = [_canonical(name) for name in names]
    in_data = [_canonical(name) for name in data.names]
    if in_model == in_data:
        return ClassMatch(in_order)
    numbers = _first_positions(in_model, in_data)
    is_shared = numbers != NOT_IN_THE_DATA
    shared_are_in_order = (numbers == in_order)[is_shared].all()
    if count == len(in_data) and shared_are_in_order:  # the other names may just be translations
        others = in_order[~is_shared]
        pairs = [f"{names[number]!r} is taken as {data.names[number]!r}" for number in others]
        return ClassMatch(in_order, [f"Classes go by order, so {listed(pairs, _MOST_LISTED)}."])
    return _by_name(data, numbers, names, model)


def _first_positions(names: list[str], among: list[str]) -> np.ndarray:
    """Return where each name first occurs in `among`, or NOT_IN_THE_DATA."""
    positions: dict[str, int] = {}
    for position, name in enumerate(among):
        positions.setdefault(name, position)
    return np.array([positions.get(name, NOT_IN_THE_DATA) for name in names])


def _by_name(data: DataSet, numbers: np.ndarray, names: Sequence[str], model: str) -> ClassMatch:
    """Return the pairing `numbers` with its notes. Refuse it if it leaves nothing to score."""
    used = data.used_classes
    left_out = [repr(data.names[number]) for number in used if number not in numbers]
    if len(left_out) == len(used):
        raise BadInput(
            f"{data.names_from}: expected some of the classes of {model} "
            f"({listed(names, _MOST_LISTED)}), "
            f"found {listed(left_out, _MOST_LISTED)}. Pass --names with the data set's words "
            "for them."
        )
    notes = [f"The classes of {model} are paired with those of {data.names_from} by name."]
    if left_out:
        notes.append(f"Not scored, since {model} has no such class: {listed(left_out)}.")
    return ClassMatch(numbers, notes)


def _canonical(name: str) -> str:
    plain = plain_name(name)
    return _SYNONYMS.get(plain, plain)


def _require_below(data: DataSet, count: int, whose: str) -> None:
    """Refuse a box whose class is `count` or higher. `whose` says what has that many classes."""
    for image in data.images:
        if (too_high := image.truth.labels >= count).any():
            position = int(too_high.argmax())
            raise BadInput(
                f"{image.label_file}, box {position + 1}: expected a class from 0 to {count - 1}, "
                f"as in {whose}, found {image.truth.labels[position]}. Correct it, or pass a "
                ".yaml or .data file that names the data set's classes as --images."
            )
