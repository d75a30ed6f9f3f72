"""Read traced operations as darknet would see them: several may be one layer or one activation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness.tracing.lowering.graph import NO_PADS, Pads
from harness.tracing.recording.record import Op, Value

# How many cells further in lies the value that each kind of padding puts beside the edge.
_BORDER_REACH = {"reflection_pad2d": 2, "replication_pad2d": 1}

# Our name for each of ATen's activations that has no parameters. No fork has the two hard ones,
# so `writing/activations.py` builds them.
_PLAIN_ACTIVATIONS = {
    "relu": "relu",
    "sigmoid": "logistic",
    "tanh": "tanh",
    "silu": "swish",
    "mish": "mish",
    "hardsigmoid": "hard-sigmoid",
    "hardswish": "hard-swish",
}
RELIE_SLOPE = 0.01
_NAMES_BY_SLOPE = {0.0: "relu", 0.1: "leaky", RELIE_SLOPE: "relie"}  # as in darknet's activations.h
_SLOPE_DECIMALS = 7  # so that a slope which has been through float32 is still known
_NAMES_BY_BOUNDS = {(0, 6): "relu6", (-1, 1): "hardtan"}


def simplified(op: Op) -> Op:
    """Return one operation for this one and those before it that form an idiom, or else `op`.

    A convolution or a max pool takes in the padding before it, and then has more arguments:
    "pads", and either "fill" for a constant or "reach" as in `_BORDER_REACH`.
    """
    match op.name:
        case "mul" if len(op.inputs) == 2:
            return _as_self_gated(op) or _without_expansion(op)
        case "mean":
            return _as_one_mean(op) or op
        case "amax":
            return _as_global_max_pool(op) or op
        case "convolution" if not op.args["transposed"]:
            return _with_border(op) or _with_padding(op, "input", fills=(0,)) or op
        case "max_pool2d_with_indices":
            return _with_padding(op, "self", fills=(0, -math.inf)) or op
    return op


def _as_self_gated(op: Op) -> Op | None:
    """Read x · sigmoid(x) as SiLU, and x · tanh(softplus(x)) as Mish."""
    for gated, gate in (op.inputs, op.inputs[::-1]):
        if _operand_of("sigmoid", gate) is gated:
            return replace(op, name="silu", args={"self": gated})
        softplus = _operand_of("tanh", gate)
        if _operand_of("softplus", softplus) is gated and softplus.op.args["beta"] == 1:
            return replace(op, name="mish", args={"self": gated})
    return None


def _without_expansion(op: Op) -> Op:
    """Skip the `expand` of a factor, which would broadcast just the same."""
    args = {name: _operand_of("expand", factor) or factor for name, factor in op.args.items()}
    return replace(op, args=args)


def _as_one_mean(op: Op) -> Op | None:
    """Read a mean over the columns and then over the rows as one mean over the cells."""
    feature_map = _operand_of("mean", op.args["self"])
    if not feature_map or len(feature_map.shape) != 4:
        return None
    first = op.args["self"].op
    axes = [*(first.args.get("dim") or ()), *(op.args.get("dim") or ())]
    rank_between = 4 if first.args.get("keepdim") else 3
    if len(axes) == 2 and axes[0] in (3, -1) and axes[1] % rank_between == 2:
        return replace(op, args={"self": feature_map, "dim": [2, 3]})
    return None


def _as_global_max_pool(op: Op) -> Op | None:
    operand = op.args["self"]
    if len(operand.shape) == 4 and reduced_axes(op) == [2, 3]:
        return replace(op, name="adaptive_max_pool2d", args={"self": operand})
    return None


def _with_border(op: Op) -> Op | None:
    """Merge a convolution with the one cell of mirrored or repeated border that it reads."""
    padded = op.args["input"]
    if not isinstance(padded, Value) or padded.op.name not in _BORDER_REACH:
        return None
    pads = tuple(padded.op.args["padding"])
    reach = _BORDER_REACH[padded.op.name]
    is_plain = not any(op.args["padding"]) and set(op.args["dilation"]) == {1}
    window_holds_copied_cell = min(op.args["weight"].shape[2:]) > reach
    if not is_plain or not set(pads) <= {0, 1} or not window_holds_copied_cell:
        return None
    merged = {"input": padded.op.args["self"], "pads": pads, "reach": reach}
    return replace(op, args=op.args | merged)


def _with_padding(op: Op, argument: str, fills: tuple[float, ...]) -> Op | None:
    """Merge an operation with the padding of its `argument`, if that adds one of `fills`."""
    padded = op.args[argument]
    if not isinstance(padded, Value) or len(padded.shape) != 4:
        return None
    padding = padded.op
    if padding.name == "constant_pad_nd":
        pads = spatial_pads(padding.args["pad"])
        fill = padding.args["value"]
    elif padding.name == "replication_pad2d":
        pads = spatial_pads(padding.args["padding"])
        fill = -math.inf  # to a max pool, a copy of the edge adds nothing
    else:
        return None
    if not pads or min(pads) < 0 or fill not in fills:
        return None
    merged = {argument: padding.args["self"], "pads": pads, "fill": fill}
    return replace(op, args=op.args | merged)


def _operand_of(name: str, value: Any) -> Any:
    """Return what the operation `name` was applied to, if that is how the value came about."""
    if isinstance(value, Value) and value.op.name == name:
        return value.op.args["self"]
    return None


def spatial_pads(amounts: Sequence[int]) -> Pads | None:
    """Return torch's list of paddings as four sides. It is None if channels are padded too."""
    if any(amounts[4:]):
        return None
    return (*amounts, *NO_PADS)[:4]


def both_axes(numbers: Sequence[int]) -> tuple[int, int]:
    """Return a size or a stride for the rows and the columns. ATen may give one for both."""
    return numbers[0], numbers[-1]


def reduced_axes(op: Op) -> list[int]:
    """Return the axes that a sum, a mean or a maximum runs over, counted from the front."""
    rank = len(op.args["self"].shape)
    axes = op.args.get("dim")
    if isinstance(axes, int):
        axes = [axes]
    if not axes or not rank:
        return list(range(rank))
    return sorted(axis % rank for axis in axes)


def activation(op: Op) -> dict[str, Any] | None:
    """Return a node's options for this activation, or None if it is none that we can write.

    They hold its name, and the "slope" or "bounds" from which `writing/activations.py` builds it.
    """
    args = op.args
    if op.name in _PLAIN_ACTIVATIONS:
        return {"activation": _PLAIN_ACTIVATIONS[op.name]}
    if op.name == "leaky_relu":
        return _leaky(args["negative_slope"])
    if op.name == "_prelu_kernel" and not isinstance(args["weight"], Value):
        return {"activation": "prelu", "slope": args["weight"].detach().numpy().ravel()}
    if op.name == "hardtanh":
        return _clamp(args["min_val"], args["max_val"])
    if op.name in ("clamp", "clamp_min", "clamp_max"):
        return _clamp(args.get("min"), args.get("max"))
    if op.name == "elu" and args["alpha"] == args["scale"] == args["input_scale"] == 1:
        return {"activation": "elu"}
    if op.name == "gelu" and args["approximate"] == "tanh":
        return {"activation": "gelu"}
    return None


def _leaky(slope: float) -> dict[str, Any]:
    if name := _NAMES_BY_SLOPE.get(round(slope, _SLOPE_DECIMALS)):
        return {"activation": name}
    return {"activation": f"leaky({slope:g})", "slope": slope}


def _clamp(low: Any, high: Any) -> dict[str, Any] | None:
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    bounds = (low, high)
    if not all(isinstance(bound, int | float) for bound in bounds) or low > high:
        return None
    if bounds == (0, math.inf):
        return {"activation": "relu"}
    name = _NAMES_BY_BOUNDS.get(bounds, f"clamp{bounds}")
    return {"activation": name, "bounds": bounds}
