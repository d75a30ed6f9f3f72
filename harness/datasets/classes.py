"""Which of a data set's classes each class of a model is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.console import listed
from harness.datasets.labelled import DataSet
from harness.errors import BadInput
from harness.formats.names import plain_name

NOT_IN_THE_DATA = -1
# Darknet's coco.names keeps Pascal VOC's words for these classes of COCO.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class ClassMatch:
    numbers: np.ndarray  # for each class of the model, the data set's number or NOT_IN_THE_DATA
    notes: list[str] = field(default_factory=list)


def match_classes(data: DataSet, count: int, names: Sequence[str], model: str) -> ClassMatch:
    """By name where both have names, and otherwise by number. `model` has `count` classes."""
    if data.names:
        _require_below(data, len(data.names), str(data.names_from))
    if not data.names:
        _require_below(data, count, model)
        return ClassMatch(np.arange(count))
    if not names:
        if count != len(data.names):
            raise BadInput(
                f"{data.names_from}: expected {count} classes as in {model}, found "
                f"{len(data.names)}. Pass the model's class names as --names, to pair them by name."
            )
        return ClassMatch(np.arange(count), [f"{model} has no class names, so they go by order."])
    ours = [_canonical(name) for name in names]
    theirs = [_canonical(name) for name in data.names]
    if ours == theirs:
        return ClassMatch(np.arange(count))
    by_name = {name: number for number, name in reversed(list(enumerate(theirs)))}
    numbers = np.array([by_name.get(name, NOT_IN_THE_DATA) for name in ours])
    unknown = numbers == NOT_IN_THE_DATA
    is_in_order = bool((numbers == np.arange(count))[~unknown].all())
    if count == len(theirs) and is_in_order:  # the other names may just be translations
        pairs = [f"{names[i]!r} is taken as {data.names[i]!r}" for i in range(count) if unknown[i]]
        return ClassMatch(np.arange(count), [f"Classes go by order, so {listed(pairs, 3)}."])
    return _by_name(data, numbers, names, model)


def _by_name(data: DataSet, numbers: np.ndarray, names: Sequence[str], model: str) -> ClassMatch:
    used = data.used_classes
    left_out = [repr(data.names[number]) for number in used if number not in numbers]
    if len(left_out) == len(used):
        raise BadInput(
            f"{data.names_from}: expected some of the classes of {model} ({listed(names, 3)}), "
            f"found {listed(left_out, 3)}. Pass --names with the data set's words for them."
        )
    notes = [f"The classes of {model} are paired with those of {data.names_from} by name."]
    if left_out:
        notes.append(f"Not scored, since {model} has no such class: {listed(left_out)}.")
    return ClassMatch(numbers, notes)


def _canonical(name: str) -> str:
    plain = plain_name(name)
    return _SYNONYMS.get(plain, plain)


def _require_below(data: DataSet, count: int, whose: str) -> None:
    for image in data.images:
        if (too_high := image.truth.labels >= count).any():
            position = int(too_high.argmax())
            raise BadInput(
                f"{image.label_file}, box {position + 1}: expected a class from 0 to {count - 1}, "
                f"as in {whose}, found {image.truth.labels[position]}. Correct it, or pass a "
                ".yaml or .data file that names the data set's classes as --images."
            )
