"""Find the mean and the deviation that a model records of its own preprocessing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.checkpoint.unpickle import attributes, small_array
from harness.sources.source import Source

PRETRAINING_RECORD = "pretrained_cfg"  # timm's attribute


@dataclass(frozen=True)
class RecordedScaling:
    attribute: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: int | None  # of the training that it describes, if it says

    @property
    def rescales(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def options(self) -> str:
        """The command-line options that state this scaling."""
        return f"--mean {_as_text(self.mean)} --std {_as_text(self.std)}"

    def __str__(self) -> str:
        values = f"the mean {_as_text(self.mean)} and the deviation {_as_text(self.std)}"
        return f"{values} of the model's `{self.attribute}`"


def recorded_scaling(source: Source) -> RecordedScaling | None:
    """Return the record in the user's module, or else in the pickled model, if there is one."""
    pickled = [source.checkpoint.modules.get("")] if source.checkpoint else []
    return scaling_in([*source.whole_modules, *pickled], source.net.shape[0])


def scaling_in(modules: list[object], channels: int) -> RecordedScaling | None:
    """Return the first record in these modules that has a value for each channel."""
    for module in modules:
        for attribute, record in _records(_state(module)):
            mean = small_array(record.get("mean"), channels)
            std = small_array(record.get("std"), channels)
            if mean is not None and std is not None and mean.size == std.size == channels:
                return RecordedScaling(attribute, _floats(mean), _floats(std), _classes(record))
    return None


def _classes(record: dict[Any, Any]) -> int | None:
    count = record.get("num_classes")
    return count if isinstance(count, int) else None


def _as_text(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.ravel().tolist())


def _records(state: dict[Any, Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield timm's dictionary, and each step of the Compose that ultralytics attaches."""
    yield PRETRAINING_RECORD, attributes(state.get(PRETRAINING_RECORD))
    steps = _state(state.get("transforms")).get("transforms")
    for step in steps if isinstance(steps, list) else ():
        yield "transforms", _state(step)


def _state(thing: object) -> dict[Any, Any]:
    """Return the attributes of a pickled object, or of a real one."""
    return attributes(thing) or getattr(thing, "__dict__", {})
