"""The parts of torch's private API that this package uses, each with why it is needed.

If a new torch breaks anything, look here first. ATen's own names for its operations, such
as `_softmax`, are not listed: they are in the tables of `tracing/lowering/`.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

# A pickled module is its `__dict__`, so reading one means knowing where torch keeps things.
CHILDREN_TABLE = "_modules"
BUFFERS_TABLE = "_buffers"
NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"  # those that a state dict leaves out
PART_TABLES: dict[str, type[Tensor] | type[nn.Module]] = {
    "_parameters": Tensor,
    BUFFERS_TABLE: Tensor,
    CHILDREN_TABLE: nn.Module,
}
_FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# The tables that surgery edits in place, and has to copy to undo an edit. It assigns to any other.
EDITED_TABLES = (*PART_TABLES, "_forward_hooks")

# What `torch.compile` calls the module that it wraps. The name gets into a state dict's keys.
COMPILED_CHILD = "_orig_mod"

# `cpu()` and `float()` call this method, so a class that overrides it gets to run its own code.
CONVERSION_METHOD = "_apply"


class DispatchMode(TorchDispatchMode):
    """While one is entered, its `__torch_dispatch__` is called for every ATen operation.

    torch documents the base class, but exports it only from a private module. Nothing public
    shows the operations of a forward pass while the model's own Python runs.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return all the arguments of a call to an ATen operator by name, with defaults filled in.

    Only the operator's schema has the names and the defaults.
    """
    named = {argument.name: argument.default_value for argument in operator._schema.arguments}
    positional = dict(zip(named, args, strict=False))
    return named | positional | dict(kwargs)


def returns_one_tensor(operator: Any) -> bool:
    """Return whether an ATen operator gives a bare tensor, and not a sequence that may hold one.

    Only its schema says so without running it.
    """
    returns = operator._schema.returns
    return len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped, or the module itself if it is not wrapped.

    The wrapper has no public way to give it back.
    """
    return getattr(module, COMPILED_CHILD, module)


def has_forward_hooks(pickled_state: Mapping[str, Any]) -> bool:
    """Return whether a pickled module had forward hooks. torch has no public way to list them."""
    return any(pickled_state.get(table) for table in _FORWARD_HOOK_TABLES)


def set_part(module: nn.Module, table: str, name: str, part: Tensor | nn.Module | None) -> None:
    """Put a parameter, buffer or child into one of the module's `PART_TABLES`, as unpickling does.

    The public `register_*` methods can be overridden, call global hooks, and refuse some names
    that a saved model may have.
    """
    vars(module)[table][name] = part


def restore_non_persistent(module: nn.Module, pickled_state: Mapping[str, Any]) -> None:
    """Mark the buffers that the pickled module left out of its state dict.

    The only public way is `register_buffer`, which `set_part` avoids.
    """
    unsaved: Collection[str] = pickled_state.get(NON_PERSISTENT_BUFFERS, ())
    module._non_persistent_buffers_set = {name for name in module._buffers if name in unsaved}


def drop_buffer(module: nn.Module, name: str) -> None:
    """Remove a buffer, if there is one. `delattr` would also remove any other kind of attribute."""
    module._buffers.pop(name, None)


def restored_print_options() -> AbstractContextManager[None]:
    """Undo, on leaving, any call of `torch.set_printoptions`, which has no public getter."""
    return torch._tensor_str.printoptions()
