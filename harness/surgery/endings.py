"""What follows a model's last kernel shows whether that makes scores or features."""

import math
from collections import defaultdict

from harness.tracing.heads.grids import KERNELS, ops_after
from harness.tracing.lowering import idioms, movement
from harness.tracing.recording.record import Op, Trace, Value, ancestry

_ARITHMETIC = ("add", "sub", "mul", "div", "cat", "stack", "sigmoid", "mean", "amax", "sum")
_RESAMPLINGS = ("pool", "upsample", "dropout")
_OTHER_ACTIVATIONS = ("gelu", "elu", "celu", "softplus")  # than darknet's


def last_chain(end: Value) -> list[Op]:
    """A last layer's operations, from its kernel to the raw output."""
    ops = [end.op]
    while ops[0].name not in KERNELS:
        ops.insert(0, ops[0].inputs[0].op)
    return ops


def is_normalised(end: Value) -> bool:
    return any("norm" in op.name for op in last_chain(end))


def softmaxes_after(traced: Trace, ends: list[Value]) -> list[Op]:
    used = {value.op for value in ancestry(traced.outputs)}
    return [op for op in ops_after(traced, ends) if "softmax" in op.name and op in used]


def makes_features(traced: Trace, end: Value, ends: list[Value]) -> bool:
    """Scores are only resampled, averaged or decoded. Features are activated, normed or added to.

    `ends` are all the last layers, whose scores may be added to each other.
    """
    later = ops_after(traced, ends)
    scores = {*later, *(value.op for value in ends)}
    used = {value.op for value in ancestry(traced.outputs)}
    readers = defaultdict(list)
    for op in later:
        for value in op.inputs if op in used else ():
            readers[value].append(op)
    todo = [end]
    while todo:
        value = todo.pop()
        for op in readers.pop(value, ()):
            if _is_hidden(op):
                return True
            if not _keeps_meaning(op, value):
                continue
            # A residual branch, or a gate. Features may just be returned beside the scores.
            if op.name in ("add", "mul") and any(other.op not in scores for other in op.inputs):
                return True
            todo += op.results
    return False


def _is_hidden(op: Op) -> bool:
    activation = idioms.activation(idioms.simplified(op))
    if activation:
        return activation["activation"] != "logistic"
    return op.name in _OTHER_ACTIVATIONS or "norm" in op.name


def _keeps_meaning(op: Op, value: Value) -> bool:
    """A slice does not: it is how a detector starts to decode."""
    if movement.moves(op):
        return math.prod(op.results[0].shape) == math.prod(value.shape)
    return op.name in _ARITHMETIC or any(word in op.name for word in _RESAMPLINGS)


def is_pooled(value: Value) -> bool:
    """One vector for the whole image."""
    return value.shape[:1] == (1,) and value.shape[2:] in ((), (1, 1)) and len(value.shape) > 1


def _covers_the_image(traced: Trace, value: Value) -> bool:
    return value.shape[2:] == traced.image.shape[2:]


def is_returned_whole(traced: Trace, end: Value) -> bool:
    """Whether its filters end as one vector for the image or for each pixel, and not as boxes."""
    alike = [y for y in traced.outputs if y.shape[1:2] == end.shape[1:2]]
    return is_pooled(end) or any(is_pooled(y) or _covers_the_image(traced, y) for y in alike)


def upsamples_to_the_image(traced: Trace) -> bool:
    """As a segmentation model does, and no YOLO."""
    upsamples = any("upsample" in op.name or op.args.get("transposed") for op in traced.ops)
    return upsamples and any(_covers_the_image(traced, y) for y in traced.outputs)
