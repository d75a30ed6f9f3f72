"""Open a checkpoint file without running any of its code."""

import os
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.errors import BadInput
from harness.formats.sniff import is_safetensors

MAX_CLASSES = 300
_NUMPY_NUMBERS = ("f2", "f4", "f8", "i2", "i4", "i8")  # as a pickled dtype names itself
_MOST_NESTING = 6  # of lists of numbers
RESAVE = (
    "If it is a whole checkpoint, load it where its code is installed, and save it again with "
    "torch.save(model.state_dict(), 'model.pth')."
)


class StandIn:
    """Takes the place of a class or function that a pickle names. It only keeps the state."""

    pickled_as = ""  # the full name that the file has for it
    args: tuple[Any, ...] = ()  # where the file asks for a call

    def __new__(cls, *args: object) -> Any:
        # Torch's loader fills only plain dicts with items.
        is_dict = re.fullmatch(r"(?!Module|Parameter|.*[pP]redict)\w*[dD]ict", cls.__name__)
        return OrderedDict() if is_dict else super().__new__(cls)

    def __init__(self, *args: object) -> None:
        self.args = args

    def __setstate__(self, state: object) -> None:
        self.state = state


def attributes(thing: object) -> dict[Any, Any]:
    state = getattr(thing, "state", None) if isinstance(thing, StandIn) else thing
    return state if isinstance(state, dict) else {}


def is_module(thing: object) -> bool:
    return isinstance(thing, StandIn) and "_modules" in attributes(thing)


def small_array(thing: object, most: int, depth: int = 0) -> np.ndarray | None:
    """A tensor, a NumPy array or nested lists as floats. None for anything else or larger."""
    if isinstance(thing, StandIn):
        thing = numpy_value(thing)
    if isinstance(thing, np.number):
        thing = thing.item()
    if isinstance(thing, int | float):
        return np.array(thing, float) if abs(thing) < 1e30 else None
    if isinstance(thing, torch.Tensor):
        is_dense = thing.layout == torch.strided and not (thing.is_meta or thing.is_nested)
        is_real = thing.is_floating_point() or thing.dtype in (torch.int32, torch.int64)
        if not (is_dense and is_real and 0 < thing.numel() <= most and thing.ndim <= _MOST_NESTING):
            return None
        return thing.detach().cpu().double().numpy()
    if isinstance(thing, np.ndarray):
        return thing.astype(float) if thing.dtype.kind in "fi" and 0 < thing.size <= most else None
    if not isinstance(thing, list | tuple) or not 0 < len(thing) <= most or depth == _MOST_NESTING:
        return None
    items = [small_array(item, most // len(thing), depth + 1) for item in thing]
    arrays = [item for item in items if item is not None]
    is_regular = len(arrays) == len(items) and len({array.shape for array in arrays}) == 1
    return np.stack(arrays) if is_regular else None


def numpy_value(thing: StandIn) -> np.ndarray | np.number | None:
    """Mirrors how NumPy unpickles an array or a scalar, for plain numbers only."""
    try:
        if thing.pickled_as.endswith(".scalar"):
            dtype, data = thing.args
            return _numpy_numbers(data, dtype)[0]
        _, shape, dtype, is_fortran, data = getattr(thing, "state", ())  # type: ignore[misc]
        return _numpy_numbers(data, dtype).reshape(shape, order="F" if is_fortran is True else "C")
    except (AttributeError, LookupError, TypeError, ValueError):  # the state of something else
        return None


def _numpy_numbers(data: bytes, dtype: Any) -> np.ndarray:
    if dtype.args[0] not in _NUMPY_NUMBERS or dtype.state[1] != "<":
        raise ValueError("not plain numbers")
    return np.frombuffer(data, f"<{dtype.args[0]}")


def _has_utf8_name(path: Path) -> bool:
    """Torch and safetensors can open no other file by its name."""
    name = os.fsencode(path)
    return name.decode("utf-8", "replace").encode() == name


def _may_be_mapped(path: Path) -> bool:
    """Only torch's zip format can be mapped into memory, and only by its name."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\3\4" and not is_safetensors(path)
    return is_zip and _has_utf8_name(path)


def unpickle(path: Path) -> object:
    try:
        if is_safetensors(path):
            from safetensors.torch import load, load_file

            tensors = load_file(path) if _has_utf8_name(path) else load(path.read_bytes())
            return dict(sorted(tensors.items()))
        return _restricted(path)
    except Exception as error:  # a broken pickle can raise anything
        reason = re.split(r"WeightsUnpickler error:", str(error))[-1].strip().split("\n")[0]
        reason = reason.split(". ")[0][:160] or type(error).__name__
        raise BadInput(
            f"{path}: expected a checkpoint that loads without running code, found one that does "
            f"not ({reason}). If it is cut off or no checkpoint, fetch it again. {RESAVE}"
        ) from None


def _restricted(path: Path) -> object:
    stand_ins: list[Any] = []
    while True:
        try:
            with (
                _allowing_only(stand_ins),
                warnings.catch_warnings(action="ignore"),
                path.open("rb") as file,
            ):
                mapped = _may_be_mapped(path)
                return torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            refused = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if not refused or len(stand_ins) == MAX_CLASSES:
                raise
            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            stand_in = type(name.rpartition(".")[2], (StandIn,), {"pickled_as": name})
            stand_ins.append((stand_in, name))


@contextmanager
def _allowing_only(stand_ins: list[Any]) -> Iterator[None]:
    """Torch would call any class that the caller or a library has registered as safe."""
    registered = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stand_ins):
            yield
    finally:
        torch.serialization.add_safe_globals(registered)
