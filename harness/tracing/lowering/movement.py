"""Views, slices and shuffles: the operations that move values and compute nothing.

They have no handlers. A chain of them is replayed on a tensor of indices, which shows what it
amounts to, however the model wrote it.
"""

import math

import numpy as np
import torch

from harness.formats.layer import Shape
from harness.tracing.lowering import graph
from harness.tracing.lowering.copying import copied
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op, Value

_COPIES = {"clone", "alias", "detach", "_to_copy"}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
_KEEP_ORDER = _COPIES | _RESHAPES
_CHANGE_ORDER = {
    *("permute", "transpose", "t", "flip", "pixel_unshuffle", "channel_shuffle"),
    *("slice", "select", "split", "split_with_sizes", "unbind"),
    *("expand", "repeat", "index", "index_select", "as_strided"),
}
_EXACT_TYPES = (None, torch.float32, torch.float64)  # a conversion to any other rounds


def moves(op: Op) -> bool:
    """Return whether the operation only moves values, in a way that the image does not decide."""
    if op.name not in _KEEP_ORDER and op.name not in _CHANGE_ORDER:
        return False
    return op.args.get("dtype") in _EXACT_TYPES and op.inputs == [op.args["self"]]


def root(value: Value) -> Value:
    """Return the last computed value from which this one was made by moves alone."""
    while moves(value.op):
        value = value.op.args["self"]
    return value


def moved(root_node: Node, value: Value, literal: bool) -> Node:
    """Return the node for `value`, given that of its root. It is the same if nothing moved."""
    origin = _last_reordering(value)
    if not origin:
        return root_node
    indices = _indices(value).numpy()
    if np.array_equal(indices.ravel(), np.arange(math.prod(root_node.shape))):
        return root_node
    indices = indices.reshape(_node_shape(root_node, indices.shape))
    node = _as_layers(root_node, origin, indices, literal)
    if node is None or node.shape != indices.shape:
        what = f"this rearrangement (ending in {origin.name})"
        node = graph.foreign([root_node], indices.shape, origin, what)
    node.tap = value
    node.moved = indices
    return node


def _last_reordering(value: Value) -> Op | None:
    """Return the last move since the value's root that did more than copy or reshape."""
    while moves(value.op):
        if value.op.name in _CHANGE_ORDER:
            return value.op
        value = value.op.args["self"]
    return None


def _indices(value: Value) -> torch.Tensor:
    """Return, for each of the value's elements, its index in the flattened root."""
    op = value.op
    if not moves(op):
        return torch.arange(math.prod(value.shape), dtype=torch.int32).view(value.shape)
    before = _indices(op.args["self"])
    if op.name in _KEEP_ORDER:
        return before.reshape(value.shape)
    args = op.args | {"self": before.clone()}
    result = op.function(**args)
    return result if isinstance(result, torch.Tensor) else result[value.slot]


def _node_shape(root_node: Node, shape: tuple[int, ...]) -> Shape:
    """Return the channels, height and width that a moved tensor of this shape has in darknet."""
    size = math.prod(shape)
    channels, height, width = root_node.shape
    stays_a_vector = (height, width) == (1, 1) and size <= channels
    is_stack_of_maps = len(shape) == 5 and shape[3:] == (height, width)
    is_map = shape[:1] == (1,) and (len(shape) == 4 or is_stack_of_maps)
    if stays_a_vector or not is_map:
        return size, 1, 1
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _as_layers(root_node: Node, origin: Op, indices: np.ndarray, literal: bool) -> Node | None:
    if not indices.size:
        return None
    if indices.shape[1] > root_node.shape[1]:  # it has gained rows
        return _as_upsampling(root_node, origin, indices)
    return _as_strided_copy(root_node, origin, indices, literal)


def _as_upsampling(root_node: Node, origin: Op, indices: np.ndarray) -> Node | None:
    factor = indices.shape[1] // root_node.shape[1]
    unmoved = np.arange(math.prod(root_node.shape)).reshape(root_node.shape)
    upsampled = unmoved.repeat(factor, axis=1).repeat(factor, axis=2)
    if not np.array_equal(indices, upsampled):
        return None
    return graph.enlarged(root_node, origin, factor)


def _as_strided_copy(
    root_node: Node, origin: Op, indices: np.ndarray, literal: bool
) -> Node | None:
    """Return the layers that copy, if each channel takes the same place in every square block.

    A split or a shuffle has blocks of one cell. Space-to-depth has larger ones.
    """
    _, height, width = root_node.shape
    _, rows, columns = indices.shape
    stride = math.ceil(height / rows)
    block_starts = stride * (np.arange(rows)[:, None] * width + np.arange(columns))
    if not np.array_equal(indices, indices[:, :1, :1] + block_starts):
        return None
    picks = np.column_stack(np.unravel_index(indices[:, 0, 0], root_node.shape))
    is_in_first_block = picks[:, 1:].max() < stride
    if not is_in_first_block:
        return None
    return copied(root_node, origin, picks, stride, literal)
