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
    pads_pools: bool = False
    floored: frozenset[int] = frozenset()  # positions among `swish_layers`

    @classmethod
    def seen_in(cls, net: Network) -> "Workarounds":
        """Those that a cfg seems to have been written with."""
        floored = (n for n, layer in enumerate(swish_layers(net)) if _is_floored(net, layer))
        return cls(any(_is_padded(net, layer) for layer in net.layers), frozenset(floored))

    def apply(self, ends: list[Node]) -> None:
        """Change the graph in place. Each node keeps its meaning, and gets new sources."""
        nodes = graph.in_order(ends)
        swishes = (node for node in nodes if node.activation == "swish")
        for position, node in enumerate(swishes):
            if position in self.floored:
                _floor(node)
        if self.pads_pools:
            for node in filter(_has_left_padding, nodes):
                _pad_beforehand(node)


def swish_layers(net: Network) -> list[Layer]:
    return [layer for layer in net.layers if layer.options.get("activation") == "swish"]


def _is_floored(net: Network, layer: Layer) -> bool:
    is_affine = layer.arrays == {"bias": layer.shape[:1], "kernel": (layer.shape[0], 1, 1, 1)}
    return is_affine and net.layers[layer.sources[0]].options.get("activation") == "relu"


def _is_padded(net: Network, layer: Layer) -> bool:
    is_unpadded = layer.kind == "maxpool" and layer["padding"] == 0
    return is_unpadded and net.layers[layer.sources[0]].kind == "shortcut"


def _floor(node: Node) -> None:
    """swish(x) becomes swish(relu(x − floor) + floor), which no image can make overflow."""
    options = node.options | {"activation": "linear"}
    raised = Node(node.kind, node.sources, node.shape, node.origin, options, node.params)
    if raised.params:
        raised.params = raised.params.lifted(-SWISH_FLOOR)
        raised.altered = node.altered
    else:
        raised = graph.affine(raised, node.origin, 1.0, -SWISH_FLOOR)
    raised.options["activation"] = "relu"
    lowered = graph.affine(raised, node.origin, 1.0, SWISH_FLOOR)
    node.kind = lowered.kind
    node.sources = lowered.sources
    node.params = lowered.params
    node.options = lowered.options | {"activation": "swish"}
    node.origin = replace(node.origin, name=FLOOR_NAME)
    node.altered = True
    node.activator = None  # the model's own input to swish is no longer this layer's


def _has_left_padding(node: Node) -> bool:
    """At any width, since people change a cfg's size. A narrow map would not show the fault."""
    if node.kind != "maxpool" or node.options["padding"] < 2:
        return False
    strides = {node.options["stride_x"], node.options["stride_y"]}
    return strides == {1} or strides == {node.options["size"]} == {2}


def _pad_beforehand(pool: Node) -> None:
    """Give the pool its padding as part of its input. Inside the map, only zeros are added."""
    origin = replace(pool.origin, name=PADDING_NAME)
    pool.sources = [padded(pool.sources[0], origin, pool.options["padding"])]
    pool.options["padding"] = 0


def padded(source: Node, origin: Op, padding: int) -> Node:
    """`padding` counts both sides, as in a [maxpool]."""
    before = padding // 2
    after = padding - before
    pads = (before, after, before, after)
    ones = graph.ones_like(source, origin)
    # A ReLU makes the inside exactly 0, however an engine rounds the convolution.
    is_border = graph.made_up(ones, origin, np.full((1, 1, 1, 1), -2), 1, "relu", pads=pads)
    border = graph.made_up(is_border, origin, np.full((source.shape[0], 1, 1, 1), _BORDER))
    return graph.total([border, graph.affine(source, origin, pads=pads)], origin)
