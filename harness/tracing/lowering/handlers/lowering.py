"""What a handler may ask about the nodes made so far."""

import math
from typing import Any

import numpy as np

from harness.formats.layer import Shape
from harness.formats.params import Params
from harness.tracing.lowering import movement
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Trace, Value


def as_shape(shape: tuple[int, ...]) -> Shape:
    """Channels, height and width, for a batch of one."""
    if len(shape) == 4 and shape[0] == 1:
        return shape[1], shape[2], shape[3]
    return math.prod(shape), 1, 1


class Lowering:
    def __init__(self, trace: Trace, literal: bool) -> None:
        self.keys = trace.keys
        self.literal = literal  # as for `lower`
        self.shared: set[Node] = set()  # those with several readers
        self.nodes = {trace.image: Node("image", [], as_shape(trace.image.shape), trace.image.op)}

    def node(self, value: Value) -> Node:
        if value not in self.nodes:
            source = self.nodes[movement.root(value)]
            self.nodes[value] = movement.moved(source, value, self.literal)
        return self.nodes[value]

    def spatial(self, value: Any) -> Node | None:
        """The node, if the operation sees it with its own channels, height and width."""
        if not isinstance(value, Value) or value.shape[:1] != (1,):
            return None
        seen = (*value.shape[1:], 1, 1, 1)[:3] if len(value.shape) < 5 else None
        return self.node(value) if self.node(value).shape == seen else None

    def channels(self, value: Value) -> np.ndarray | None:
        """The node's channel numbers, laid out as the operation sees them.

        Split attention, for example, sees one map as [1, radix, channels, height, width]. The
        result lacks the last two axes, unless the map has only one cell.
        """
        count, height, width = self.node(value).shape
        if (height, width) == (1, 1):
            return np.arange(count).reshape(value.shape)
        if value.shape[-2:] == (height, width):
            return np.arange(count).reshape(value.shape[:-2])
        return None

    def open(self, value: Value) -> Node | None:
        """The node, if nothing else reads it and it has no activation yet."""
        node = self.node(value)
        is_own = node is self.nodes[movement.root(value)] and node.moved is None
        is_plain = node.activation == "linear" and node.kind != "foreign"
        return node if is_own and is_plain and node not in self.shared else None

    def params(self, **tensors: Any) -> Params:
        given = {name: t for name, t in tensors.items() if t is not None}
        keys = {n: self.keys[t.data_ptr()] for n, t in given.items() if t.data_ptr() in self.keys}
        arrays = {name: t.detach().float().contiguous().numpy() for name, t in given.items()}
        return Params(arrays, keys=keys)
