"""Tell a plain layer from a class that could turn a file's data into actions."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

from harness.torch_private import CONVERSION_METHOD

# Wrappers that train, download or load other files take over these. Layers leave them to torch.
_SPECIAL_METHODS = ("__call__", "__getattr__", "__getattribute__", "__del__")
# The methods that the harness calls on a model, directly or through torch.
_METHODS_THAT_RUN = ("forward", "train", "eval", CONVERSION_METHOD)
# The global names through which a string from the file could become code, a command or a request.
_ACTING_ON_TEXT = frozenset({"eval", "exec", "subprocess", "requests"})


def objection(found: type[nn.Module]) -> str:
    """Return why this class must not get a stranger's data, or "" if there is no reason."""
    for name in _SPECIAL_METHODS:
        if _own_definitions(found, name):
            return f"it defines {name}"
    for function in _reachable(found):
        if used := _ACTING_ON_TEXT & _global_names(function.__code__):
            return f"{function.__qualname__} uses {min(used)}"
    return ""


def mentioned_names(found: type[nn.Module]) -> set[str]:
    """Return the attributes that any method of the class or of its bases may set or read."""
    names: set[str] = set()
    for method in _methods(found):
        for code in _with_nested(method.__code__):
            names.update(code.co_names)
            # A string may be a name too, as in `getattr(self, "head")`.
            names.update(constant for constant in code.co_consts if isinstance(constant, str))
    return names


def top_package(dotted_name: str) -> str:
    return dotted_name.partition(".")[0]


def _methods(found: type) -> Iterator[FunctionType]:
    for owner in found.__mro__:
        for member in vars(owner).values():
            if method := _plain_function(member):
                yield method


def _own_definitions(found: type, name: str) -> list[object]:
    """Return what the class and its bases, apart from torch's, define under this name."""
    owners = (owner for owner in found.__mro__ if owner is not object and not _is_from_torch(owner))
    return [vars(owner)[name] for owner in owners if name in vars(owner)]


def _is_from_torch(thing: object) -> bool:
    return top_package(str(thing.__module__)) == "torch"


def _reachable(found: type) -> Iterator[FunctionType]:
    """Yield the methods that we run, and each method or function that those mention, and so on."""
    waiting = [method for name in _METHODS_THAT_RUN for method in _own_definitions(found, name)]
    seen: set[FunctionType] = set()
    while waiting:
        function = _plain_function(waiting.pop())
        if not function or function in seen or _is_from_torch(function):
            continue
        seen.add(function)
        yield function
        for code in _with_nested(function.__code__):
            for name in code.co_names:
                waiting += _own_definitions(found, name)
        waiting += map(function.__globals__.get, _global_names(function.__code__))


def _plain_function(thing: object) -> FunctionType | None:
    """Return the Python function inside a method, a property or a decorator, if there is one."""
    if isinstance(thing, property):
        thing = thing.fget
    if isinstance(thing, FunctionType | staticmethod | classmethod):
        thing = inspect.unwrap(thing)  # type: ignore[arg-type]
    return thing if isinstance(thing, FunctionType) else None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _global_names(code: CodeType) -> set[str]:
    """Return the globals that the code reads and the modules that it imports.

    Attributes are left out, so that `self.eval()` is not taken for the builtin.
    """
    return {
        instruction.argval
        for part in _with_nested(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in ("LOAD_GLOBAL", "IMPORT_NAME")
    }
