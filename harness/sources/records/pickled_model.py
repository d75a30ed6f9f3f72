"""Compare a pickled model with the user's --model, which only takes over its tensors."""

from collections.abc import Iterator
from dataclasses import replace

from harness.causes import Cause, Difference
from harness.sources.records.pickled import (
    Modules,
    class_name,
    height_and_width,
    own_modules,
    parent,
    settings,
)
from harness.sources.records.pickled_activations import activation_name, certain_activation
from harness.sources.records.pickled_layers import activation_difference, output_paths
from harness.sources.source import Source

_POOL = {
    "kernel_size": Cause.POOL_SIZE,
    "stride": Cause.STRIDE,
    "padding": Cause.POOL_PADDING,
    "dilation": Cause.OPERATION,
    "ceil_mode": Cause.POOL_PADDING,
    "count_include_pad": Cause.POOL_PADDING,
}
# The settings that change a module's output and that no tensor's shape shows, by class.
_SETTINGS = {
    "Conv2d": {
        "stride": Cause.STRIDE,
        "padding": Cause.PADDING,
        "padding_mode": Cause.PADDING,
        "dilation": Cause.OPERATION,
        "groups": Cause.OPERATION,
    },
    "MaxPool2d": _POOL,
    "AvgPool2d": _POOL,
    "Upsample": {"mode": Cause.OPERATION, "scale_factor": Cause.STRIDE},
}
# `export` writes these as they are. It builds others, such as ReLU6, from several layers.
_WRITTEN_PLAINLY = ("linear", "leaky", "relu", "swish", "mish")
_FIX = "Build the model as it was trained."


def model_differences(source: Source, modules: Modules) -> Iterator[Difference]:
    """Yield where the user's module is built otherwise than the pickled one at the same path."""
    own = own_modules(source)
    paths = output_paths(source)
    compared: set[str] = set()  # the blocks in which both sides have an activation module
    for path, part in own.items():
        if path not in modules:
            continue
        if activation_name(part):
            compared.add(parent(path))
        for cause, ours, theirs in _module_differences(part, modules[path]):
            message = f"The model's {path} is {ours}, and the pickled model's {theirs}."
            yield Difference(cause, _layer_near(paths, path), message, _FIX)
    # The model may call a function where the pickled one has a module, or the other way round.
    for index, path in paths.items():
        layer = source.net.layers[index]
        is_plain = certain_activation(modules, path) in _WRITTEN_PLAINLY
        if is_plain and parent(path) not in compared:
            for difference in activation_difference(source.net, layer, modules, path):
                yield replace(difference, fix=_FIX)


def _layer_near(paths: dict[int, str], path: str) -> int | None:
    """Return the first layer in the same block as this module, if there is one."""
    siblings = (index for index, other in paths.items() if parent(other) == parent(path))
    return next(siblings, None) if parent(path) else None


def _operation(module: object) -> str | None:
    """Name what a module computes, or return None if it is not one that we compare."""
    name = class_name(module)
    if name == "Identity":
        return "linear"
    return name if name in _SETTINGS else activation_name(module)


def _module_differences(part: object, pickled: object) -> Iterator[tuple[Cause, str, str]]:
    """Yield a cause, what the model has, and what the pickled model has in its place."""
    ours = _operation(part)
    theirs = _operation(pickled)
    if ours and theirs and ours != theirs:
        is_activation = ours not in _SETTINGS and theirs not in _SETTINGS
        yield Cause.ACTIVATION if is_activation else Cause.OPERATION, ours, theirs
    elif ours and ours == theirs:
        for key, cause in _SETTINGS.get(ours, {}).items():
            our_value = settings(part).get(key)
            their_value = settings(pickled).get(key)
            if _certainly_differ(our_value, their_value):
                yield cause, f"a {ours} with {key}={our_value}", f"has {their_value}"


def _certainly_differ(ours: object, theirs: object) -> bool:
    """Whether two settings differ. A word such as "same" is not compared with a number."""
    if isinstance(ours, str) and isinstance(theirs, str):
        return bool(ours) and ours != theirs
    our_sides = height_and_width(ours)
    their_sides = height_and_width(theirs)
    return bool(our_sides and their_sides) and our_sides != their_sides
