"""Write around the two faults of AlexeyAB's and hank-ai's default builds. See forks/builds.py."""

from dataclasses import dataclass, replace

import numpy as np

from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op

# Below this, swish is within 1e-9 of 0. Adding it rounds the other inputs by 1e-6.
SWISH_FLOOR = -24.0
# What a pool's padding holds. It is far below any activation, and still fits half precision.
_BORDER = -60_000.0
# In the comments above the layers that are added.
FLOOR_NAME = "swish with a floor"
PADDING_NAME = "padding for a pool"


@dataclass(frozen=True)
class Workarounds:
    """Which layers are added against the faults: a pool's wrong edge, and a swish's NaN."""

    pads_pools: bool = False  # whether a pool at risk gets its padding from layers before it
    floored: frozenset[int] = frozenset()  # which of `swish_layers` get a floor under their input

    @classmethod
    def seen_in(cls, net: Network) -> "Workarounds":
        """Return those that a cfg seems to have been written with.

        This goes by the layers alone, since a cfg may have lost its comments, and matching the
        graphs confirms the guess. `sources.added_layers` has no graph, so it needs the comments.
        """
        pads_pools = any(_is_padded(net, layer) for layer in net.layers)
        swishes = enumerate(swish_layers(net))
        floored = frozenset(position for position, layer in swishes if _is_floored(net, layer))
        return cls(pads_pools, floored)

    def apply(self, ends: list[Node]) -> None:
        """Change the graph in place. Each node keeps its meaning, and gets new inputs."""
        nodes = graph.in_order(ends)
        swishes = (node for node in nodes if node.activation == "swish")
        for position, node in enumerate(swishes):
            if position in self.floored:
                _floor(node)
        if self.pads_pools:
            for node in filter(_is_pool_at_risk, nodes):
                _pad_beforehand(node)


def swish_layers(net: Network) -> list[Layer]:
    return [layer for layer in net.layers if layer.options.get("activation") == "swish"]


def _is_floored(net: Network, layer: Layer) -> bool:
    """Return whether the layer looks like the last of those that `_floor` makes."""
    channels = layer.shape[0]
    is_affine = layer.arrays == {"bias": (channels,), "kernel": (channels, 1, 1, 1)}
    return is_affine and net.layers[layer.input_indices[0]].options.get("activation") == "relu"


def _is_padded(net: Network, layer: Layer) -> bool:
    """Return whether the layer looks like a pool that `_pad_beforehand` has changed."""
    is_unpadded = layer.kind == "maxpool" and layer["padding"] == 0
    return is_unpadded and net.layers[layer.input_indices[0]].kind == "shortcut"


def _floor(node: Node) -> None:
    """Turn swish(x) into swish(relu(x − floor) + floor), which no image can make overflow."""
    options = node.options | {"activation": "linear"}
    raised = Node(node.kind, node.inputs, node.shape, node.origin, options, node.params)
    raised.size_step = node.size_step
    node.size_step = None
    if raised.params:
        raised.params = raised.params.lifted(-SWISH_FLOOR)
        raised.altered = node.altered
    else:
        raised = graph.affine(raised, node.origin, 1.0, -SWISH_FLOOR)
    raised.options["activation"] = "relu"
    lowered = graph.affine(raised, node.origin, 1.0, SWISH_FLOOR)
    node.kind = lowered.kind
    node.inputs = lowered.inputs
    node.params = lowered.params
    node.options = lowered.options | {"activation": "swish"}
    node.origin = replace(node.origin, name=FLOOR_NAME)
    node.altered = True
    node.activator = None  # the model's own input to swish is no longer this layer's


def _is_pool_at_risk(node: Node) -> bool:
    """Return whether the node is a pool whose left edge the faulty builds get wrong.

    A narrow map would not show the fault, but it counts too, since people change a cfg's size.
    """
    if node.kind != "maxpool" or node.options["padding"] // 2 == 0:
        return False
    strides = {node.options["stride_x"], node.options["stride_y"]}
    return strides == {1} or (strides == {2} and node.options["size"] == 2)


def _pad_beforehand(pool: Node) -> None:
    """Give the pool its padding as part of its input. Inside the map, only zeros are added."""
    origin = replace(pool.origin, name=PADDING_NAME)
    pool.inputs = [padded(pool.inputs[0], origin, pool.options["padding"])]
    pool.options["padding"] = 0


def padded(input_node: Node, origin: Op, padding: int) -> Node:
    """Return the map inside a border of `_BORDER`. `padding` counts both sides, as in a pool."""
    before = padding // 2
    after = padding - before
    pads = (before, after, before, after)
    ones = graph.ones_like(input_node, origin)
    # relu(1 − 2 · x) is 1 on the padding, and exactly 0 inside, however an engine rounds.
    is_border = graph.affine(ones, origin, gain=-2, offset=1, activation="relu", pads=pads)
    border_values = np.full((input_node.shape[0], 1, 1, 1), _BORDER)
    border = graph.synthetic_conv(is_border, origin, border_values)
    zero_padded = graph.affine(input_node, origin, pads=pads)
    return graph.total([border, zero_padded], origin)
