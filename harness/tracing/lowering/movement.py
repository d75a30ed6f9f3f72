"""Views, slices and shuffles. Replaying them on indices shows what they amount to."""

import math

import numpy as np
import torch

from harness.formats.layer import Shape
from harness.tracing.lowering import graph
from harness.tracing.lowering.copying import copied
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op, Value

_SAME = {"clone", "alias", "detach", "_to_copy"}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
_SHUFFLES = {"permute", "transpose", "t", "slice", "select", "split", "split_with_sizes", "unbind"}
_SHUFFLES |= {"expand", "repeat", "flip", "index", "index_select", "as_strided"}
_SHUFFLES |= {"pixel_unshuffle", "channel_shuffle"}


def moves(op: Op) -> bool:
    exact = op.args.get("dtype") in (None, torch.float32, torch.float64)
    named = op.name in _SAME | _RESHAPES | _SHUFFLES
    return named and exact and op.inputs == [op.args["self"]]


def root(value: Value) -> Value:
    while moves(value.op):
        value = value.op.args["self"]
    return value


def _indices(value: Value) -> torch.Tensor:
    op = value.op
    if not moves(op):
        return torch.arange(math.prod(value.shape), dtype=torch.int32).view(value.shape)
    source = _indices(op.args["self"])
    if op.name in _SAME | _RESHAPES:
        return source.reshape(value.shape)
    result = op.function(**op.args | {"self": source.clone()})
    return result if isinstance(result, torch.Tensor) else result[value.slot]


def moved(source: Node, value: Value, literal: bool = False) -> Node:
    """The node for `value`, whose root is `source`. That is `source` itself if nothing moved."""
    step = value
    while step.op.name in _SAME | _RESHAPES and moves(step.op):
        step = step.op.args["self"]
    if not moves(step.op):
        return source
    index = _indices(value).numpy()
    if np.array_equal(index.ravel(), np.arange(math.prod(source.shape))):
        return source
    index = index.reshape(_node_shape(source, index.shape))
    node = _as_layers(source, step.op, index, literal) if index.size else None
    if node is None or node.shape != index.shape:
        what = f"this rearrangement (ending in {step.op.name})"
        node = graph.foreign([source], index.shape, step.op, what)
    node.tap = value
    node.moved = index
    return node


def _node_shape(source: Node, shape: tuple[int, ...]) -> Shape:
    size = math.prod(shape)
    stays_a_vector = source.shape[1:] == (1, 1) and size <= source.shape[0]
    keeps_the_cells = len(shape) == 5 and shape[3:] == source.shape[1:]
    if stays_a_vector or shape[:1] != (1,) or not (len(shape) == 4 or keeps_the_cells):
        return size, 1, 1
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _as_layers(source: Node, origin: Op, index: np.ndarray, literal: bool) -> Node | None:
    _, height, width = source.shape
    _, rows, columns = index.shape
    if rows > height:
        factor = rows // height
        cells = np.arange(math.prod(source.shape)).reshape(source.shape)
        is_enlarged = np.array_equal(index, cells.repeat(factor, 1).repeat(factor, 2))
        return graph.enlarged(source, origin, factor) if is_enlarged else None
    stride = math.ceil(height / rows)
    grid = stride * (np.arange(rows)[:, None] * width + np.arange(columns))
    if not np.array_equal(index, index[:, :1, :1] + grid):
        return None
    picks = np.column_stack(np.unravel_index(index[:, 0, 0], source.shape))
    if picks[:, 1:].max() >= stride:
        return None
    return copied(source, origin, picks, stride, literal)
