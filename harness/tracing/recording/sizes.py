"""When a model cannot take the input's size, find one that it can."""

import bisect
import re

from harness.errors import BadInput
from harness.formats.layer import Shape
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import ModelFailure, Trace, trace

_STEP = 32  # the stride of nearly every backbone
_LARGEST_SIDE = 640  # YOLO's usual size, and more than any classifier needs
# How torch's pools and convolutions say that a window does not fit its map.
_TOO_SMALL = re.compile("is too small|can't be greater than actual input size")


def trace_or_offer_size(model: Model, shape: Shape) -> Trace:
    try:
        return trace(model, shape)
    except ModelFailure as failure:
        working = next((s for s in _rounder_shapes(shape) if _runs(model, s)), None)
        if not working:
            raise
        advice = f"It runs at {_option(working)}."
        if _TOO_SMALL.search(failure.what):
            smallest = _smallest(model, shape, working)
            advice = f"The input is too small. The smallest that works is {_option(smallest)}."
        raise BadInput(f"{failure.what} {advice}") from failure


def _at_least(shape: Shape, side: int) -> Shape:
    channels, height, width = shape
    return channels, max(height, side), max(width, side)


def _rounder_shapes(shape: Shape) -> list[Shape]:
    """The sides rounded up to multiples of 32, and then ever larger ones."""
    channels, height, width = shape
    rounded = channels, height + -height % _STEP, width + -width % _STEP
    shapes = [_at_least(rounded, side) for side in range(_STEP, _LARGEST_SIDE + 1, _STEP)]
    return [other for other in dict.fromkeys(shapes) if other != shape]


def _smallest(model: Model, failing: Shape, working: Shape) -> Shape:
    """Bisect for the least side that both must have."""
    shapes = [_at_least(failing, side) for side in range(min(failing[1:]), min(working[1:]))]
    position = bisect.bisect_left(shapes, True, key=lambda shape: _runs(model, shape))
    return [*shapes, working][position]


def _runs(model: Model, shape: Shape) -> bool:
    try:
        trace(model, shape)
    except ModelFailure:
        return False
    return True


def _option(shape: Shape) -> str:
    return f"--size {shape[2]}x{shape[1]}"
