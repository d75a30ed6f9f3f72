"""Find the settings that a trainer saved beside the model, under whatever entries it chose."""

import itertools
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from harness.checkpoint.unpickle import StandIn, attributes, is_module, small_array
from harness.formats.layer import KERNEL_AXES

Settings = dict[Any, Any]

# These bound the time of a search. They are far above what real settings take.
MOST_DEPTH = 6
MOST_ITEMS = 100_000  # that are looked at, in all
MOST_LISTED = 500  # items of one list. A cfg's sections are fewer, and a log's rows may be more
MOST_TEXT = 4096  # characters of a list of numbers
MOST_NAME = 100  # characters of an entry's name
_NUMBER = r"\d+(?:\.\d*)?"
_LIST_OF_NUMBERS = re.compile(r"[\d.,;\s\[\]()]+")
MOST_CONFIG = 1 << 20  # characters of a config that is saved as Python text
_INNERMOST_DICT = re.compile(r"dict\(([^()]*)\)")
_LIST_OR_FLAG = re.compile(r"\b(\w{1,100})=(\[[^\[\]]*\]|True|False)")
_FLAGS = {"True": True, "False": False}
# In the names of entries such as train_args, opt, config, hyper_parameters and dataset_meta.
_OF_TRAINING = re.compile(r"arg|opt(?!im)|cfg|conf|param|meta|data|setting", re.IGNORECASE)


def settings_in(top: Settings) -> dict[str, Settings]:
    """Return each dictionary or plain object by its dotted path, the shallowest first.

    The path of the top is "".
    """
    found = {"": top}
    seen = {id(top)}  # a pickle can hold itself, or one thing many times
    todo: deque[tuple[str, object, int]] = deque([("", top, 0)])
    budget = MOST_ITEMS
    while todo and budget:
        path, holder, depth = todo.popleft()
        for name, thing in itertools.islice(_children(holder), budget):
            budget -= 1
            if not isinstance(thing, dict | list | tuple | StandIn) or id(thing) in seen:
                continue
            seen.add(id(thing))
            # The chosen model's records are read with its tensors, and another's do not count.
            if is_module(thing) or _is_a_state_dict(attributes(thing)):
                continue
            own_path = f"{path}.{name}" if path else name
            if attributes(thing):
                found[own_path] = attributes(thing)
            if depth + 1 < MOST_DEPTH:
                todo.append((own_path, thing, depth + 1))
    return found


def training_settings(settings: Mapping[str, Settings]) -> list[Settings]:
    """Return the settings that describe the training, as `is_of_training` judges it."""
    return [own for path, own in settings.items() if is_of_training(path)]


def is_of_training(path: str) -> bool:
    """Say whether this is the top, or a path that suggests the training's settings.

    A key as common as `names` means other things in a log or an optimiser.
    """
    return not path or bool(_OF_TRAINING.search(path))


def settings_in_text(text: object) -> Iterator[Settings]:
    """Yield the lists and flags of each innermost `dict(...)`, as OpenMMLab saves its configs.

    The lists stay text, which `numbers_in` reads.
    """
    if isinstance(text, str) and len(text) <= MOST_CONFIG:
        for arguments in _INNERMOST_DICT.findall(text):
            yield {key: _FLAGS.get(value, value) for key, value in _LIST_OR_FLAG.findall(arguments)}


def numbers_in(thing: object, most: int) -> np.ndarray | None:
    """Do as `small_array` does, and also read text such as a command line's "10,13, 16,30"."""
    if isinstance(thing, str) and len(thing) <= MOST_TEXT and _LIST_OF_NUMBERS.fullmatch(thing):
        thing = [float(number) for number in re.findall(_NUMBER, thing)]
    return small_array(thing, most)


def _children(holder: object) -> Iterator[tuple[str, object]]:
    """Yield the items of a list, a dictionary or an object, each with its part of the path."""
    if isinstance(holder, list | tuple):
        yield from ((str(number), item) for number, item in enumerate(holder[:MOST_LISTED]))
    for name, thing in attributes(holder).items():
        if name and isinstance(name, str):  # an optimiser's state is keyed by numbers
            yield name[:MOST_NAME], thing


def _is_a_state_dict(items: Settings) -> bool:
    """Say whether it holds a convolution's kernel."""
    return any(isinstance(item, Tensor) and item.ndim == KERNEL_AXES for item in items.values())
