"""Find the model among whatever else a checkpoint holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.checkpoint.settings import describing_the_run, settings_in
from harness.checkpoint.unpickle import RESAVE, StandIn, attributes, is_module, unpickle
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath, existing

MAX_ITEMS = 1_000_000
MAX_DEPTH = 40
MAX_KEY = 1000  # characters
MAX_TEXT = 1 << 24  # characters in all class names; a pickle can repeat a long one for free
NAME_KEYS = (
    "names",
    "class_names",
    "classes",
    "CLASSES",
    "class_to_idx",
    "idx_to_class",
    "id2label",
)
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_MODEL = re.compile(r"(.*\.)?(model|state_dict|model_state(_dict)?|net|weights)")
_EMA = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)
_ANCHORS = re.compile(r"(.*\.)?anchors?(_\w+)?")
_BOOKKEEPING = re.compile(r"(.*\.)?(num_batches_tracked|total_ops|total_params|n_averaged)")


@dataclass
class Checkpoint:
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
        holders = [attributes(self.modules.get("")), *describing_the_run(self.settings)]
        lists = (name_list(holder.get(key)) for holder in holders for key in NAME_KEYS)
        return next(filter(None, lists), [])

    @property
    def settings(self) -> dict[str, dict[Any, Any]]:
        return settings_in(self.top)

    def array(self, key: str) -> np.ndarray:
        tensor = self.tensors[key]
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            raise BadInput(
                f"{self.path}: expected dense floats in {key}, found {tensor.dtype}, "
                f"{tensor.layout} on {tensor.device}. Save the model before it is quantised."
            )
        return tensor.detach().float().contiguous().numpy()


def name_list(names: object) -> list[str]:
    """Class names, which models keep as a list or by number. Empty for anything else."""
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


def is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(key))


def plain_key(key: str) -> str:
    """Without what DataParallel and torch.compile add."""
    return _WRAPPERS.sub("", f"{key}.")[:-1]


def load_checkpoint(path: StrPath, entry: str | None = None) -> Checkpoint:
    file = existing(path, "a checkpoint")
    root = unpickle(file)
    tensors: dict[str, Tensor] = {}
    modules: dict[str, StandIn] = {}
    entries: dict[str, None] = {}
    for count, (owner, key, thing) in enumerate(_walk(root, "", None, 0)):
        if count > MAX_ITEMS or len(key) > MAX_KEY or key.count(".") >= MAX_DEPTH:
            raise BadInput(
                f"{file}: past the limit of {MAX_ITEMS:,} items, {MAX_DEPTH} deep, with keys of "
                f"{MAX_KEY} characters. {RESAVE}"
            )
        if isinstance(thing, Tensor):
            tensors[key] = thing
            if thing.ndim > 1 and not _ANCHORS.fullmatch(key):  # anchors alone make no model
                entries[owner] = None
        elif thing is not None:
            modules[key] = thing
    chosen = _choose(file, list(entries)) if entry is None else entry.strip(".")
    prefix = f"{chosen}." if chosen else ""

    def inside(found: dict[str, Any]) -> dict[str, str]:
        keys = (key[len(prefix) :] for key in found if f"{key}.".startswith(prefix))
        return {plain_key(key): key for key in keys}

    spelling = inside(tensors)
    if not spelling or "" in spelling:
        raise BadInput(
            f"{file}: no model under {chosen!r}. Give --entry from {listed([*entries])}."
        )
    checkpoint = Checkpoint(
        file,
        chosen,
        {key: tensors[prefix + raw] for key, raw in spelling.items()},
        spelling,
        {key: modules[(prefix + raw).rstrip(".")] for key, raw in inside(modules).items()},
        root if isinstance(root, dict) else {},
    )
    if chosen:
        others = [name for name in entries if name != chosen and not chosen.startswith(name)]
        more = f"; --entry can choose {listed(others)}" if others else ""
        kind = " (the EMA weights)" if _EMA.search(chosen) else ""
        checkpoint.notes.append(f"Read the entry '{chosen}'{kind}{more}.")
    types = {t.dtype for t in checkpoint.tensors.values() if t.is_floating_point()}
    if other_types := sorted(str(t).removeprefix("torch.") for t in types - {torch.float32}):
        checkpoint.notes.append(f"Converted {listed(other_types)} to float32.")
    return checkpoint


def tensors_by_path(root: object) -> dict[str, Tensor]:
    """Those of every entry."""
    return {key: thing for _, key, thing in _walk(root, "", None, 0) if isinstance(thing, Tensor)}


def is_average(entry: str) -> bool:
    return bool(_EMA.search(entry))


def _walk(thing: Any, key: str, model: str | None, depth: int) -> Iterator[tuple[str, str, Any]]:
    """Each tensor and module, with the entry that it belongs to and its dotted path."""
    items = attributes(thing)
    if is_module(thing):
        model = key if model is None else model
        yield model, key, thing
        hidden = items.get("_non_persistent_buffers_set")
        items = {
            name: value
            for part in ("_parameters", "_buffers", "_modules")
            for name, value in dict.items(attributes(items.get(part)))
            if part != "_buffers" or not isinstance(hidden, set) or name not in hidden
        }
    elif depth > 4:  # past any wrapper that is in use
        return
    for name, value in dict.items(items):  # a pickle can give a dict another `items`
        yield "", key, None  # so that the limits count everything
        if name and isinstance(name, str):  # an optimiser's state is keyed by numbers
            path = f"{key}.{name}" if key else name
            if isinstance(value, Tensor):
                yield key if model is None else model, path, value
            elif isinstance(value, dict | StandIn):
                yield from _walk(value, path, model, depth + 1)


def _choose(file: Path, entries: list[str]) -> str:
    if not entries:
        raise BadInput(f"{file}: expected a model's tensors, found none. {RESAVE}")
    averaged = [entry for entry in entries if _EMA.search(entry)]
    for preferred in (averaged, list(filter(_MODEL.fullmatch, entries)), entries):
        if len(preferred) == 1:
            return preferred[0]
    raise BadInput(f"{file} holds several models: {listed(entries)}. Choose one with --entry.")
