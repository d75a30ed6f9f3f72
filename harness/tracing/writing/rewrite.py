"""Replace what a fork lacks or misreads with layers that compute exactly the same."""

import math

import numpy as np

from harness.formats.kinds import ACTIVATIONS, CV, P
from harness.formats.params import Params
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op

# Three layers in a row can clamp, but round each value as if it were as large as the bounds.
# Up to this bound that is an error of at most 3e-5.
WIDEST_SHORT_CLAMP = 256
_RELIE_SLOPE = 0.01


def rewrite(ends: list[Node], fork: str, widest_short_clamp: float) -> list[Node]:
    """The ends of the new graph. The old one is used up."""
    now: dict[Node, Node] = {}
    nodes = graph.in_order(ends)
    gates = set(graph.in_order([n.sources[0] for n in nodes if n.kind == "scale_channels"]))
    for old in nodes:
        is_pointwise = old.kind == "connected" and old.sources[0].shape[1:] == (1, 1)
        if is_pointwise and (old in gates or fork == CV):
            _make_convolution(old)
        old.sources = [now[source] for source in old.sources]
        tap = old.tap
        activator = old.activator
        activation = {
            k: old.options.pop(k) for k in ("activation", "slope", "bounds") if k in old.options
        }
        old.tap = None
        node = _layer(old, fork)
        node.activator = activator
        now[old] = _activated(node, fork, widest_short_clamp, **activation) if activation else node
        now[old].tap = tap
    return [now[end] for end in ends]


def _make_convolution(node: Node) -> None:
    """OpenCV misreads a connected layer's batch norm, and cannot use its output as an image."""
    assert node.params
    node.params.arrays["kernel"] = node.params.arrays["kernel"][:, :, None, None]
    node.kind = "convolutional"
    node.options |= graph.convolution(node.sources[0], node.origin, node.params).options


def _layer(node: Node, fork: str) -> Node:
    if node.kind == "image":
        return node
    source, options, origin = node.sources[0], node.options, node.origin
    stride = options.get("stride_y", 1), options.get("stride_x", 1)
    if node.kind == "batchnorm" and node.params:  # only one fork can run it alone
        node.params.arrays["kernel"] = np.ones((node.shape[0], 1, 1, 1), np.float32)
        node = graph.convolution(source, origin, node.params)
        node.altered = True
    elif node.kind == "local_avgpool" and (options.get("zeros") or not options["padding"]):
        size, pads = options["size"], options.get("zeros", (0, 0, 0, 0))
        kernel = np.full((node.shape[0], 1, size, size), size**-2.0, np.float32)
        node = graph.convolution(source, origin, Params({"kernel": kernel}), stride, pads)
    elif node.kind == "maxpool" and (pads := options.pop("zeros", None)):
        node.sources, options["padding"] = [graph.affine(source, origin, pads=pads)], 0
    elif fork not in (P, CV):
        return node
    elif node.kind == "route" and options and fork == P:
        picks = np.zeros((node.shape[0], 3), int)
        picks[:, 0] = options["group_id"] * len(picks) + np.arange(len(picks))
        node = graph.selection(source, origin, picks)
    elif node.kind == "convolutional" and node.params and (step := options["dilation"]) > 1:
        kernel, size = node.params.arrays["kernel"], (options["size"] - 1) * step + 1
        if not graph.fits((*kernel.shape[:2], size, size), kernel.size):
            return node  # it is left to the forks that have dilation
        node.params.arrays["kernel"] = np.zeros((*kernel.shape[:2], size, size), np.float32)
        node.params.arrays["kernel"][:, :, ::step, ::step] = kernel
        options |= {"size": size, "padding": size // 2, "dilation": 1}
        node.altered = True
    elif node.kind == "convolutional" and options["size"] == 1 and stride != (1, 1) and fork == P:
        window = {"size": 1, "padding": 0, "stride_y": stride[0], "stride_x": stride[1]}
        node.sources = [
            Node("maxpool", [source], (source.shape[0], *node.shape[1:]), origin, window)
        ]
        options |= {"stride_y": 1, "stride_x": 1}
    return node


def _activated(
    node: Node,
    fork: str,
    widest_short_clamp: float,
    activation: str,
    slope: float | np.ndarray | None = None,
    bounds: tuple[float, float] | None = None,
) -> Node:
    origin = node.activator or node.origin
    is_built_in = fork in ACTIVATIONS.get(activation, ())
    if activation == "relie" and not is_built_in:
        slope = _RELIE_SLOPE
    if slope is not None:  # x + (1 − slope) · relu(−x)
        negative = graph.affine(_relu(node, origin, -1.0), origin, 1 - slope)
        return Node("shortcut", [negative, node], node.shape, origin)
    if activation in ("hard-sigmoid", "hard-swish"):
        gate = _capped(_relu(node, origin, 1 / 6, 0.5), origin, 0, 1)
        if activation == "hard-sigmoid":
            return gate
        return Node("sam", [gate, node], node.shape, origin)
    if bounds and not is_built_in:
        return _clamped(node, origin, *bounds, widest_short_clamp)
    if node.kind == "connected" and activation in ("swish", "mish"):  # it would give zeros
        node = graph.affine(node, origin)
        node.activator = origin
    node.options["activation"] = activation
    return node


def _relu(source: Node, origin: Op, gain: float = 1.0, offset: float = 0.0) -> Node:
    """relu(gain · x + offset)"""
    result = graph.affine(source, origin, gain, offset)
    result.options["activation"] = "relu"
    return result


def _clamped(node: Node, origin: Op, low: float, high: float, widest_short: float) -> Node:
    """By ReLUs alone, which every fork has."""
    if low == 0:
        node.options["activation"] = "relu"
    if max(abs(low), abs(high)) <= widest_short:
        raised = node if low == 0 else _relu(node, origin, 1.0, -low)
        return _capped(raised, origin, low, high)
    # x + relu(low − x) − relu(x − high) adds only zeros to a value within the bounds.
    if low not in (0, -math.inf):
        shortfall = _relu(node, origin, -1.0, low)
        node = Node("shortcut", [shortfall, node], node.shape, origin)
    if high != math.inf:
        excess = graph.affine(_relu(node, origin, 1.0, -high), origin, -1.0)
        node = Node("shortcut", [excess, node], node.shape, origin)
    return node


def _capped(raised: Node, origin: Op, low: float, high: float) -> Node:
    """clamp(x, low, high), from relu(x − low)."""
    headroom = _relu(raised, origin, -1.0, high - low)
    return graph.affine(headroom, origin, -1.0, high)
