"""Turn the stand-ins of a pickled model into modules. The file supplies data, and nothing else."""

import argparse
import inspect
import sys
from collections import OrderedDict
from enum import Enum
from types import MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from harness import torch_private
from harness.checkpoint.load import MAX_ITEMS, Checkpoint
from harness.checkpoint.rebuild.code import Code
from harness.checkpoint.rebuild.refusal import USE_A_FACTORY, CannotRebuild, Withheld
from harness.checkpoint.rebuild.updates import update
from harness.checkpoint.unpickle import StandIn, attributes, is_module, numpy_value

MAX_NESTING = 100  # of modules and containers together, well inside Python's recursion limit
# A view, such as a broadcast grid, has more values than the file stores, and its copy holds them
# all. This many are 256 MiB: far more than any grid, and too few to exhaust the memory.
MAX_UNSTORED_VALUES = 1 << 26

_PLAIN_TYPES = (NoneType, bool, int, float, complex, str, bytes, torch.Size, torch.dtype)
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MADE_OF_INTEGERS = {"builtins.range": range, "builtins.slice": slice}
# What `fuse()` puts in the place of `forward`: in ultralytics and YOLOv5, and in YOLOv7.
_FUSED_FORWARDS = ("forward_fuse", "fuseforward")
_DATA_PARALLEL = "torch.nn.parallel.data_parallel.DataParallel"


def rebuild(checkpoint: Checkpoint, code: Code) -> nn.Module:
    """Return the checkpoint's pickled model, in float32 and in eval mode. It has to hold one."""
    try:
        module = _Builder(checkpoint, code).value(checkpoint.modules[""], place="model", depth=0)
        if type(module).forward is nn.Module.forward:
            raise CannotRebuild(f"a {type(module).__name__} has no forward. {USE_A_FACTORY}")
    except CannotRebuild as error:
        raise CannotRebuild(f"{checkpoint.path}: cannot rebuild its model: {error}") from None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CannotRebuild(
            f"{checkpoint.path}: its pickled model is damaged ({error}). {USE_A_FACTORY}"
        ) from None
    return module


class _Builder:
    """Copies what was unpickled, within limits on the items, their nesting and their values."""

    def __init__(self, checkpoint: Checkpoint, code: Code) -> None:
        self.file = checkpoint.path
        self.code = code
        self.built: dict[int, Any] = {}  # by id, so that what was shared stays shared
        self.items_left = MAX_ITEMS
        self.values_left = self.file.stat().st_size + MAX_UNSTORED_VALUES

    def value(self, thing: Any, place: str, depth: int) -> Any:
        """Return a copy with only data and vetted modules. `place` is its path, for messages."""
        self.items_left -= 1
        if self.items_left < 0 or depth > MAX_NESTING:
            raise CannotRebuild(
                f"it is past the limit of {MAX_ITEMS:,} items, {MAX_NESTING} deep. {USE_A_FACTORY}"
            )
        if type(thing) in _PLAIN_TYPES:
            return thing
        if id(thing) not in self.built:
            self.built[id(thing)] = self._new_value(thing, place, depth + 1)
        return self.built[id(thing)]

    def _new_value(self, thing: Any, place: str, depth: int) -> Any:
        """Rebuild one pickled value. Anything but data, tensors and modules is withheld."""
        if isinstance(thing, Tensor):
            return self._tensor(thing, place)
        if isinstance(thing, torch.device):
            return torch.device("cpu")
        if type(thing) in (list, tuple, set):
            return type(thing)(self.value(item, place, depth) for item in thing)
        if type(thing) in (dict, OrderedDict):
            return type(thing)(
                (self.value(key, place, depth), self.value(item, place, depth))
                for key, item in dict.items(thing)  # a pickle can give it another `items`
            )
        if is_module(thing) and thing.pickled_as == _DATA_PARALLEL:
            children = attributes(thing)[torch_private.CHILDREN_TABLE]
            return self.value(children["module"], place, depth)
        if is_module(thing):
            return self._module(thing, place, depth)
        if isinstance(thing, StandIn) and thing.pickled_as in _NAMESPACES:
            return argparse.Namespace(**self.value(attributes(thing), place, depth))
        if isinstance(thing, StandIn) and (data := _as_data(thing)) is not None:
            return data
        name = getattr(thing, "pickled_as", "an object")
        return Withheld(
            f"{self.file}: the model uses {place}, which holds {name} and not data. Nothing that a "
            f"checkpoint names is called. {USE_A_FACTORY}"
        )

    def _tensor(self, tensor: Tensor, place: str) -> Tensor:
        """Return a plain copy of a dense tensor, in float32 if it holds floats."""
        plain = Tensor.detach(tensor)  # without the attributes and hooks that the file gave it
        if plain.layout != torch.strided or plain.is_meta or plain.is_quantized or plain.is_nested:
            raise CannotRebuild(f"{place} is no dense tensor. Save the model before quantising it.")
        self.values_left -= plain.numel()
        if self.values_left < 0:
            raise CannotRebuild(f"{place} has far more values than the file. {USE_A_FACTORY}")
        dtype = torch.float32 if plain.is_floating_point() else plain.dtype
        copy = plain.to(dtype, copy=True)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(copy, requires_grad=tensor.requires_grad)
        return copy

    def _module(self, pickled: StandIn, place: str, depth: int) -> nn.Module:
        """Make an instance of the vetted class without calling its `__init__`, and fill it."""
        state = dict(dict.items(attributes(pickled)))
        if torch_private.has_forward_hooks(state):
            raise CannotRebuild(
                f"{place} has a forward hook, which is a function. Remove it before saving. Or: "
                f"{USE_A_FACTORY}"
            )
        module = object.__new__(self.code.module_class(pickled.pickled_as))
        nn.Module.__init__(module)  # torch's empty bookkeeping, which the file does not replace
        module.training = False
        self.built[id(pickled)] = module  # before its parts, which may point back at it
        self._register_parts(module, state, place, depth)
        for name, thing in state.items():
            if name == "forward" and (fused := _fused_forward(pickled, thing)):
                vars(module)[name] = MethodType(getattr(type(module), fused), module)
            elif name not in vars(module):
                _require_free_name(module, name, thing, place)
                vars(module)[name] = self.value(thing, f"{place}.{name}", depth)
        update(module)
        return module

    def _register_parts(
        self, module: nn.Module, state: dict[str, Any], place: str, depth: int
    ) -> None:
        """Give the module its parameters, buffers and children."""
        for table, kind in torch_private.PART_TABLES.items():
            for name, thing in dict.items(attributes(state.get(table))):
                if not isinstance(name, str) or not name:
                    raise CannotRebuild(f"{place} has a part without a name. {USE_A_FACTORY}")
                part = self.value(thing, f"{place}.{name}", depth)
                if part is not None and not isinstance(part, kind):
                    raise CannotRebuild(f"{place}.{name} is no {kind.__name__}. {USE_A_FACTORY}")
                torch_private.set_part(module, table, name, part)
        torch_private.restore_non_persistent(module, state)


def _require_free_name(module: nn.Module, name: str, thing: object, place: str) -> None:
    """Refuse an attribute that would hide a method of the same name."""
    if name == "type" and isinstance(thing, str):  # every YOLO notes its layers' classes there
        return
    hidden = inspect.getattr_static(type(module), name, None)
    if inspect.isroutine(hidden) or hasattr(nn.Module, name) or name.startswith("__"):
        raise CannotRebuild(f"{place} replaces its class's own {name}. {USE_A_FACTORY}")


def _fused_forward(pickled: StandIn, thing: object) -> str | None:
    """Return which of `_FUSED_FORWARDS` the thing is, if it is that method of this module.

    A bound method is pickled as getattr(module, name). The result is our string, not the file's.
    """
    if not isinstance(thing, StandIn) or thing.pickled_as != "builtins.getattr":
        return None
    for name in _FUSED_FORWARDS:
        if thing.args == (pickled, name):
            return name
    return None


def _as_data(thing: StandIn) -> object:
    """Return data that pickle stores as a call, without making that call. Otherwise None."""
    is_of_integers = all(type(argument) in (int, NoneType) for argument in thing.args)
    if thing.pickled_as in _MADE_OF_INTEGERS and is_of_integers:
        return _MADE_OF_INTEGERS[thing.pickled_as](*thing.args)
    if thing.pickled_as.startswith("numpy."):
        return numpy_value(thing)
    return _enum_member(thing)


def _enum_member(thing: StandIn) -> Enum | None:
    """Return the member of an enum that the thing stands for, if any.

    Nothing is imported for it: code that compares with a member has imported its class.
    """
    module_name, _, class_name = thing.pickled_as.rpartition(".")
    module_contents = getattr(sys.modules.get(module_name), "__dict__", {})
    found = module_contents.get(class_name)
    if not isinstance(found, type) or not issubclass(found, Enum):
        return None
    if len(thing.args) != 1 or type(thing.args[0]) not in _PLAIN_TYPES:
        return None
    for member in found:
        if member.value == thing.args[0]:
            return member
    return None
