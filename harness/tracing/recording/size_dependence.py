"""Tell whether a model's operations take their settings from the size of its input.

One trace shows only numbers. A second, at another size, shows which of them follow the size, as in
`x / x.shape[3]`, or stay while the map changes, as in an upsampling to 64×64.
"""

from fractions import Fraction

from torch import Tensor

from harness.errors import BadInput
from harness.formats.size_limits import ONE_SIZE
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Op, Trace, Value, ancestry, trace

_GROWTH = 64  # pixels. It is YOLO's largest stride, so every map grows by whole cells
_SMALLER_GROWTHS = (32, 16, 8, 4, 2, 1)
_PAD = "constant_pad_nd"
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "clamp", _PAD)
_SLIDING_POOLS = ("avg_pool2d", "max_pool2d_with_indices")
_GLOBAL = "over the whole map"


def size_step(model: Model, traced: Trace, ends: list[Value]) -> int | None:
    """Return the step in pixels between the sizes at which `ends` come from the same layers.

    That is ONE_SIZE if they hold for no other size, and None if they hold for any.
    """
    ops = {value.op for value in ancestry(ends) if value.op.function}
    if _differ_when_larger(model, traced, ops, _GROWTH):
        return ONE_SIZE
    # TensorFlow's "same" padding is worked out from the remainder of a map's size by a stride.
    pads = {op for op in ops if op.name == _PAD}
    for growth in _SMALLER_GROWTHS if pads else ():
        if _differ_when_larger(model, traced, pads, growth):
            return 2 * growth
    return None


def _differ_when_larger(model: Model, traced: Trace, ops: set[Op], growth: int) -> bool:
    """Whether any of these operations is another one on an image that is so many pixels larger."""
    _, channels, height, width = traced.image.shape
    try:
        larger = trace(model, (channels, height + growth, width + growth))
    except BadInput:  # then the model has no other result to depart from
        return False
    settings = {op.number: (op.name, _settings(op)) for op in larger.ops}
    return any(settings.get(op.number) != (op.name, _settings(op)) for op in ops)


def _settings(op: Op) -> object:
    """Return what a layer for this operation would state, apart from its weights."""
    if op.name in _ARITHMETIC:
        return [_constant(argument) for argument in op.args.values()]
    is_pool = op.name in _SLIDING_POOLS or "adaptive" in op.name
    if not is_pool and "upsample" not in op.name:
        return None
    before = op.inputs[0].shape[-2:]
    after = op.results[0].shape[-2:]
    if op.name in _SLIDING_POOLS:
        window = (tuple(op.args["kernel_size"]) * 2)[:2]  # one number may stand for both sides
        is_global = window == before and after == (1, 1) and not any(op.args.get("padding", ()))
        return _GLOBAL if is_global else (window, op.args.get("stride"))
    if is_pool and after == (1, 1) != before:
        return _GLOBAL
    return [Fraction(new, old) for new, old in zip(after, before, strict=True)]


def _constant(argument: object) -> str | None:
    """Return a number or a list of them as text, in which NaN equals itself. Maps give None."""
    if isinstance(argument, Tensor):
        return repr(argument.item()) if argument.numel() == 1 else None
    return None if isinstance(argument, Value) else repr(argument)
