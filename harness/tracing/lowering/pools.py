"""PyTorch's pools in the geometry of darknet's."""

import math
from typing import Any

import numpy as np

from harness.formats.layer import Shape
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op


def pair(values: Any) -> tuple[int, int]:
    return values[0], values[-1]


def _adaptive(length: int, count: int) -> tuple[int, int] | None:
    """The size and stride of adaptive windows, if they are regular."""
    starts = [i * length // count for i in range(count)]
    sizes = {math.ceil((i + 1) * length / count) - start for i, start in enumerate(starts)}
    stride = starts[1] if count > 1 else 1
    regular = len(sizes) == 1 and stride > 0 and starts == list(range(0, count * stride, stride))
    return (sizes.pop(), stride) if regular else None


def _shares(length: int, count: int) -> np.ndarray:
    """For each adaptive window, the weight of each cell in its average."""
    numbers = np.arange(count)[:, None]
    starts = numbers * length // count
    ends = -(-(numbers + 1) * length // count)
    cells = np.arange(length)
    return ((starts <= cells) & (cells < ends)) / (ends - starts)


def _irregular(source: Node, op: Op, shape: Shape) -> Node:
    """An adaptive pool that no pool of darknet's matches. A linear layer may yet absorb it."""
    _, height, width = source.shape
    _, rows, columns = shape
    factor = rows // height
    if (rows, columns) == (factor * height, factor * width):
        node = graph.enlarged(source, op, factor)
    else:
        what = f"adaptive pooling from {height}×{width} to {rows}×{columns} cells"
        node = graph.foreign([source], shape, op, what)
        node.options["fix"] = (
            f"Choose a --size at which this map is a multiple of {rows}×{columns} cells."
        )
    if "avg" in op.name:
        node.shares = _shares(height, rows), _shares(width, columns)
    return node


def pool(source: Node, op: Op, shape: Shape) -> Node | None:
    a, (_, h, w), is_max = op.args, source.shape, "max" in op.name
    if "kernel_size" in a:
        size, stride = pair(a["kernel_size"]), pair(a["stride"] or a["kernel_size"])
    elif (rows := _adaptive(h, shape[1])) and (columns := _adaptive(w, shape[2])):
        size, stride = (rows[0], columns[0]), (rows[1], columns[1])
    else:
        return _irregular(source, op, shape)
    (own_y, own_x), pads = pair(a.get("padding", [0])), a.get("pads", (0, 0, 0, 0))
    if pair(a.get("dilation", [1])) != (1, 1) or a.get("divisor_override") or (own_y and any(pads)):
        return None
    if size == (1, 1) and shape == source.shape:
        return source
    if size == (h, w) and shape[1:] == (1, 1) and not own_y + own_x + sum(pads):
        spare = abs(h - w)  # a square window that overhangs, and fits only once
        whole = {"size": max(h, w) + spare, "padding": 2 * spare}
        whole |= dict.fromkeys(("stride_y", "stride_x"), spare + 1)
        return Node(
            "maxpool" if is_max else "avgpool", [source], shape, op, whole if is_max else {}
        )
    before = own_y + pads[2]
    if size[0] != size[1] or before != own_x + pads[0]:
        return None
    # Darknet starts at -(padding // 2), and an odd padding adds a cell at the far end.
    for padding in (2 * before, 2 * before + 1):
        ends = [
            (side + padding - size[0]) // step + 1
            for side, step in zip((h, w), stride, strict=True)
        ]
        if ends == list(shape[1:]) and padding <= 2 * (size[0] - 1):
            options = {
                "size": size[0],
                "stride_y": stride[0],
                "stride_x": stride[1],
                "padding": padding,
            }
            if a.get("fill") == 0 and any(pads) and source.activation not in ("relu", "relu6"):
                options["zeros"] = pads  # which can win, unlike darknet's padding
            elif not is_max and before and a["count_include_pad"]:
                if padding % 2:
                    return None
                options["zeros"] = (before,) * 4
            return Node("maxpool" if is_max else "local_avgpool", [source], shape, op, options)
    return None
