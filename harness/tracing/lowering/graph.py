"""A traced model as nodes that are nearly darknet's layers, and exact ways to combine them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from harness.formats.layer import Shape, dims
from harness.formats.params import Params, per_filter
from harness.tracing.recording.record import Op, Value

# The most values in a kernel that a rewrite builds: 128 MiB, or a 1×1 kernel on 5,792 channels.
LARGEST_KERNEL = 1 << 25
# A kernel of the model's own may always grow this much, as a padded 1×1 does when it becomes 3×3.
_LARGEST_GROWTH = 9


@dataclass(eq=False)
class Node:
    kind: str  # a layer kind, "image", or "foreign" for what darknet lacks
    sources: list["Node"]
    shape: Shape
    origin: Op
    options: dict[str, Any] = field(default_factory=dict)
    params: Params | None = None
    tap: Value | None = None  # the traced value that equals this node's output
    activator: Op | None = None  # where its activation comes from
    moved: np.ndarray | None = None  # if it only moves values: the source index of each
    altered: bool = False  # its arrays are no longer the module's own
    # If it only reorders another node's channels: that node, and where each channel is in it.
    reordered: tuple["Node", np.ndarray] | None = None
    # If it only averages cells: the share of each input cell in each output cell, by axis.
    shares: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def activation(self) -> str:
        return str(self.options.get("activation", "linear"))


def fits(shape: Sequence[int], replaced: int = 0) -> bool:
    """Whether a rewrite may build this kernel, in place of one with `replaced` values."""
    return math.prod(shape) <= max(LARGEST_KERNEL, _LARGEST_GROWTH * replaced)


def foreign(sources: list[Node], shape: Shape, origin: Op, what: str) -> Node:
    return Node("foreign", sources, shape, origin, {"what": what})


def oversized(source: Node, shape: Shape, origin: Op, what: str, kernel: tuple[int, ...]) -> Node:
    """Stands for a rewrite whose kernel does not fit."""
    node = foreign([source], shape, origin, what)
    node.options["needs"] = f"a kernel of {dims(kernel)} values"
    return node


def convolution(
    source: Node,
    origin: Op,
    params: Params,
    stride: tuple[int, int] = (1, 1),
    pads: tuple[int, ...] = (0, 0, 0, 0),
    dilation: tuple[int, int] = (1, 1),
) -> Node:
    """`pads` is left, right, top, bottom. Zeros make the kernel square and its padding even."""
    kernel = params.arrays["kernel"]
    filters, per_group, kernel_rows, kernel_columns = kernel.shape
    channels, height, width = source.shape
    left, right, top, bottom = pads
    span_y = (kernel_rows - 1) * dilation[0] + 1
    span_x = (kernel_columns - 1) * dilation[1] + 1
    rows = (height + top + bottom - span_y) // stride[0] + 1
    columns = (width + left + right - span_x) // stride[1] + 1
    shape = filters, rows, columns
    what = f"a {kernel_rows}×{kernel_columns} kernel with this padding"
    node = Node("convolutional", [source], shape, origin, params=params)
    if span_y - top - bottom != span_x - left - right or min(pads) < 0:
        return replace(node, kind="foreign", options={"what": what})

    padding = max(pads)
    step = dilation[0] if kernel_rows > 1 else 1
    is_square = kernel_rows == kernel_columns and dilation[0] == dilation[1]
    is_padded_pointwise = kernel_rows == 1 and padding > 0
    is_off_centre = step > 1 and 2 * padding != span_y - 1
    if not is_square or min(pads) != padding or is_padded_pointwise or is_off_centre:
        if span_y + 2 * padding - top - bottom == 1:  # darknet cannot pad a 1×1 kernel
            padding += 1
        size = span_y + 2 * padding - top - bottom
        filled_shape = filters, per_group, size, size
        if not fits(filled_shape, kernel.size):
            return oversized(source, shape, origin, what, filled_shape)
        filled = np.zeros(filled_shape, np.float32)
        taps = filled[:, :, padding - top :: dilation[0], padding - left :: dilation[1]]
        taps[:, :, :kernel_rows, :kernel_columns] = kernel
        params.arrays["kernel"] = filled
        step = 1
        node.altered = True
    node.options = {"size": params.arrays["kernel"].shape[2], "padding": padding // step}
    node.options |= {"stride_y": stride[0], "stride_x": stride[1]}
    node.options |= {"groups": channels // per_group, "dilation": step}
    return node


def made_up(
    source: Node,
    origin: Op,
    kernel: np.ndarray,
    bias: Any = None,
    activation: str = "linear",
    **window: Any,
) -> Node:
    """A convolution whose arrays are ours. `window` is as for `convolution`."""
    arrays = {"kernel": kernel.astype(np.float32)}
    if bias is not None:
        arrays["bias"] = np.broadcast_to(bias, len(kernel)).astype(np.float32)
    node = convolution(source, origin, Params(arrays), **window)
    node.altered = True
    if activation != "linear":
        node.options["activation"] = activation
    return node


def affine(source: Node, origin: Op, gain: Any = 1.0, offset: Any = 0.0, **window: Any) -> Node:
    """gain · x + offset for each channel, as a depthwise convolution."""
    kernel = (np.ones(source.shape[0], np.float32) * gain).reshape(-1, 1, 1, 1)
    return made_up(source, origin, kernel, offset, **window)


def selection(source: Node, origin: Op, picks: np.ndarray, stride: int = 1) -> Node:
    """One convolution that copies. Each row of `picks` is a channel, a row and a column.

    Its kernel grows with the square of the channels. `copying.copied` is cheaper.
    """
    channels, height, width = source.shape
    size = int(picks[:, 1:].max()) + 1
    kernel_shape = len(picks), channels, size, size
    if not fits(kernel_shape):
        shape = len(picks), (height - size) // stride + 1, (width - size) // stride + 1
        return oversized(source, shape, origin, "this rearrangement", kernel_shape)
    kernel = np.zeros(kernel_shape, np.float32)
    kernel[np.arange(len(picks)), *picks.T] = 1
    return made_up(source, origin, kernel, stride=(stride, stride))


def part(source: Node, origin: Op, count: int, number: int) -> Node:
    """One of `count` equal runs of the channels."""
    if count == 1:
        return source
    channels, height, width = source.shape
    shape = channels // count, height, width
    return Node("route", [source], shape, origin, {"groups": count, "group_id": number})


def joined(nodes: list[Node], origin: Op) -> Node:
    """Their channels, one after another."""
    if len(nodes) == 1:
        return nodes[0]
    channels = sum(node.shape[0] for node in nodes)
    return Node("route", nodes, (channels, *nodes[0].shape[1:]), origin)


def total(nodes: list[Node], origin: Op) -> Node:
    """Their sum, two at a time, since the original and OpenCV add no more."""
    result = nodes[0]
    for node in nodes[1:]:
        result = Node("shortcut", [result, node], node.shape, origin)
    return result


def product(gate: Node, source: Node, origin: Op) -> Node:
    return Node("sam", [gate, source], source.shape, origin)


def enlarged(source: Node, origin: Op, factor: int) -> Node:
    """Each cell repeated in a square block."""
    channels, height, width = source.shape
    shape = channels, factor * height, factor * width
    return Node("upsample", [source], shape, origin, {"stride": factor})


def ones_like(source: Node, origin: Op) -> Node:
    """One channel of ones. Darknet has no constants, so this is the bias of a blank kernel."""
    return made_up(source, origin, np.zeros((1, source.shape[0], 1, 1)), 1.0)


def rescale(node: Node, gain: Any, offset: Any) -> None:
    """Make a node with no activation output gain · y + offset."""
    assert node.params
    a, ones = node.params.arrays, np.ones(node.shape[0], np.float32)
    gain, offset = (ones * gain).astype(np.float32), (ones * offset).astype(np.float32)
    if node.params.normalised:
        a["gamma"], a["beta"] = a["gamma"] * gain, a["beta"] * gain + offset
    else:
        a["kernel"] = a["kernel"] * per_filter(gain, a["kernel"])
        a["bias"] = a.get("bias", 0) * gain + offset
    node.altered = True


def absorb(node: Node) -> bool:
    """Fold the made-up 1×1 layer that a convolution reads into its kernel, if that is exact."""
    before = node.sources[0]
    if node.kind != "convolutional" or node.options["groups"] > 1 or not node.params:
        return False
    if before.reordered:
        unordered, positions = before.reordered
        node.params.arrays["kernel"] = node.params.arrays["kernel"][:, np.argsort(positions)]
        node.sources = [unordered]
        node.altered = True
        return True
    if before.kind != "convolutional" or not before.params or before.params.keys:
        return False
    inner, a = before.params.arrays, node.params.arrays
    offset = inner.get("bias", np.zeros(before.shape[0], np.float32))
    plain = before.activation == "linear" and before.shape == before.sources[0].shape
    if not (plain and before.altered and before.options["size"] == 1) or before.params.normalised:
        return False
    if offset.any():
        if node.options["padding"]:  # the padding would have to be shifted too
            return False
        a["bias"] = a.get("bias", 0) + a["kernel"].sum((2, 3)) @ offset
    matrix = inner["kernel"][:, :, 0, 0]
    groups = before.options["groups"]
    blocks = matrix.reshape(groups, -1, matrix.shape[1])
    shape = a["kernel"].shape
    by_group = a["kernel"].reshape(shape[0], groups, -1, *shape[2:])
    a["kernel"] = np.einsum("ngchw,gcd->ngdhw", by_group, blocks).reshape(shape)
    node.sources, node.altered = before.sources, True
    return True


def in_order(ends: list[Node]) -> list[Node]:
    """The nodes that these need, each after its sources and otherwise as the model ran them."""
    seen: set[Node] = set()
    order, todo = [], [(end, False) for end in reversed(ends)]
    while todo:
        node, ready = todo.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            todo.append((node, True))
            todo += [(s, False) for s in sorted(node.sources, key=lambda s: -s.origin.number)]
    return order
