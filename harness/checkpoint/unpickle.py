"""Open a checkpoint file without running any of its code."""

import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from harness.errors import BadInput
from harness.formats.sniff import is_safetensors

MAX_CLASSES = 300
RESAVE = (
    "If it is a whole checkpoint, load it where its code is installed, and save it again with "
    "torch.save(model.state_dict(), 'model.pth')."
)


class StandIn:
    """Takes the place of a class or function that a pickle names. It only keeps the state."""

    def __new__(cls, *args: object) -> Any:
        # Torch's loader fills only plain dicts with items.
        is_dict = re.fullmatch(r"(?!Module|Parameter)\w*[dD]ict", cls.__name__)
        return OrderedDict() if is_dict else super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        self.state = state


def attributes(thing: object) -> dict[Any, Any]:
    state = getattr(thing, "state", None) if isinstance(thing, StandIn) else thing
    return state if isinstance(state, dict) else {}


def is_mapped(path: Path) -> bool:
    """Only torch's zip format can be mapped into memory."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4" and not is_safetensors(path)


def unpickle(path: Path) -> object:
    try:
        if is_safetensors(path):
            from safetensors.torch import load_file

            return dict(sorted(load_file(path).items()))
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
                torch.serialization.safe_globals(stand_ins),
                warnings.catch_warnings(action="ignore"),
            ):
                return torch.load(path, "cpu", weights_only=True, mmap=is_mapped(path))
        except pickle.UnpicklingError as error:
            refused = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if not refused or len(stand_ins) == MAX_CLASSES:
                raise
            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            stand_ins.append((type(name.rpartition(".")[2], (StandIn,), {}), name))
