"""When a model cannot take the input's size, find one that it can."""

import bisect
import math
import re

from harness.errors import BadInput
from harness.formats.layer import Shape
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import ModelFailure, Trace, trace

_STEP = 32  # the stride of nearly every backbone
_LARGEST_SIDE = 640  # YOLO's usual size, and more than any classifier needs
# How torch's pools and convolutions say that a window is larger than its map.
_TOO_SMALL = re.compile("is too small|can't be greater than actual input size")


def trace_or_offer_size(model: Model, shape: Shape) -> Trace:
    """Trace the model. If it fails at this shape, the error names a --size at which it runs."""
    try:
        return trace(model, shape)
    except ModelFailure as failure:
        working = _working_shape(model, shape)
        if not working:
            raise
        if _TOO_SMALL.search(failure.what):
            smallest = _smallest_shape(model, shape, working)
            advice = f"The input is too small. The smallest that works is {_size_option(smallest)}."
        else:
            advice = f"It runs at {_size_option(working)}."
        raise BadInput(f"{failure.what} {advice}") from failure


def _working_shape(model: Model, failing: Shape) -> Shape | None:
    """Try the sides rounded up to multiples of `_STEP`, and then ever larger ones."""
    channels, height, width = failing
    rounded = (channels, _rounded_up(height), _rounded_up(width))
    shapes = [_at_least(rounded, side) for side in range(_STEP, _LARGEST_SIDE + 1, _STEP)]
    for shape in dict.fromkeys(shapes):
        if shape != failing and _runs(model, shape):
            return shape
    return None


def _smallest_shape(model: Model, failing: Shape, working: Shape) -> Shape:
    """Bisect between the two shapes, for the least side that the model needs."""
    sides = range(min(failing[1:]), min(working[1:]))
    shapes = [_at_least(failing, side) for side in sides]
    first_that_runs = bisect.bisect_left(shapes, True, key=lambda shape: _runs(model, shape))
    return shapes[first_that_runs] if first_that_runs < len(shapes) else working


def _rounded_up(side: int) -> int:
    return math.ceil(side / _STEP) * _STEP


def _at_least(shape: Shape, side: int) -> Shape:
    channels, height, width = shape
    return channels, max(height, side), max(width, side)


def _runs(model: Model, shape: Shape) -> bool:
    try:
        trace(model, shape)
    except ModelFailure:
        return False
    return True


def _size_option(shape: Shape) -> str:
    _, height, width = shape
    return f"--size {width}x{height}"
