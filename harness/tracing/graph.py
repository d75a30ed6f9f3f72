"""A traced model as nodes that are nearly darknet's layers, and exact ways to combine them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.formats.layer import Shape
from harness.formats.params import Params, per_filter
from harness.tracing.record import Op, Value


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

    @property
    def activation(self) -> str:
        return str(self.options.get("activation", "linear"))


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
    (n, per_group, kh, kw), (c, h, w) = kernel.shape, source.shape
    left, right, top, bottom = pads
    span = (kh - 1) * dilation[0] + 1, (kw - 1) * dilation[1] + 1
    h, w = (h + top + bottom - span[0]) // stride[0], (w + left + right - span[1]) // stride[1]
    node = Node("convolutional", [source], (n, h + 1, w + 1), origin, params=params)
    if span[0] - top - bottom != span[1] - left - right or min(pads) < 0:
        node.kind, node.options["what"] = "foreign", f"a {kh}×{kw} kernel with this padding"
        return node
    padding, step = max(pads), dilation[0] if kh > 1 else 1
    even = kh == kw and dilation[0] == dilation[1] and min(pads) == padding
    if not even or (kh == 1 and padding) or (step > 1 and 2 * padding != span[0] - 1):
        padding += span[0] + 2 * padding - top - bottom == 1  # darknet cannot pad a 1×1 kernel
        size = span[0] + 2 * padding - top - bottom
        spread = np.zeros((n, per_group, size, size), np.float32)
        rows = spread[:, :, padding - top :: dilation[0], padding - left :: dilation[1]]
        rows[:, :, :kh, :kw] = kernel
        params.arrays["kernel"], step, node.altered = spread, 1, True
    node.options = {"size": params.arrays["kernel"].shape[2], "padding": padding // step}
    node.options |= {"stride_y": stride[0], "stride_x": stride[1]}
    node.options |= {"groups": c // per_group, "dilation": step}
    return node


def affine(source: Node, origin: Op, gain: Any = 1.0, offset: Any = 0.0, **window: Any) -> Node:
    """gain · x + offset for each channel, as a depthwise convolution."""
    ones = np.ones(source.shape[0], np.float32)
    arrays = {"kernel": (ones * gain).reshape(-1, 1, 1, 1), "bias": ones * offset}
    params = Params({name: array.astype(np.float32) for name, array in arrays.items()})
    node = convolution(source, origin, params, **window)
    node.altered = True
    return node


def selection(source: Node, origin: Op, picks: np.ndarray, stride: int = 1) -> Node:
    """A convolution that copies. Each row of `picks` is a channel, a row and a column."""
    size = picks[:, 1:].max() + 1
    kernel = np.zeros((len(picks), source.shape[0], size, size), np.float32)
    kernel[np.arange(len(picks)), *picks.T] = 1
    node = convolution(source, origin, Params({"kernel": kernel}), (stride, stride))
    node.altered = True
    return node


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
    if before.options["groups"] > 1:
        a["kernel"] = a["kernel"] * matrix[:, :, None]
    else:
        a["kernel"] = np.einsum("nchw,cd->ndhw", a["kernel"], matrix)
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
