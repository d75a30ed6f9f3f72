"""A change to a module is made whole and reported, or else undone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.console import listed, say
from harness.formats.layer import dims
from harness.surgery.metadata import ATTRIBUTES
from harness.torch_private import EDITED_TABLES


@contextmanager
def editing(module: nn.Module) -> Iterator[list[str]]:
    """Undo the block's changes to the module if it raises, and otherwise report them.

    It yields a list for remarks. They go to standard error, followed by all that has changed.
    """
    before = _Snapshot(module)
    remarks: list[str] = []
    try:
        yield remarks
    except BaseException:
        before.restore()
        raise
    lines = [*remarks, *(f"  {change}" for change in before.changes())]
    say("\n".join(lines))


class _Snapshot:
    """A module's parts and attributes at one moment. It refers to the tensors, and copies none."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parts = dict(module.named_modules())
        self.tensors = _tensors(module)
        self.attributes = {path: dict(vars(part)) for path, part in self.parts.items()}
        registries = [
            vars(part).get(name) for part in self.parts.values() for name in EDITED_TABLES
        ]
        self.registries = [(own, dict(own)) for own in registries if isinstance(own, dict)]

    def restore(self) -> None:
        attributes = [(vars(part), self.attributes[path]) for path, part in self.parts.items()]
        for current, saved in [*attributes, *self.registries]:
            current.clear()
            current.update(saved)

    def changes(self) -> Iterator[str]:
        """Yield a line for each module, attribute and tensor that has changed since."""
        yield from self._changed_modules()
        yield from self._changed_tensors()

    def _changed_modules(self) -> Iterator[str]:
        for path, part in self.module.named_modules():
            old = self.parts.get(path)
            if old is not None and part is old:
                yield from self._changed_attributes(path, part)
            elif old is None:
                yield f"{path}: added {_summary(part)}"
            elif _summary(old) != _summary(part) or list(part.parameters(recurse=False)):
                yield f"{path}: {_summary(old)} is now {_summary(part)}"

    def _changed_tensors(self) -> Iterator[str]:
        """Yield a line for each replaced tensor, in modules that were not replaced themselves."""
        parts = dict(self.module.named_modules())
        for key, tensor in _tensors(self.module).items():
            path = key.rpartition(".")[0]
            old_tensor = self.tensors.get(key, tensor)
            if parts[path] is self.parts.get(path) and tensor is not old_tensor:
                yield f"{key}: {dims(old_tensor.shape)} is now {dims(tensor.shape)}"

    def _changed_attributes(self, path: str, part: nn.Module) -> Iterator[str]:
        saved = self.attributes[path]
        for name in ATTRIBUTES:
            old = saved.get(name)
            new = vars(part).get(name)
            if new is not old and repr(new) != repr(old):
                yield f"{path}.{name}: {_describe_change(old, new)}".lstrip(".")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _summary(part: nn.Module) -> str:
    return f"{type(part).__name__}({part.extra_repr()})"


def _describe_change(old: Any, new: Any) -> str:
    if isinstance(new, int):
        return f"{old} is now {new}"
    if isinstance(new, dict) and isinstance(old, dict) and old.keys() == new.keys():
        return "new " + listed([key for key in new if repr(new[key]) != repr(old[key])])
    if isinstance(new, dict | list | tuple):
        return f"now [{listed(list(new.values() if isinstance(new, dict) else new))}]"
    return "reset"


def to_array(tensor: Tensor) -> np.ndarray:
    """Return the tensor's values in NumPy, in at least float32."""
    return tensor.detach().cpu().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()


def replace_tensor(owner: nn.Module, name: str, array: np.ndarray, trainable: bool) -> None:
    """Replace a parameter or a buffer with `array`, in the old one's type and on its device."""
    old = getattr(owner, name)
    new = torch.from_numpy(np.ascontiguousarray(array)).to(old)
    setattr(owner, name, nn.Parameter(new, trainable) if isinstance(old, nn.Parameter) else new)
