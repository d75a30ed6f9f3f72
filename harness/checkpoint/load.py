"""Load a checkpoint, and find the model among whatever else it holds.

An *entry* is the dotted path in the file under which one model lies, such as "ema" or "state_dict".
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.checkpoint.settings import settings_in, training_settings
from harness.checkpoint.unpickle import RESAVE, StandIn, attributes, is_module, unpickle
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.torch_private import BUFFERS_TABLE, COMPILED_CHILD, NON_PERSISTENT_BUFFERS, PART_TABLES

# A small pickle can describe a huge structure. These limits are far above any real checkpoint.
MAX_ITEMS = 1_000_000
MAX_DEPTH = 40
MAX_KEY = 1000  # characters
MAX_TEXT = 1 << 24  # characters in all class names; a pickle can repeat a long one for free
MAX_WRAPPER_DEPTH = 4  # of dictionaries around a model; no trainer that we know has more
# Where code bases keep their class names.
NAME_KEYS = (
    "names",
    "class_names",
    "classes",
    "CLASSES",
    "class_to_idx",
    "idx_to_class",
    "id2label",
)
TIMM_RECORD = "pretrained_cfg"  # the attribute in which timm describes a model's pretraining
_WRAPPERS = re.compile(rf"^(module\.|{COMPILED_CHILD}\.)+|(?<=\.){COMPILED_CHILD}\.")
_USUAL_ENTRY = re.compile(r"(.*\.)?(model|state_dict|model_state(_dict)?|net|weights)")
_EMA = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)
_ANCHORS = re.compile(r"(.*\.)?anchors?(_\w+)?")
_BOOKKEEPING = re.compile(r"(.*\.)?(num_batches_tracked|total_ops|total_params|n_averaged)")


@dataclass
class Checkpoint:
    """One model of a checkpoint file, with what else the file says about it."""

    path: Path
    entry: str  # where in the file the model is; empty at the top
    tensors: dict[str, Tensor]  # in file order, without wrappers' prefixes
    spelling: dict[str, str]  # each key as the file has it
    modules: dict[str, StandIn]  # of a pickled model, by path
    top: dict[Any, Any]  # the entries at the top of the file
    notes: list[str] = field(default_factory=list)

    @property
    def has_pickled_model(self) -> bool:
        return "" in self.modules

    @property
    def names(self) -> list[str]:
        """The class names of the pickled model, or else of the training run. It may be empty."""
        for holder in [attributes(self.modules.get("")), *training_settings(self.settings)]:
            for key in NAME_KEYS:
                if names := name_list(holder.get(key)):
                    return names
        return []

    @property
    def settings(self) -> dict[str, dict[Any, Any]]:
        return settings_in(self.top)

    def array(self, key: str) -> np.ndarray:
        """Return a tensor as contiguous float32, or raise BadInput if it holds no dense floats."""
        tensor = self.tensors[key]
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            raise BadInput(
                f"{self.path}: expected dense floats in {key}, found {tensor.dtype}, "
                f"{tensor.layout} on {tensor.device}. Save the model before it is quantised."
            )
        return tensor.detach().float().contiguous().numpy()


def name_list(names: object) -> list[str]:
    """Return class names, which models keep as a list or by number. Anything else gives none."""
    if isinstance(names, dict) and all(type(number) is int for number in names.values()):
        names = {number: name for name, number in names.items()}  # as ImageFolder keeps them
    if isinstance(names, dict):
        # JSON turns the numbers into text. A class that has no number leaves None.
        names = [names.get(number, names.get(str(number))) for number in range(len(names))]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return []
    if sum(map(len, names)) > MAX_TEXT:
        return []
    return [" ".join(name.split()) for name in names]


def in_form_of(old: object, names: list[str]) -> list[str] | dict[int, str] | dict[str, int]:
    """Return the names as a list, or as a dictionary in the direction that `old` has."""
    if not isinstance(old, dict):
        return list(names)
    if any(type(number) is int for number in old.values()):
        return {name: number for number, name in enumerate(names)}
    return dict(enumerate(names))


def is_bookkeeping(key: str) -> bool:
    """Say whether the key is a counter that PyTorch or a profiler keeps, and not a weight."""
    return bool(_BOOKKEEPING.fullmatch(key))


def plain_key(key: str) -> str:
    """Return the key or module path without what DataParallel and torch.compile add."""
    return _WRAPPERS.sub("", f"{key}.")[:-1]  # the dot lets the last part of a path match too


def is_moving_average(entry: str) -> bool:
    return bool(_EMA.search(entry))


class _Item(NamedTuple):
    """Something that `_walk` came across."""

    entry: str
    path: str
    value: Tensor | StandIn | None  # None for anything but a tensor or a module


class _Contents(NamedTuple):
    """What a whole file holds, by dotted path and in its order."""

    tensors: dict[str, Tensor]
    modules: dict[str, StandIn]
    entries: list[str]


def load_checkpoint(path: StrPath, entry: str | None = None) -> Checkpoint:
    """Read a checkpoint without running its code, and take the given entry or the likeliest."""
    file = existing(path, "a checkpoint")
    root = unpickle(file)
    contents = _contents(file, root)
    chosen = _likeliest_entry(file, contents.entries) if entry is None else entry.strip(".")
    prefix = f"{chosen}." if chosen else ""

    tensor_keys = _keys_under(prefix, contents.tensors)
    if not tensor_keys or "" in tensor_keys:  # the latter if the entry is itself a tensor
        raise BadInput(
            f"{file}: no model under {chosen!r}. Give --entry from {listed(contents.entries)}."
        )
    tensors = {key: contents.tensors[prefix + own] for key, own in tensor_keys.items()}
    modules = {
        key: contents.modules[(prefix + own).rstrip(".")]
        for key, own in _keys_under(prefix, contents.modules).items()
    }
    top = root if isinstance(root, dict) else {}
    notes = _entry_notes(chosen, contents.entries) + _type_notes(tensors)
    return Checkpoint(file, chosen, tensors, tensor_keys, modules, top, notes)


def tensors_by_path(root: object) -> dict[str, Tensor]:
    """Return the tensors of every entry."""
    return {item.path: item.value for item in _walk(root) if isinstance(item.value, Tensor)}


def modules_by_path(root: object) -> dict[str, StandIn]:
    """Return the pickled modules of every entry."""
    return {item.path: item.value for item in _walk(root) if isinstance(item.value, StandIn)}


def _contents(file: Path, root: object) -> _Contents:
    """Collect the tensors, modules and entries, or raise BadInput past the limits."""
    tensors = {}
    modules = {}
    entries = []
    for count, (entry, path, value) in enumerate(_walk(root)):
        if count > MAX_ITEMS or len(path) > MAX_KEY or path.count(".") >= MAX_DEPTH:
            raise BadInput(
                f"{file}: past the limit of {MAX_ITEMS:,} items, {MAX_DEPTH} deep, with keys of "
                f"{MAX_KEY} characters. {RESAVE}"
            )
        if isinstance(value, Tensor):
            tensors[path] = value
            if value.ndim > 1 and not _ANCHORS.fullmatch(path):  # it takes a kernel to be a model
                entries.append(entry)
        elif value is not None:
            modules[path] = value
    return _Contents(tensors, modules, list(dict.fromkeys(entries)))


def _walk(thing: Any, path: str = "", model: str | None = None, depth: int = 0) -> Iterator[_Item]:
    """Yield everything in a pickle. `model` is the path of the outermost module around `thing`.

    A tensor's entry is that module, or else the dictionary that holds the tensor.
    """
    if is_module(thing):
        model = path if model is None else model
        yield _Item(model, path, thing)
        children = _module_children(thing)
    elif depth > MAX_WRAPPER_DEPTH:
        return
    else:
        children = attributes(thing)
    for name, child in dict.items(children):  # a pickle can give a dict another `items`
        yield _Item("", path, None)  # so that the limits count everything
        if not name or not isinstance(name, str):  # an optimiser's state is keyed by numbers
            continue
        child_path = f"{path}.{name}" if path else name
        if isinstance(child, Tensor):
            yield _Item(path if model is None else model, child_path, child)
        elif isinstance(child, dict | StandIn):
            yield from _walk(child, child_path, model, depth + 1)


def _module_children(module: StandIn) -> dict[Any, Any]:
    """Return the parameters, buffers and submodules that the module's state_dict() would visit."""
    state = attributes(module)
    non_persistent = state.get(NON_PERSISTENT_BUFFERS)
    if not isinstance(non_persistent, set):
        non_persistent = set()
    children = {}
    for group in PART_TABLES:
        hidden = non_persistent if group == BUFFERS_TABLE else ()
        for name, child in dict.items(attributes(state.get(group))):
            if name not in hidden:
                children[name] = child
    return children


def _likeliest_entry(file: Path, entries: list[str]) -> str:
    """Return the only moving average, or else the only entry with a usual name, or the only one."""
    if not entries:
        raise BadInput(f"{file}: expected a model's tensors, found none. {RESAVE}")
    averages = [entry for entry in entries if is_moving_average(entry)]
    usual = [entry for entry in entries if _USUAL_ENTRY.fullmatch(entry)]
    for candidates in (averages, usual, entries):
        if len(candidates) == 1:
            return candidates[0]
    raise BadInput(f"{file} holds several models: {listed(entries)}. Choose one with --entry.")


def _keys_under(prefix: str, paths: Iterable[str]) -> dict[str, str]:
    """Return what follows the prefix in each path that has it, by its `plain_key`."""
    keys = [path[len(prefix) :] for path in paths if f"{path}.".startswith(prefix)]
    return {plain_key(key): key for key in keys}


def _entry_notes(chosen: str, entries: list[str]) -> list[str]:
    if not chosen:
        return []
    note = f"Read the entry '{chosen}'"
    if is_moving_average(chosen):
        note += " (the EMA weights)"
    if others := [entry for entry in entries if not chosen.startswith(entry)]:
        note += f"; --entry can choose {listed(others)}"
    return [f"{note}."]


def _type_notes(tensors: dict[str, Tensor]) -> list[str]:
    types = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    others = sorted(str(dtype).removeprefix("torch.") for dtype in types - {torch.float32})
    return [f"Converted {listed(others)} to float32."] if others else []
