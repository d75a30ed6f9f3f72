"""Build the activations that a fork lacks out of ReLUs, which every fork has."""

import math
from dataclasses import dataclass

import numpy as np

from harness.formats.kinds import ACTIVATIONS
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.idioms import RELIE_SLOPE
from harness.tracing.recording.record import Op

# Three layers in a row can clamp, but round each value as if it were as large as the bounds.
# Up to this bound that is an error of at most 3e-5.
WIDEST_SHORT_CLAMP = 256


@dataclass(frozen=True)
class Activation:
    """What `idioms.activation` put among a node's options."""

    name: str
    slope: float | np.ndarray | None  # below 0; an array has one for each channel
    bounds: tuple[float, float] | None


def take_activation(node: Node) -> Activation | None:
    """Remove the node's activation, and return it."""
    if "activation" not in node.options:
        return None
    return Activation(
        name=node.options.pop("activation"),
        slope=node.options.pop("slope", None),
        bounds=node.options.pop("bounds", None),
    )


def with_activation(
    node: Node, activation: Activation, fork: str, widest_short_clamp: float
) -> Node:
    """Return the node with this activation, or else the last of the nodes that compute it."""
    origin = node.activator or node.origin
    name = activation.name
    is_built_in = fork in ACTIVATIONS.get(name, ())
    if name == "relie" and not is_built_in:
        return _leaky(node, origin, RELIE_SLOPE)
    if activation.slope is not None:
        return _leaky(node, origin, activation.slope)
    if name == "hard-sigmoid":
        return _hard_sigmoid(node, origin)
    if name == "hard-swish":
        return graph.product(_hard_sigmoid(node, origin), node, origin)
    if activation.bounds and not is_built_in:
        low, high = activation.bounds
        is_narrow = max(abs(low), abs(high)) <= widest_short_clamp
        clamp = _short_clamp if is_narrow else _exact_clamp
        return clamp(node, origin, low, high)
    if node.kind == "connected" and name in ("swish", "mish"):  # it would give zeros
        node = graph.affine(node, origin)
        node.activator = origin
    node.options["activation"] = name
    return node


def _relu(node: Node, origin: Op, gain: float, offset: float = 0.0) -> Node:
    """Return relu(gain · x + offset)."""
    return graph.affine(node, origin, gain, offset, "relu")


def _leaky(node: Node, origin: Op, slope: float | np.ndarray) -> Node:
    """Return x + (1 − slope) · relu(−x)."""
    correction = graph.affine(_relu(node, origin, -1.0), origin, 1 - slope)
    return graph.total([correction, node], origin)


def _hard_sigmoid(node: Node, origin: Op) -> Node:
    """Return clamp(x / 6 + ½, 0, 1), which is PyTorch's definition."""
    return _capped(_relu(node, origin, 1 / 6, 0.5), origin, 0, 1)


def _short_clamp(node: Node, origin: Op, low: float, high: float) -> Node:
    """Return clamp(x, low, high) by layers in a row, with the error of `WIDEST_SHORT_CLAMP`."""
    if low == 0:
        node.options["activation"] = "relu"
    else:
        node = _relu(node, origin, 1.0, -low)
    return _capped(node, origin, low, high)


def _exact_clamp(node: Node, origin: Op, low: float, high: float) -> Node:
    """Return x + relu(low − x) − relu(x − high), which adds only zeros within the bounds."""
    if low == 0:
        node.options["activation"] = "relu"
    elif low != -math.inf:
        shortfall = _relu(node, origin, -1.0, low)
        node = graph.total([shortfall, node], origin)
    if high != math.inf:
        excess = _relu(node, origin, 1.0, -high)
        node = graph.total([graph.affine(excess, origin, -1.0), node], origin)
    return node


def _capped(above_low: Node, origin: Op, low: float, high: float) -> Node:
    """Return clamp(x, low, high), given relu(x − low)."""
    headroom = _relu(above_low, origin, -1.0, high - low)
    return graph.affine(headroom, origin, -1.0, high)
