"""Tell a plain layer from a class that could turn a file's data into actions."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

# Wrappers that train, download or load other files take over these. Layers leave them to torch.
_SPECIAL_METHODS = ("__call__", "__getattr__", "__getattribute__", "__del__")
_METHODS_THAT_RUN = ("forward", "train", "eval", "_apply")
_ACTING_ON_TEXT = frozenset({"eval", "exec", "subprocess", "requests"})


def objection(found: type[nn.Module]) -> str:
    """Why this class is not filled with a stranger's data. Empty if nothing speaks against it."""
    for name in _SPECIAL_METHODS:
        if _own_definitions(found, name):
            return f"it defines {name}"
    for function in _reachable(found):
        if used := _ACTING_ON_TEXT & _global_names(function.__code__):
            return f"{function.__qualname__} uses {min(used)}"
    return ""


def mentioned_names(found: type[nn.Module]) -> set[str]:
    """The attributes that any method of the class or of its bases sets or reads."""
    members = (member for owner in found.__mro__ for member in vars(owner).values())
    functions = filter(None, map(_plain_function, members))
    codes = [code for function in functions for code in _with_nested(function.__code__)]
    texts = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
    return texts.union(*(code.co_names for code in codes))


def _own_definitions(found: type, name: str) -> list[object]:
    """In the class and its bases, short of torch's."""
    owners = (owner for owner in found.__mro__ if owner is not object and not _is_torchs(owner))
    return [vars(owner)[name] for owner in owners if name in vars(owner)]


def _is_torchs(thing: object) -> bool:
    return str(thing.__module__).partition(".")[0] == "torch"


def _reachable(found: type) -> Iterator[FunctionType]:
    """The methods that we run, and each method or function that those mention, and so on."""
    waiting = [method for name in _METHODS_THAT_RUN for method in _own_definitions(found, name)]
    seen: set[FunctionType] = set()
    while waiting:
        function = _plain_function(waiting.pop())
        if not function or function in seen or _is_torchs(function):
            continue
        seen.add(function)
        yield function
        for code in _with_nested(function.__code__):
            for name in code.co_names:
                waiting += _own_definitions(found, name)
        waiting += map(function.__globals__.get, _global_names(function.__code__))


def _plain_function(thing: object) -> FunctionType | None:
    if isinstance(thing, property):
        thing = thing.fget
    if isinstance(thing, FunctionType | staticmethod | classmethod):
        thing = inspect.unwrap(thing)  # type: ignore[arg-type]
    return thing if isinstance(thing, FunctionType) else None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Comprehensions and inner functions have code of their own."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _global_names(code: CodeType) -> set[str]:
    """Without the names of attributes, so that `self.eval()` is not taken for the builtin."""
    return {
        instruction.argval
        for part in _with_nested(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in ("LOAD_GLOBAL", "IMPORT_NAME")
    }
