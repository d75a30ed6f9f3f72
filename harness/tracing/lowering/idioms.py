"""Several operations that together are one thing to darknet."""

import math
from dataclasses import replace
from typing import Any

from harness.tracing.recording.record import Op, Value

_WINDOWED = {"convolution": "input", "max_pool2d_with_indices": "self"}
# How many cells further in lies the value that each kind of padding puts beside the edge.
_BORDER_REACH = {"reflection_pad2d": 2, "replication_pad2d": 1}


def simplified(op: Op) -> Op:
    if op.name == "mul" and len(op.inputs) == 2:
        for x, gate in (op.inputs, op.inputs[::-1]):
            if _applied(gate, "sigmoid") is x:
                return replace(op, name="silu", args={"self": x})
            soft = _applied(gate, "tanh")
            if _applied(soft, "softplus") is x and soft.op.args["beta"] == 1:
                return replace(op, name="mish", args={"self": x})
        # A gate that is expanded first would broadcast just the same.
        return replace(op, args={k: _applied(v, "expand") or v for k, v in op.args.items()})
    if op.name == "mean" and (x := _applied(op.args["self"], "mean")) and len(x.shape) == 4:
        first, second = op.args["self"].op.args, op.args
        dims = [*(first.get("dim") or ()), *(second.get("dim") or ())]
        last = 3 if first.get("keepdim") else 2
        if len(dims) == 2 and dims[0] in (3, -1) and dims[1] % (last + 1) == 2:
            return replace(op, args={"self": x, "dim": [2, 3]})
    if op.name == "amax" and len(op.args["self"].shape) == 4 and reduced_axes(op) == [2, 3]:
        return replace(op, name="adaptive_max_pool2d", args={"self": op.args["self"]})
    if op.name == "convolution" and (fused := _with_border(op)):
        return fused
    key = None if op.args.get("transposed") else _WINDOWED.get(op.name)
    if key and isinstance(op.args[key], Value) and len(op.args[key].shape) == 4:
        pad = op.args[key].op
        fill = {"constant_pad_nd": pad.args.get("value"), "replication_pad2d": -math.inf}
        pads = (
            (*pad.args.get("pad", pad.args.get("padding", ())), 0, 0, 0, 0, 0, 0)
            if pad.name in fill
            else ()
        )
        allowed = (0,) if op.name == "convolution" else (0, -math.inf)
        if pads and fill[pad.name] in allowed and not any(pads[4:]) and min(pads) >= 0:
            extra = {key: pad.args["self"], "pads": pads[:4], "fill": fill[pad.name]}
            return replace(op, args=op.args | extra)
    return op


def reduced_axes(op: Op) -> list[int]:
    """Those that a sum, a mean or a maximum runs over, counted from the front."""
    rank = len(op.args["self"].shape)
    axes = op.args.get("dim")
    if isinstance(axes, int):
        axes = [axes]
    return sorted(axis % rank for axis in axes) if axes and rank else list(range(rank))


def _with_border(op: Op) -> Op | None:
    """A convolution together with the one cell of mirrored or repeated border that it reads."""
    padded = op.args["input"]
    if not isinstance(padded, Value) or padded.op.name not in _BORDER_REACH:
        return None
    pads = tuple(padded.op.args["padding"])
    reach = _BORDER_REACH[padded.op.name]
    is_plain = not any(op.args["padding"]) and set(op.args["dilation"]) == {1}
    window = op.args["weight"].shape[2:]
    if op.args["transposed"] or not is_plain or not set(pads) <= {0, 1} or min(window) <= reach:
        return None
    extra = {"input": padded.op.args["self"], "pads": pads, "reach": reach}
    return replace(op, args=op.args | extra)


def _applied(value: Any, name: str) -> Any:
    """What `name` was applied to, if that is how the value came about."""
    return value.op.args["self"] if isinstance(value, Value) and value.op.name == name else None


def activation(op: Op) -> dict[str, Any] | None:
    """Darknet's name for it, or a name and the numbers that rewrite.py needs to build it."""
    a = op.args
    plain = {"relu": "relu", "sigmoid": "logistic", "tanh": "tanh", "silu": "swish", "mish": "mish"}
    plain |= {"hardsigmoid": "hard-sigmoid", "hardswish": "hard-swish"}
    if op.name in plain:
        return {"activation": plain[op.name]}
    if op.name == "leaky_relu":
        slope = a["negative_slope"]
        name = {0.0: "relu", 0.1: "leaky", 0.01: "relie"}.get(round(slope, 7))
        return {"activation": name} if name else {"activation": f"leaky({slope:g})", "slope": slope}
    if op.name == "_prelu_kernel" and not isinstance(a["weight"], Value):
        return {"activation": "prelu", "slope": a["weight"].detach().numpy().ravel()}
    if op.name in ("hardtanh", "clamp", "clamp_min", "clamp_max"):
        return _clamp(a.get("min_val", a.get("min")), a.get("max_val", a.get("max")))
    if op.name == "elu" and a["alpha"] == a["scale"] == a["input_scale"] == 1:
        return {"activation": "elu"}
    if op.name == "gelu" and a["approximate"] == "tanh":
        return {"activation": "gelu"}
    return None


def _clamp(low: Any, high: Any) -> dict[str, Any] | None:
    bounds: Any = (-math.inf if low is None else low, math.inf if high is None else high)
    if not all(isinstance(bound, int | float) for bound in bounds) or bounds[0] > bounds[1]:
        return None
    if bounds == (0, math.inf):
        return {"activation": "relu"}
    name = {(0, 6): "relu6", (-1, 1): "hardtan"}.get(bounds, f"clamp{bounds}")
    return {"activation": name, "bounds": bounds}
