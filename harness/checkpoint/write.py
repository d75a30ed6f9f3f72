"""Write a checkpoint, with a mark by which a later run knows that it may replace the file."""

import copyreg
import json
import os
import pickle
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.unpickle import StandIn
from harness.files import StrPath, atomic, write_bytes
from harness.formats.sniff import OUR_MARK

_LENGTH_BYTES = 2  # a zip file ends with the length of its comment, and then the comment


def write_safetensors(path: StrPath, state: dict[str, Tensor], entries: dict[Any, Any]) -> None:
    """Of `entries`, the format can keep those that are a number, a text or None."""
    from safetensors.torch import save

    simple = {
        key: value
        for key, value in entries.items()
        if isinstance(key, str) and isinstance(value, int | float | str | None)
    }
    write_bytes(path, save(state, {OUR_MARK: json.dumps(simple)}))


def write_pickle(path: StrPath, root: object) -> None:
    """As torch.save does. A stand-in is written as the object that it stands for."""
    pickling = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    with atomic(path) as file:
        try:
            torch.save(root, file, pickling)
        except RuntimeError as error:  # how its zip writer reports a failed write
            raise error.__context__ or error from None
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        file.write(len(OUR_MARK).to_bytes(_LENGTH_BYTES, "little") + OUR_MARK.encode())


class _Pickler(pickle._Pickler):
    """Python's own, since the one in C imports every class that it names."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, StandIn):
            state = getattr(thing, "state", None)
            return *_construction(thing, was_called="args" in vars(thing)), state
        if type(thing) is OrderedDict and hasattr(thing, "made_from"):  # such as an EasyDict
            state = {key: value for key, value in vars(thing).items() if key != "made_from"}
            _, args = thing.made_from
            return *_construction(thing, bool(args)), state or None, None, iter(dict.items(thing))
        return NotImplemented

    def save_reduce(self, *parts: Any, obj: Any = None) -> None:
        # Pickle would refuse to write a dict as an instance of another class.
        is_disguised = type(obj) is OrderedDict and hasattr(obj, "made_from")
        super().save_reduce(*parts, obj=None if is_disguised else obj)  # type: ignore[misc]

    def save_global(self, thing: Any, name: str | None = None) -> None:
        if not isinstance(thing, type) or not issubclass(thing, StandIn):
            super().save_global(thing, name)  # type: ignore[misc]
            return
        module, _, own_name = thing.pickled_as.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{own_name}\n".encode())  # type: ignore[attr-defined]
        self.memoize(thing)  # type: ignore[attr-defined]


def _construction(thing: Any, was_called: bool) -> tuple[Any, tuple[Any, ...]]:
    """A pickle either calls a class, or makes an instance without running its __init__."""
    kind, args = thing.made_from
    if was_called:
        return kind, args
    return copyreg.__newobj__, (kind, *args)  # type: ignore[attr-defined]
