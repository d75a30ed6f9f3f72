"""Operations that change a map's size: padding, joining, pooling and upsampling."""

from harness.tracing.lowering import graph, pools, upsampling
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.lowering import Lowering, as_shape
from harness.tracing.recording.record import Op, Value


def pad(low: Lowering, op: Op, value: Value) -> Node | None:
    x = op.args["self"]
    source = low.spatial(x)
    pads = (*op.args["pad"], 0, 0, 0)
    if not source or len(x.shape) != 4 or op.args["value"] != 0 or any(pads[4:]):
        return None
    return graph.affine(source, op, pads=pads[:4])


def concatenate(low: Lowering, op: Op, value: Value) -> Node | None:
    return _joined(low, op) if op.args["dim"] % len(value.shape) == 1 else None


def stack(low: Lowering, op: Op, value: Value) -> Node | None:
    """With a batch of one, a new axis before the channels lays them out as a concatenation does."""
    return _joined(low, op) if op.args["dim"] % len(value.shape) <= 1 else None


def _joined(low: Lowering, op: Op) -> Node | None:
    tensors = op.args["tensors"]
    if not all(low.spatial(x) or _is_stack_of_maps(low, x) for x in tensors):
        return None
    return graph.joined([low.node(x) for x in tensors], op)


def _is_stack_of_maps(low: Lowering, x: object) -> bool:
    if not isinstance(x, Value) or len(x.shape) != 5:
        return False
    return x.shape[0] == 1 and x.shape[3:] == low.node(x).shape[1:]


def pool(low: Lowering, op: Op, value: Value) -> Node | None:
    x = op.args["self"]
    source = low.spatial(x)
    return pools.pool(source, op, as_shape(value.shape)) if source and len(x.shape) == 4 else None


def nearest(low: Lowering, op: Op, value: Value) -> Node | None:
    source = low.spatial(op.args["self"])
    factor = source and _whole_factor(source, op, value)
    return graph.enlarged(source, op, factor) if source and factor else None


def bilinear(low: Lowering, op: Op, value: Value) -> Node | None:
    source = low.spatial(op.args["self"])
    factor = source and _whole_factor(source, op, value)
    if not source or not factor:
        return None
    if factor == 1:
        return source
    if source.shape[1:] == (1, 1):  # there is nothing to interpolate between
        return graph.enlarged(source, op, factor)
    if low.literal:  # so that a cfg with [upsample] in its place is told how it differs
        return None
    if op.args["align_corners"] or factor > upsampling.LARGEST_BILINEAR_FACTOR:
        return None
    return upsampling.bilinear(source, op, factor)


def _whole_factor(source: Node, op: Op, value: Value) -> int | None:
    _, height, width = source.shape
    factor = value.shape[2] // height
    is_whole = value.shape[2:] == (factor * height, factor * width)
    is_as_stated = {op.args["scales_h"], op.args["scales_w"]} <= {None, factor}
    return factor if is_whole and is_as_stated else None
