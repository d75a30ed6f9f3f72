"""The graph of a traced model: nodes that are nearly darknet's layers, and ways to build them.

Each builder takes an `origin`, which is the traced operation that the new node is made for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.formats.layer import Shape, dims
from harness.formats.params import Params
from harness.tracing.recording.record import Op, Value

# The most values in a kernel that a rewrite builds: 128 MiB, or a 1×1 kernel on 5,792 channels.
LARGEST_KERNEL = 1 << 25
# A kernel of the model's own may always grow this much, as a padded 1×1 does when it becomes 3×3.
_LARGEST_GROWTH = 9

Pads = tuple[int, ...]  # left, right, top and bottom, as in `torch.nn.functional.pad`
NO_PADS: Pads = (0, 0, 0, 0)


@dataclass(eq=False)
class Node:
    """A layer to be, which names its inputs directly and not by their numbers."""

    kind: str  # a layer kind, "image", or "foreign" for what darknet lacks
    inputs: list["Node"]  # in the order of `Layer.input_indices`
    shape: Shape
    origin: Op
    # Mostly the keys of its cfg section. Others are for later stages:
    # - "slope" and "bounds" belong to an activation that `rewrite` may have to build.
    # - "zeros" is a pool's padding, if that has to count as zeros.
    # - "what", "needs" and "fix" are the words for refusing a foreign node.
    options: dict[str, Any] = field(default_factory=dict)
    params: Params | None = None
    tap: Value | None = None  # the traced value that equals this node's output
    activator: Op | None = None  # where its activation comes from
    moved: np.ndarray | None = None  # if it only moves values: the index of each in its input
    altered: bool = False  # its arrays are no longer the module's own
    # If it only reorders another node's channels: that node, and where each channel is in it.
    reordered: tuple["Node", np.ndarray] | None = None
    # If it only averages cells: the share of each input cell in each output cell, by axis.
    shares: tuple[np.ndarray, np.ndarray] | None = None
    # If it is right only for some sizes of its first input: the step of that `SizeLimit`.
    size_step: int | None = None

    @property
    def activation(self) -> str:
        return str(self.options.get("activation", "linear"))


def in_order(ends: list[Node]) -> list[Node]:
    """Return the nodes that these need, each after its inputs and otherwise as the model ran."""
    order = []
    seen: set[Node] = set()
    stack = [(end, False) for end in reversed(ends)]
    while stack:
        node, inputs_are_done = stack.pop()
        if inputs_are_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            latest_first = sorted(node.inputs, key=lambda other: -other.origin.number)
            stack += [(input_node, False) for input_node in latest_first]
    return order


def is_affordable(kernel_shape: Sequence[int], replaced: int = 0) -> bool:
    """Return whether a rewrite may build this kernel, in place of one with `replaced` values."""
    return math.prod(kernel_shape) <= max(LARGEST_KERNEL, _LARGEST_GROWTH * replaced)


def foreign(input_nodes: list[Node], shape: Shape, origin: Op, what: str) -> Node:
    """Return a node that no layer computes. `what` names it in the refusal."""
    return Node("foreign", input_nodes, shape, origin, {"what": what})


def oversized(
    input_node: Node, shape: Shape, origin: Op, what: str, kernel_shape: tuple[int, ...]
) -> Node:
    """Return a foreign node in place of a rewrite whose kernel would be too large."""
    node = foreign([input_node], shape, origin, what)
    node.options["needs"] = f"a kernel of {dims(kernel_shape)} values"
    return node


def convolution(
    input_node: Node,
    origin: Op,
    params: Params,
    stride: tuple[int, int] = (1, 1),
    pads: Pads = NO_PADS,
    dilation: tuple[int, int] = (1, 1),
) -> Node:
    """Return a convolution in darknet's terms: a square kernel, padded alike on all sides.

    Any other kernel is replaced in `params` by a larger one that is filled up with zeros.
    """
    kernel = params.arrays["kernel"]
    filters, per_group, kernel_rows, kernel_columns = kernel.shape
    channels, height, width = input_node.shape
    left, right, top, bottom = pads
    # The cells that one window spans, less the padding.
    extent_y = (kernel_rows - 1) * dilation[0] + 1 - top - bottom
    extent_x = (kernel_columns - 1) * dilation[1] + 1 - left - right
    shape = (filters, (height - extent_y) // stride[0] + 1, (width - extent_x) // stride[1] + 1)
    node = Node("convolutional", [input_node], shape, origin, params=params)
    what = f"a {kernel_rows}×{kernel_columns} kernel with this padding"
    if extent_y != extent_x or min(pads) < 0:
        node.kind = "foreign"
        node.options["what"] = what
        return node

    size = kernel_rows
    padding = max(pads)
    tap_distance = dilation[0] if size > 1 else 1
    if not _is_darknets_window(kernel, pads, dilation):
        if extent_y + 2 * padding == 1:  # darknet cannot pad a 1×1 kernel
            padding += 1
        size = extent_y + 2 * padding
        filled_shape = (filters, per_group, size, size)
        if not is_affordable(filled_shape, kernel.size):
            return oversized(input_node, shape, origin, what, filled_shape)
        corner = (padding - top, padding - left)
        params.arrays["kernel"] = zero_filled(kernel, size, dilation, corner)
        tap_distance = 1
        node.altered = True
    node.options = {
        "size": size,
        "padding": padding // tap_distance,  # darknet multiplies it by the dilation
        "stride_y": stride[0],
        "stride_x": stride[1],
        "groups": channels // per_group,
        "dilation": tap_distance,
    }
    return node


def _is_darknets_window(kernel: np.ndarray, pads: Pads, dilation: tuple[int, int]) -> bool:
    """Return whether a [convolutional] section can state this kernel and padding as they are."""
    rows, columns = kernel.shape[2:]
    if rows != columns or dilation[0] != dilation[1] or min(pads) != max(pads):
        return False
    padding = pads[0]
    if rows == 1:
        return padding == 0
    is_centred = 2 * padding == (rows - 1) * dilation[0]
    return dilation[0] == 1 or is_centred


def zero_filled(
    kernel: np.ndarray, size: int, dilation: tuple[int, int], corner: tuple[int, int] = (0, 0)
) -> np.ndarray:
    """Return a square kernel of zeros, with this one's taps `dilation` apart from `corner` on."""
    filters, per_group, rows, columns = kernel.shape
    filled = np.zeros((filters, per_group, size, size), np.float32)
    taps = filled[:, :, corner[0] :: dilation[0], corner[1] :: dilation[1]]
    taps[:, :, :rows, :columns] = kernel
    return filled


def synthetic_conv(
    input_node: Node,
    origin: Op,
    kernel: np.ndarray,
    bias: Any = None,
    activation: str = "linear",
    stride: tuple[int, int] = (1, 1),
    pads: Pads = NO_PADS,
) -> Node:
    """Return a convolution whose arrays are ours, not the model's.

    The kernel's shape decides the groups.
    """
    arrays = {"kernel": kernel.astype(np.float32)}
    if bias is not None:
        arrays["bias"] = np.broadcast_to(bias, len(kernel)).astype(np.float32)
    node = convolution(input_node, origin, Params(arrays), stride, pads)
    node.altered = True
    if activation != "linear":
        node.options["activation"] = activation
    return node


def affine(
    input_node: Node,
    origin: Op,
    gain: Any = 1.0,
    offset: Any = 0.0,
    activation: str = "linear",
    pads: Pads = NO_PADS,
) -> Node:
    """Return gain · x + offset for each channel, as a depthwise convolution."""
    gains = np.ones(input_node.shape[0], np.float32) * gain
    kernel = gains.reshape(-1, 1, 1, 1)
    return synthetic_conv(input_node, origin, kernel, offset, activation, pads=pads)


def ones_like(input_node: Node, origin: Op) -> Node:
    """Return one channel of ones. Darknet has no constants, so it is a blank kernel's bias."""
    blank = np.zeros((1, input_node.shape[0], 1, 1))
    return synthetic_conv(input_node, origin, blank, bias=1.0)


def part(input_node: Node, origin: Op, count: int, number: int) -> Node:
    """Return one of `count` equal parts of the channels, as a grouped route."""
    if count == 1:
        return input_node
    channels, height, width = input_node.shape
    shape = (channels // count, height, width)
    return Node("route", [input_node], shape, origin, {"groups": count, "group_id": number})


def joined(nodes: list[Node], origin: Op) -> Node:
    """Return the nodes' channels one after another, as a route."""
    if len(nodes) == 1:
        return nodes[0]
    channels = sum(node.shape[0] for node in nodes)
    _, height, width = nodes[0].shape
    return Node("route", nodes, (channels, height, width), origin)


def total(nodes: list[Node], origin: Op) -> Node:
    """Return the nodes' sum, two at a time, since the original and OpenCV add no more."""
    result = nodes[0]
    for node in nodes[1:]:
        result = Node("shortcut", [result, node], node.shape, origin)
    return result


def product(gate: Node, gated: Node, origin: Op) -> Node:
    """Return the product of two nodes of one shape, value by value."""
    return Node("sam", [gate, gated], gated.shape, origin)


def enlarged(input_node: Node, origin: Op, factor: int) -> Node:
    """Return the map with each cell repeated in a square block, which is nearest upsampling."""
    channels, height, width = input_node.shape
    shape = (channels, factor * height, factor * width)
    return Node("upsample", [input_node], shape, origin, {"stride": factor})
