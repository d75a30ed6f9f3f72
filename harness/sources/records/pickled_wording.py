"""Word the differences between a layer of the cfg and a pickled module."""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.formats.layer import Layer
from harness.sources.records.layer_habits import (
    USE_EXPORT,
)
from harness.sources.records.pickled import (
    height_and_width,
)


def layer_difference(
    cause: Cause, layer: Layer, key: str, ours: str, theirs: str, fix: str
) -> Difference:
    """Word a difference in the option `key`. `ours` is the cfg's side, and `theirs` the model's."""
    message = f"{layer.place(key)}: the cfg has {ours}, and the pickled model {theirs}."
    return Difference(cause, layer.index, message, fix)


def set_option(layer: Layer, key: str, value: object) -> str:
    return f"Set {key}={value} at line {layer.line(key)}."


def setting_difference(
    cause: Cause, layer: Layer, key: str, ours: tuple[float, float], setting: object
) -> Iterator[Difference]:
    """Yield a difference if the module's setting is not the cfg's height and width, `ours`."""
    theirs = height_and_width(setting)
    if theirs and theirs != ours:
        fix = set_option(layer, key, as_text(theirs)) if theirs[0] == theirs[1] else USE_EXPORT
        yield layer_difference(cause, layer, key, f"{key}={as_text(ours)}", as_text(theirs), fix)


def as_text(values: tuple[float, float]) -> str:
    """Write a height and width as "2", or as "2 by 1" if they differ."""
    return f"{values[0]:g}" if values[0] == values[1] else f"{values[0]:g} by {values[1]:g}"
