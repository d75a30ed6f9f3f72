"""Walk a pickled model's modules. A pickle holds their classes and settings, but no `forward`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from harness.checkpoint.load import Checkpoint, plain_key
from harness.checkpoint.unpickle import attributes
from harness.sources.source import Source
from harness.torch_private import CHILDREN_TABLE

Modules = dict[str, Any]  # a pickled model's, by their dotted paths. The whole model is at "".

_IDLE = ("Identity", "Dropout", "Dropout2d")  # these do nothing at inference
# Limits on what a damaged file can make us do. Real models are far inside them.
_MOST_NEIGHBOURS = 8  # modules that are looked at after a module
_MOST_NESTING = 8  # Sequentials that are opened, one inside the other
_LARGEST_SETTING = 1e6


def pickled_eps(checkpoint: Checkpoint, keys: dict[str, str]) -> float | None:
    """Return the epsilon of the pickled batch norm that has these keys, if it has a usable one."""
    variance_key = keys.get("variance", "")
    path = _prefix(checkpoint, variance_key) + parent(variance_key)
    eps = attributes(checkpoint.modules.get(path)).get("eps")
    return eps if isinstance(eps, float) and 0 < eps < 1 else None


def _prefix(checkpoint: Checkpoint, key: str) -> str:
    """Return what a trainer put before a key of the user's module, such as Lightning's `model.`."""
    if key in checkpoint.tensors:
        return ""
    for name in children(checkpoint.modules.get("")):
        if f"{name}.{key}" in checkpoint.tensors:
            return f"{name}."
    return ""


def module_prefix(source: Source) -> str:
    """Return the path of the user's module in the pickled model, with its dot. It may be empty."""
    keys = (params.key for params in source.params.values() if params.key)
    return _prefix(source.checkpoint, next(keys, "")) if source.checkpoint else ""


def own_modules(source: Source) -> dict[str, nn.Module]:
    """Return the parts of the user's module, under the paths that the checkpoint has for them."""
    if not source.binding:
        return {}
    prefix = module_prefix(source)
    parts = source.binding.model.module.named_modules(remove_duplicate=False)
    return {(prefix + plain_key(path)).rstrip("."): part for path, part in parts}


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def class_name(module: object) -> str:
    return type(module).__name__


def settings(module: object) -> dict[Any, Any]:
    """Return the attributes of a pickled module, or of a real one."""
    return vars(module) if isinstance(module, nn.Module) else attributes(module)


def height_and_width(setting: object) -> tuple[float, float] | None:
    """Read a setting such as a stride, where one number may stand for both. Else return None."""
    values = setting if isinstance(setting, tuple | list) else (setting, setting)
    if len(values) == 2 and all(map(_is_plausible_number, values)):
        return values[0], values[1]
    return None


def _is_plausible_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST_SETTING


def has_padding_modules(modules: Modules) -> bool:
    """Whether the model may pad with a module of its own, which no layer's `padding` shows."""
    return any("Pad" in class_name(module) for module in modules.values())


def children(module: object) -> dict[str, object]:
    found = attributes(settings(module).get(CHILDREN_TABLE))
    return {name: child for name, child in found.items() if isinstance(name, str)}


def _runs_in_order(module: object) -> bool:
    """Whether it is a Sequential, or a subclass with numbered parts as torchvision's blocks are."""
    if class_name(module) in ("ModuleList", "ModuleDict"):
        return False
    return class_name(module) == "Sequential" or all(map(str.isdigit, children(module)))


def following(modules: Modules, path: str) -> Iterator[object]:
    """Yield the modules that certainly run after this one, in order, as far as the tree shows."""
    while path and _runs_in_order(block := modules.get(parent(path))):
        parts = children(block)
        name = path.rpartition(".")[2]
        if name not in parts:
            return
        start = list(parts).index(name) + 1
        for part in list(parts.values())[start : start + _MOST_NEIGHBOURS]:
            first = _first_to_run(part)
            if class_name(first) not in _IDLE:
                yield first
            if first is not part:  # the rest of that Sequential comes next, and is not followed
                return
        if class_name(block) != "Sequential" or len(parts) > start + _MOST_NEIGHBOURS:
            return  # a subclass may do more in its forward, such as adding its input
        path = parent(path)


def _first_to_run(module: object) -> object:
    """Return the first module inside nested Sequentials, or any other module as it is."""
    for _ in range(_MOST_NESTING):
        if class_name(module) != "Sequential" or not children(module):
            break
        first = next(iter(children(module).values()))
        if class_name(first) in _IDLE:
            break
        module = first
    return module
