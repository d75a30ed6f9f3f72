"""Find a module's first and last layers by running it."""

from contextlib import suppress

from torch import Tensor, nn

from harness.errors import BadInput
from harness.tracing import heads
from harness.tracing.attributes import declared_anchors
from harness.tracing.model import Model
from harness.tracing.record import Op, Trace, Value, trace

Size = tuple[int, int] | None  # width and height of an input that the model accepts
_SIDES = (224, 256, 299, 416, 128, 64, 32, 28)
_KEEP_CHANNELS = ("pad", "pool", "upsample", "clone", "_to_copy", "mul", "div", "add", "sub")


def trace_somehow(model: nn.Module, size: Size) -> Trace:
    """On whichever usual input the model accepts."""
    counts = [part.in_channels for part in model.modules() if isinstance(part, nn.Conv2d)]
    for width, height in [size] if size else [(side, side) for side in _SIDES]:
        for count in list(dict.fromkeys([*counts[:1], 3, *sorted(counts)]))[:4]:
            with suppress(BadInput):
                return trace(Model(model), (count, height, width))
    raise BadInput("The model runs on no usual image size. Pass size=(width, height).")


def weight_key(traced: Trace, op: Op) -> str:
    weight = op.args["weight" if op.name == "convolution" else "mat2"]
    key = traced.keys.get(weight.data_ptr(), "") if isinstance(weight, Tensor) else ""
    if not f".{key}".endswith(".weight"):
        raise BadInput(
            f"{op.place()}: its kernel is computed, not stored. Remove the parametrisation."
        )
    return key


def first_convolutions(traced: Trace) -> list[Op]:
    reached, found = {traced.image.op}, []
    for op in traced.ops:
        if not any(value.op in reached for value in op.inputs):
            continue
        if op.name == "convolution" and op.args["groups"] == 1 and not op.args["transposed"]:
            found.append(op)
            continue
        per_channel = any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in op.args.values())
        if per_channel or len(op.inputs) > 1 or not any(word in op.name for word in _KEEP_CHANNELS):
            raise BadInput(
                f"{op.place()}: {op.name} treats the image's channels one by one before the first "
                "convolution. Move it out of the model first."
            )
        reached.add(op)
    return found


def last_chain(end: Value) -> list[Op]:
    """A last layer's operations, from its kernel to the raw output."""
    ops = [end.op]
    while ops[0].name not in heads.KERNELS:
        ops.insert(0, ops[0].inputs[0].op)
    return ops


def anchor_counts(
    module: nn.Module, traced: Trace, ends: list[Value], given: int | None
) -> list[int]:
    """For each last layer; 0 for a classifier's."""
    if given and ends:
        return [given] * len(ends)
    if ends and all(len(y.shape) == 2 or y.shape[2:] == (1, 1) for y in traced.outputs):
        return [0] * len(ends)
    entries = next((y.shape[-1] for y in traced.outputs if len(y.shape) in (3, 5)), 0)
    if entries and all(end.shape[1] % entries == 0 for end in ends):
        return [end.shape[1] // entries for end in ends]
    declared = declared_anchors(module, traced, ends)
    if declared and declared.masks:
        return [len(mask) for mask in declared.masks]
    raise BadInput(
        "The model is no classifier. For a YOLO, pass anchors=, the number in each head."
    )
