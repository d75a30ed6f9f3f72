"""Operations that change a map's size: padding, joining, pooling and upsampling."""

from harness.formats.size_limits import ONE_SIZE
from harness.tracing.lowering import graph, pools, upsampling
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.context import Context, as_shape
from harness.tracing.lowering.idioms import spatial_pads
from harness.tracing.recording.record import Op, Value


def pad(context: Context, op: Op, result: Value) -> Node | None:
    """Lower `constant_pad_nd(self, pad, value)` to a padded convolution that only copies."""
    operand = op.args["self"]
    input_node = context.feature_map(operand)
    if not input_node or len(operand.shape) != 4:
        return None
    pads = spatial_pads(op.args["pad"])
    if not pads or op.args["value"] != 0:  # darknet pads only height and width, and with zeros
        return None
    return graph.affine(input_node, op, pads=pads)


def concatenate(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a concatenation of channels to a route."""
    axis = op.args["dim"] % len(result.shape)
    return _route(context, op) if axis == 1 else None


def stack(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a stack along a new axis before the channels to a route.

    With a batch of one, that lays the values out as a concatenation does.
    """
    axis = op.args["dim"] % len(result.shape)
    return _route(context, op) if axis <= 1 else None


def _route(context: Context, op: Op) -> Node | None:
    operands = op.args["tensors"]
    for operand in operands:
        if not context.feature_map(operand) and not _is_stack_of_maps(context, operand):
            return None
    return graph.joined([context.node(operand) for operand in operands], op)


def _is_stack_of_maps(context: Context, operand: object) -> bool:
    if not isinstance(operand, Value) or len(operand.shape) != 5:
        return False
    return operand.shape[0] == 1 and operand.shape[3:] == context.node(operand).shape[1:]


def pool(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a max or average pool, whether adaptive or not."""
    operand = op.args["self"]
    input_node = context.feature_map(operand)
    if not input_node or len(operand.shape) != 4:
        return None
    return pools.pool(input_node, op, as_shape(result.shape))


def nearest(context: Context, op: Op, result: Value) -> Node | None:
    """Lower nearest upsampling by a whole factor to [upsample]."""
    input_node = context.feature_map(op.args["self"])
    if not input_node:
        return None
    factor = _whole_factor(input_node, op, result)
    return graph.enlarged(input_node, op, factor) if factor else None


def bilinear(context: Context, op: Op, result: Value) -> Node | None:
    """Lower bilinear upsampling by a whole factor to [upsample] and blurs."""
    input_node = context.feature_map(op.args["self"])
    if not input_node:
        return None
    factor = _whole_factor(input_node, op, result)
    if not factor:
        return None
    if factor == 1:
        return input_node
    if input_node.shape[1:] == (1, 1):  # there is nothing to interpolate between
        node = graph.enlarged(input_node, op, factor)
        node.size_step = ONE_SIZE
        return node
    if context.literal:  # so that a cfg with [upsample] in its place is told how it differs
        return None
    if op.args["align_corners"] or factor > upsampling.LARGEST_BILINEAR_FACTOR:
        return None
    return upsampling.bilinear(input_node, op, factor)


def _whole_factor(input_node: Node, op: Op, result: Value) -> int | None:
    """Return the upsampling's factor, if it is one whole number for both axes."""
    _, height, width = input_node.shape
    factor = result.shape[2] // height
    is_whole = result.shape[2:] == (factor * height, factor * width)
    is_as_stated = {op.args["scales_h"], op.args["scales_w"]} <= {None, factor}
    return factor if is_whole and is_as_stated else None
