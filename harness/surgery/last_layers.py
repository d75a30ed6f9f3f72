"""Tell from what follows a model's last kernel whether that makes class scores or features.

An `end` is one of the values that `raw_heads` returns.
"""

import math
from collections import defaultdict

from harness.tracing.heads.grids import KERNELS, ops_after
from harness.tracing.lowering import idioms, movement
from harness.tracing.recording.record import Op, Trace, Value, ancestry

_ARITHMETIC = ("add", "sub", "mul", "div", "cat", "stack", "sigmoid", "mean", "amax", "sum")
_RESAMPLINGS = ("pool", "upsample", "dropout")
_OTHER_ACTIVATIONS = ("gelu", "elu", "celu", "softplus")  # than darknet's


def ops_from_kernel(end: Value) -> list[Op]:
    """Return a last layer's operations: its kernel, and then any scalings up to `end`."""
    ops = [end.op]
    while ops[0].name not in KERNELS:
        ops.insert(0, ops[0].inputs[0].op)
    return ops


def is_normalised(end: Value) -> bool:
    return any("norm" in op.name for op in ops_from_kernel(end))


def softmaxes_after(traced: Trace, ends: list[Value]) -> list[Op]:
    """Return the softmaxes that lie between these last layers and the model's outputs."""
    used = {value.op for value in ancestry(traced.outputs)}
    return [op for op in ops_after(traced, ends) if "softmax" in op.name and op in used]


def makes_features(traced: Trace, end: Value, ends: list[Value]) -> bool:
    """Whether the model goes on to treat `end` as features, and not as scores.

    Scores are only resampled, averaged or decoded. Features are activated, normalised or added to.
    `ends` are all the last layers, whose scores may be added to each other.
    """
    later = ops_after(traced, ends)
    scores = {*later, *(value.op for value in ends)}
    used = {value.op for value in ancestry(traced.outputs)}
    readers = defaultdict(list)
    for op in later:
        if op in used:
            for value in op.inputs:
                readers[value].append(op)
    todo = [end]
    while todo:
        value = todo.pop()
        for op in readers.pop(value, ()):
            if _is_hidden_layer_op(op):
                return True
            if not _keeps_meaning(op, value):
                continue
            # A residual branch, or a gate. Features may just be returned beside the scores.
            if op.name in ("add", "mul") and any(other.op not in scores for other in op.inputs):
                return True
            todo += op.results
    return False


def _is_hidden_layer_op(op: Op) -> bool:
    """Whether it is a normalisation, or any activation but the sigmoid, which scores have too."""
    activation = idioms.activation(idioms.simplified(op))
    if activation:
        return activation["activation"] != "logistic"
    return op.name in _OTHER_ACTIVATIONS or "norm" in op.name


def _keeps_meaning(op: Op, value: Value) -> bool:
    """Whether the result is still scores if `value` was, or still features.

    That is not so for a slice, which is how a detector starts to decode.
    """
    if movement.moves(op):
        return math.prod(op.results[0].shape) == math.prod(value.shape)
    return op.name in _ARITHMETIC or any(word in op.name for word in _RESAMPLINGS)


def is_pooled(value: Value) -> bool:
    """Whether it is one vector for the whole image."""
    return value.shape[:1] == (1,) and value.shape[2:] in ((), (1, 1)) and len(value.shape) > 1


def _covers_the_image(traced: Trace, value: Value) -> bool:
    return value.shape[2:] == traced.image.shape[2:]


def is_returned_whole(traced: Trace, end: Value) -> bool:
    """Whether its filters end as one vector for the image or for each pixel, and not as boxes."""
    alike = [output for output in traced.outputs if output.shape[1:2] == end.shape[1:2]]
    return is_pooled(end) or any(
        is_pooled(output) or _covers_the_image(traced, output) for output in alike
    )


def upsamples_to_the_image(traced: Trace) -> bool:
    """Whether an output is upsampled to the image's size, as in segmentation and in no YOLO."""
    upsamples = any("upsample" in op.name or op.args.get("transposed") for op in traced.ops)
    return upsamples and any(_covers_the_image(traced, output) for output in traced.outputs)
