"""PyTorch's pools in the geometry of darknet's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.formats.layer import Shape
from harness.formats.size_limits import ONE_SIZE
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import NO_PADS, Node
from harness.tracing.lowering.idioms import both_axes
from harness.tracing.recording.record import Op


@dataclass(frozen=True)
class _Window:
    size: tuple[int, int]  # for the rows, and for the columns
    stride: tuple[int, int]


def pool(input_node: Node, op: Op, shape: Shape) -> Node | None:
    """Return the node for a pool whose result has this shape, or None if darknet has none."""
    window = _window(op, input_node.shape, shape)
    if not window:
        return _irregular_pool(input_node, op, shape)
    own_y, own_x = both_axes(op.args.get("padding", [0]))
    merged_pads = op.args.get("pads", NO_PADS)  # see `idioms.simplified`
    is_dilated = both_axes(op.args.get("dilation", [1])) != (1, 1)
    is_padded_twice = own_y and any(merged_pads)
    if is_dilated or is_padded_twice or op.args.get("divisor_override"):
        return None
    if window.size == (1, 1) and shape == input_node.shape:
        return input_node
    is_padded = own_y or own_x or any(merged_pads)
    if window.size == input_node.shape[1:] and shape[1:] == (1, 1) and not is_padded:
        return _global_pool(input_node, op, shape)
    left, _, top, _ = merged_pads
    if window.size[0] != window.size[1] or own_y + top != own_x + left:
        return None
    return _sliding_pool(input_node, op, shape, window, before=own_y + top)


def _is_max(op: Op) -> bool:
    return "max" in op.name


def _window(op: Op, input_shape: Shape, shape: Shape) -> _Window | None:
    """Return the pool's window. It is None for an adaptive pool whose windows are irregular."""
    if "kernel_size" in op.args:
        size = op.args["kernel_size"]
        return _Window(both_axes(size), both_axes(op.args["stride"] or size))
    rows = _adaptive_size_and_stride(input_shape[1], shape[1])
    columns = _adaptive_size_and_stride(input_shape[2], shape[2])
    if not rows or not columns:
        return None
    sizes, strides = zip(rows, columns, strict=True)
    return _Window(both_axes(sizes), both_axes(strides))


def _global_pool(input_node: Node, op: Op, shape: Shape) -> Node:
    if not _is_max(op):
        return Node("avgpool", [input_node], shape, op)
    # Darknet has no global max pool. This square window overhangs, and has room only once.
    _, height, width = input_node.shape
    overhang = abs(height - width)
    options = {
        "size": max(height, width) + overhang,
        "padding": 2 * overhang,
        "stride_y": overhang + 1,
        "stride_x": overhang + 1,
    }
    return Node("maxpool", [input_node], shape, op, options, size_step=ONE_SIZE)


def _sliding_pool(
    input_node: Node, op: Op, shape: Shape, window: _Window, before: int
) -> Node | None:
    """Return a pool whose first window starts `before` cells outside the map."""
    padding = _darknet_padding(input_node.shape, shape, window, before)
    if padding is None:
        return None
    options: dict[str, Any] = {
        "size": window.size[0],
        "stride_y": window.stride[0],
        "stride_x": window.stride[1],
        "padding": padding,
    }
    size_step = _size_step(op, window, padding)
    # Darknet ignores a pool's padding, so we note where the model's counts as zeros.
    if _is_max(op):
        pads_with_zeros = op.args.get("fill") == 0 and any(op.args["pads"])
        may_be_negative = input_node.activation not in ("relu", "relu6")
        if pads_with_zeros and may_be_negative:
            options["zeros"] = op.args["pads"]
        return Node("maxpool", [input_node], shape, op, options, size_step=size_step)
    if before and op.args["count_include_pad"]:
        if padding % 2:
            return None
        options["zeros"] = (before,) * 4
    return Node("local_avgpool", [input_node], shape, op, options, size_step=size_step)


def _size_step(op: Op, window: _Window, padding: int) -> int | None:
    """Return the stride, if `padding` is right only for sides that leave the same remainder."""
    own_y, own_x = both_axes(op.args.get("padding", [0]))
    left, right, top, bottom = op.args.get("pads", NO_PADS)
    stated = (2 * own_y + top + bottom, 2 * own_x + left + right)
    for cells, stride in zip(stated, window.stride, strict=True):
        rounding = stride - 1 if op.args.get("ceil_mode") else 0
        if cells + rounding != padding:
            return math.lcm(*window.stride)
    return None


def _darknet_padding(input_shape: Shape, shape: Shape, window: _Window, before: int) -> int | None:
    """Return the `padding` that gives this shape. In darknet it counts both sides together.

    Darknet starts at −(padding // 2), and an odd padding adds a cell at the far end.
    """
    _, height, width = input_shape
    size = window.size[0]
    for padding in (2 * before, 2 * before + 1):
        rows = (height + padding - size) // window.stride[0] + 1
        columns = (width + padding - size) // window.stride[1] + 1
        every_window_meets_the_map = padding <= 2 * (size - 1)
        if (rows, columns) == shape[1:] and every_window_meets_the_map:
            return padding
    return None


def _irregular_pool(input_node: Node, op: Op, shape: Shape) -> Node:
    """Return the node for an adaptive pool that no pool of darknet's matches.

    It is usually foreign, but `folding.fold_adaptive_average` may yet remove it.
    """
    _, height, width = input_node.shape
    _, rows, columns = shape
    factor = rows // height
    if (rows, columns) == (factor * height, factor * width):
        node = graph.enlarged(input_node, op, factor)
    else:
        what = f"adaptive pooling from {height}×{width} to {rows}×{columns} cells"
        node = graph.foreign([input_node], shape, op, what)
        node.options["fix"] = (
            f"Choose a --size at which this map is a multiple of {rows}×{columns} cells."
        )
    if not _is_max(op):
        node.shares = (_shares(height, rows), _shares(width, columns))
    return node


def _adaptive_windows(length: int, count: int) -> list[range]:
    """Return the cells in each of the `count` windows that torch lays over `length` cells."""
    return [
        range(number * length // count, math.ceil((number + 1) * length / count))
        for number in range(count)
    ]


def _adaptive_size_and_stride(length: int, count: int) -> tuple[int, int] | None:
    """Return None unless the windows have one size, and are evenly spaced."""
    windows = _adaptive_windows(length, count)
    size = len(windows[0])
    stride = windows[1].start if count > 1 else 1
    regular = [range(number * stride, number * stride + size) for number in range(count)]
    return (size, stride) if stride > 0 and windows == regular else None


def _shares(length: int, count: int) -> np.ndarray:
    """Return a row for each adaptive window, with the weight of each cell in its average."""
    shares = np.zeros((count, length))
    for row, window in zip(shares, _adaptive_windows(length, count), strict=True):
        row[window.start : window.stop] = 1 / len(window)
    return shares
