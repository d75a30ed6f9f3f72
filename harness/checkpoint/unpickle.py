"""Open a checkpoint file without running any of its code.

Torch's restricted loader reads the file. Each class or function that it does not allow is replaced
by a `StandIn`, which records what the file says about the object and does nothing else.
"""

import os
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.errors import BadInput
from harness.formats.sniff import is_safetensors, kept_entries
from harness.torch_private import CHILDREN_TABLE

MAX_CLASSES = 300  # each costs another attempt to load the file
MAX_REASON = 160  # characters of torch's own error that ours quotes
_NUMPY_NUMBERS = ("f2", "f4", "f8", "i2", "i4", "i8")  # as a pickled dtype names itself
_MAX_NESTING = 6  # of lists of numbers
_MAX_NUMBER = 1e30  # a Python int can be too large for a float
_ZIP_START = b"PK\3\4"
# The names of dictionary classes such as EasyDict, but not ModuleDict, ParameterDict or Predict.
_DICT_CLASS = re.compile(r"(?!Module|Parameter|.*[pP]redict)\w*[dD]ict")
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
        is_dict = _DICT_CLASS.fullmatch(cls.__name__)
        made: Any = OrderedDict() if is_dict else super().__new__(cls)
        made.made_from = (cls, args)  # for writing it again
        return made

    def __init__(self, *args: object) -> None:
        self.args = args

    def __setstate__(self, state: object) -> None:
        self.state = state


def attributes(thing: object) -> dict[Any, Any]:
    """Return a stand-in's attributes, or a dictionary as it is. Anything else has none."""
    state = getattr(thing, "state", None) if isinstance(thing, StandIn) else thing
    return state if isinstance(state, dict) else {}


def is_module(thing: object) -> bool:
    """Say whether it stands in for an nn.Module."""
    return isinstance(thing, StandIn) and CHILDREN_TABLE in attributes(thing)


def small_array(thing: object, most: int, depth: int = 0) -> np.ndarray | None:
    """Return a number, a tensor, a NumPy array or nested lists as an array of floats.

    Anything else gives None, and so does anything empty or with more than `most` values.
    """
    if isinstance(thing, StandIn):
        thing = numpy_value(thing)
    if isinstance(thing, np.number):
        thing = thing.item()
    if isinstance(thing, int | float):
        return np.array(thing, float) if abs(thing) < _MAX_NUMBER else None
    if isinstance(thing, torch.Tensor):
        return _small_tensor(thing, most)
    if isinstance(thing, np.ndarray):
        return thing.astype(float) if thing.dtype.kind in "fi" and 0 < thing.size <= most else None
    if isinstance(thing, list | tuple):
        return _small_list(thing, most, depth)
    return None


def _small_tensor(tensor: torch.Tensor, most: int) -> np.ndarray | None:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    is_real = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
    if not (is_dense and is_real and 0 < tensor.numel() <= most and tensor.ndim <= _MAX_NESTING):
        return None
    return tensor.detach().cpu().double().numpy()


def _small_list(items: Sequence[object], most: int, depth: int) -> np.ndarray | None:
    if not 0 < len(items) <= most or depth == _MAX_NESTING:
        return None
    converted = [small_array(item, most // len(items), depth + 1) for item in items]
    arrays = [array for array in converted if array is not None]
    is_regular = len(arrays) == len(items) and len({array.shape for array in arrays}) == 1
    return np.stack(arrays) if is_regular else None


def numpy_value(thing: StandIn) -> np.ndarray | np.number | None:
    """Return the array or scalar that a stand-in holds, if it is of plain numbers.

    This mirrors how NumPy unpickles them.
    """
    try:
        if thing.pickled_as.endswith(".scalar"):
            dtype, data = thing.args
            return _numpy_numbers(data, dtype)[0]
        _, shape, dtype, is_fortran, data = getattr(thing, "state", ())  # type: ignore[misc]
        return _numpy_numbers(data, dtype).reshape(shape, order="F" if is_fortran is True else "C")
    except (AttributeError, LookupError, TypeError, ValueError):  # the state of something else
        return None


def _numpy_numbers(data: bytes, dtype: Any) -> np.ndarray:
    type_code = dtype.args[0]
    byte_order = dtype.state[1]
    if type_code not in _NUMPY_NUMBERS or byte_order != "<":
        raise ValueError("not plain numbers")
    return np.frombuffer(data, f"<{type_code}")


def _has_utf8_name(path: Path) -> bool:
    """Say whether torch and safetensors can open the file by its name."""
    name = os.fsencode(path)
    return name.decode("utf-8", "replace").encode() == name


def _may_be_mapped(path: Path) -> bool:
    """Say whether torch can map the file into memory, which takes its zip format and a name."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_START)) == _ZIP_START and not is_safetensors(path)
    return is_zip and _has_utf8_name(path)


def unpickle(path: Path) -> object:
    """Return what a torch or safetensors file holds, with stand-ins for its own classes."""
    try:
        return _load_safetensors(path) if is_safetensors(path) else _load_with_stand_ins(path)
    except Exception as error:  # a broken pickle can raise anything
        raise BadInput(
            f"{path}: expected a checkpoint that loads without running code, found one that does "
            f"not ({_reason(error)}). If it is cut off or no checkpoint, fetch it again. {RESAVE}"
        ) from None


def _reason(error: Exception) -> str:
    """Return the first sentence that names the fault. Torch's advice around it is not for us."""
    details = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    first_line = details.partition("\n")[0]
    first_sentence = first_line.partition(". ")[0]
    return first_sentence[:MAX_REASON] or type(error).__name__


def _load_safetensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load, load_file

    tensors = load_file(path) if _has_utf8_name(path) else load(path.read_bytes())
    return kept_entries(path) | dict(sorted(tensors.items()))


def _load_with_stand_ins(path: Path) -> object:
    """Load the file again and again, each time with a stand-in for the name that torch refused."""
    stand_ins: list[tuple[type, str]] = []
    while True:
        try:
            return _load_restricted(path, stand_ins)
        except pickle.UnpicklingError as error:
            refused = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if not refused or len(stand_ins) == MAX_CLASSES:
                raise
            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            stand_in = type(name.rpartition(".")[2], (StandIn,), {"pickled_as": name})
            stand_ins.append((stand_in, name))


def _load_restricted(path: Path, stand_ins: list[tuple[type, str]]) -> object:
    mapped = _may_be_mapped(path)
    with (
        _allowing_only(stand_ins),
        warnings.catch_warnings(action="ignore"),
        path.open("rb") as file,
    ):
        return torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)


@contextmanager
def _allowing_only(stand_ins: list[Any]) -> Iterator[None]:
    """Allow only these classes for now.

    Torch would otherwise call any class that the caller or a library has registered as safe.
    """
    registered = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stand_ins):
            yield
    finally:
        torch.serialization.add_safe_globals(registered)
