"""Views, slices and shuffles. Replaying them on indices shows what they amount to."""

import math

import numpy as np
import torch

from harness.tracing.graph import Node, selection
from harness.tracing.record import Op, Value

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


def moved(source: Node, value: Value) -> Node:
    """The node for `value`, whose root is `source`. That is `source` itself if nothing moved."""
    step = value
    while step.op.name in _SAME | _RESHAPES and moves(step.op):
        step = step.op.args["self"]
    if not moves(step.op):
        return source
    index = _indices(value).numpy()
    if np.array_equal(index.ravel(), np.arange(math.prod(source.shape))):
        return source
    index = index[0] if index.ndim == 4 and len(index) == 1 else index.reshape(-1, 1, 1)
    node = _as_layer(source, step.op, index) if index.size else None
    if node is None or node.shape != index.shape:
        what = {"what": f"this rearrangement (ending in {step.op.name})"}
        node = Node("foreign", [source], index.shape, step.op, what)
    node.tap, node.moved = value, index
    return node


def _as_layer(source: Node, origin: Op, index: np.ndarray) -> Node | None:
    (c, h, w), (n, rows, columns) = source.shape, index.shape
    if rows > h:
        factor = rows // h
        grown = np.arange(c * h * w).reshape(c, h, w).repeat(factor, 1).repeat(factor, 2)
        node = Node("upsample", [source], (c, rows, columns), origin, {"stride": factor})
        return node if np.array_equal(index, grown) else None
    stride = math.ceil(h / rows)
    grid = stride * (np.arange(rows)[:, None] * w + np.arange(columns))
    if not np.array_equal(index, index[:, :1, :1] + grid):
        return None
    picks = np.column_stack(np.unravel_index(index[:, 0, 0], source.shape))
    first = int(picks[0, 0])
    is_part = np.array_equal(picks[:, 0], first + np.arange(n)) and c % n == 0 and first % n == 0
    if is_part and (rows, columns) == (h, w):
        return Node(
            "route", [source], (n, h, w), origin, {"groups": c // n, "group_id": first // n}
        )
    return selection(source, origin, picks, stride) if picks[:, 1:].max() < stride else None
