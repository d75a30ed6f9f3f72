"""Tell whether a model's operations take their settings from the size of its input.

One trace shows only numbers. A second, at another size, shows which of them follow the size, as in
`x / x.shape[3]`, or stay while the map changes, as in an upsampling to 64×64.
"""

from fractions import Fraction

from torch import Tensor

from harness.errors import BadInput
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Op, Trace, Value, ancestry, trace

_GROWTH = 64  # pixels. It is YOLO's largest stride, so every map grows by whole cells
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "clamp", "constant_pad_nd")
_SLIDING_POOLS = ("avg_pool2d", "max_pool2d_with_indices")
_GLOBAL = "over the whole map"


def depends_on_size(model: Model, traced: Trace, ends: list[Value]) -> bool:
    """Whether the operations that lead to `ends` would be other layers at another size."""
    _, channels, height, width = traced.image.shape
    try:
        larger = trace(model, (channels, height + _GROWTH, width + _GROWTH))
    except BadInput:  # then the model has no other result to depart from
        return False
    settings = {op.number: (op.name, _settings(op)) for op in larger.ops}
    ops = {value.op for value in ancestry(ends) if value.op.function}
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
