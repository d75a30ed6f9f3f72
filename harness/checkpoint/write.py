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
    """Write the tensors, and the entries that the format can keep: numbers, text and None."""
    from safetensors.torch import save

    simple = {
        key: value
        for key, value in entries.items()
        if isinstance(key, str) and isinstance(value, int | float | str | None)
    }
    write_bytes(path, save(state, {OUR_MARK: json.dumps(simple)}))


def write_pickle(path: StrPath, root: object) -> None:
    """Write as torch.save does, with each stand-in as the object that it stands for."""
    pickle_module = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    with atomic(path) as file:
        try:
            torch.save(root, file, pickle_module)
        except RuntimeError as error:  # how its zip writer reports a failed write
            raise error.__context__ or error from None
        # Replace the empty comment with our mark.
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        file.write(len(OUR_MARK).to_bytes(_LENGTH_BYTES, "little") + OUR_MARK.encode())


class _Pickler(pickle._Pickler):
    """Writes stand-ins under the names that they were read with.

    It extends the pickler that is written in Python, since the one in C imports every class.
    """

    def reducer_override(self, thing: Any) -> Any:
        """Return how to build a stand-in's object again, in the form of `__reduce__`."""
        if isinstance(thing, StandIn):
            function, args = _construction(thing, was_called="args" in vars(thing))
            return function, args, getattr(thing, "state", None)
        if _is_dict_stand_in(thing):
            _, read_args = thing.made_from
            function, args = _construction(thing, was_called=bool(read_args))
            state = {key: value for key, value in vars(thing).items() if key != "made_from"}
            list_items = None
            return function, args, state or None, list_items, iter(dict.items(thing))
        return NotImplemented

    def save_reduce(self, *parts: Any, obj: Any = None) -> None:
        if _is_dict_stand_in(obj):
            obj = None  # or pickle would refuse to write a dict as an instance of another class
        super().save_reduce(*parts, obj=obj)  # type: ignore[misc]

    def save_global(self, thing: Any, name: str | None = None) -> None:
        if not isinstance(thing, type) or not issubclass(thing, StandIn):
            super().save_global(thing, name)  # type: ignore[misc]
            return
        module, _, own_name = thing.pickled_as.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{own_name}\n".encode())  # type: ignore[attr-defined]
        self.memoize(thing)  # type: ignore[attr-defined]


def _is_dict_stand_in(thing: object) -> bool:
    """Say whether it is the OrderedDict that stands in for a class such as EasyDict."""
    return type(thing) is OrderedDict and hasattr(thing, "made_from")


def _construction(thing: Any, was_called: bool) -> tuple[Any, tuple[Any, ...]]:
    """Return the function and arguments that make the object.

    A pickle either calls a class, or makes an instance without running its __init__.
    """
    kind, args = thing.made_from
    if was_called:
        return kind, args
    return copyreg.__newobj__, (kind, *args)  # type: ignore[attr-defined]
