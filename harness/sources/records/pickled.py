"""A pickled model's tree of modules. It records their classes and settings, but no `forward`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from harness.checkpoint.load import Checkpoint, plain_key
from harness.checkpoint.unpickle import attributes
from harness.sources.source import Source

_IDLE = ("Identity", "Dropout", "Dropout2d")  # at inference
MOST_NEIGHBOURS = 8  # that are looked at after a module


def pickled_eps(checkpoint: Checkpoint, keys: dict[str, str]) -> float | None:
    path = _prefix(checkpoint, keys.get("variance", "")) + parent(keys.get("variance", "?"))
    eps = attributes(checkpoint.modules.get(path)).get("eps")
    return eps if isinstance(eps, float) and 0 < eps < 1 else None


def _prefix(checkpoint: Checkpoint, key: str) -> str:
    """What a trainer put before a key of the user's module, as Lightning does with `model.`."""
    if key in checkpoint.tensors:
        return ""
    prefixes = (f"{name}." for name in children(checkpoint.modules.get("")))
    return next((prefix for prefix in prefixes if prefix + key in checkpoint.tensors), "")


def module_prefix(source: Source) -> str:
    """Where the user's module is in the pickled model."""
    keys = (params.key for params in source.params.values() if params.key)
    return _prefix(source.checkpoint, next(keys, "")) if source.checkpoint else ""


def own_modules(source: Source) -> dict[str, nn.Module]:
    """The parts of the user's module, under the paths that the checkpoint has for them."""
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
    """The attributes of a pickled module, or of a real one."""
    return vars(module) if isinstance(module, nn.Module) else attributes(module)


def pair(value: object) -> tuple[float, float] | None:
    """A setting for height and width, which PyTorch lets one number stand for."""
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) == 2 and all(isinstance(v, int | float) and abs(v) < 1e6 for v in values):
        return values[0], values[1]
    return None


def children(module: object) -> dict[str, object]:
    found = attributes(settings(module).get("_modules"))
    return {name: child for name, child in found.items() if isinstance(name, str)}


def _runs_in_order(module: object) -> bool:
    """A Sequential, or a subclass such as torchvision's blocks, whose parts have only numbers."""
    if class_name(module) in ("ModuleList", "ModuleDict"):
        return False
    return class_name(module) == "Sequential" or all(map(str.isdigit, children(module)))


def following(modules: dict[str, Any], path: str) -> Iterator[object]:
    """The modules that certainly run after this one, in order, as far as the tree shows it."""
    while path and _runs_in_order(block := modules.get(parent(path))):
        parts = children(block)
        name = path.rpartition(".")[2]
        if name not in parts:
            return
        start = list(parts).index(name) + 1
        for part in list(parts.values())[start : start + MOST_NEIGHBOURS]:
            first = _opened(part)
            if class_name(first) not in _IDLE:
                yield first
            if first is not part:
                return
        if class_name(block) != "Sequential" or len(parts) > start + MOST_NEIGHBOURS:
            return  # a subclass may do more in its forward, such as adding its input
        path = parent(path)


def _opened(module: object) -> object:
    """The first thing that runs in a Sequential."""
    for _ in range(MOST_NEIGHBOURS):
        if class_name(module) != "Sequential" or not children(module):
            break
        first = next(iter(children(module).values()))
        if class_name(first) in _IDLE:
            break
        module = first
    return module
