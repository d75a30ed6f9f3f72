"""What a handler may ask about the nodes made so far."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from harness.formats.layer import Shape
from harness.formats.params import Params
from harness.tracing.lowering import movement
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Trace, Value


def as_shape(shape: tuple[int, ...]) -> Shape:
    """Return a tensor's channels, height and width. Anything but one image's map is a vector."""
    if len(shape) == 4 and shape[0] == 1:
        return shape[1], shape[2], shape[3]
    return math.prod(shape), 1, 1


class Context:
    """The node of each value that has been lowered."""

    def __init__(self, trace: Trace, literal: bool) -> None:
        self.literal = literal  # as for `lower`
        self.norms = trace.norms
        self._keys = trace.keys
        self._shared: set[Node] = set()  # those with several readers
        image = Node("image", [], as_shape(trace.image.shape), trace.image.op)
        self._nodes = {trace.image: image}

    def add(self, value: Value, node: Node, is_shared: bool) -> None:
        """Record that the node computes the value. `lower` does so with what a handler returns."""
        self._nodes[value] = node
        if is_shared:
            self._shared.add(node)
        if node.kind != "image":
            node.tap = value

    def node(self, value: Value) -> Node:
        """Return the node that holds the value's numbers, perhaps in another shape."""
        if value not in self._nodes:
            self._nodes[value] = movement.moved(self.root_node(value), value, self.literal)
        return self._nodes[value]

    def root_node(self, value: Value) -> Node:
        """Return the node that computed the value's numbers, before anything moved them."""
        return self._nodes[movement.root(value)]

    def feature_map(self, value: Any) -> Node | None:
        """Return the node, if the value is a batch of one with the node's own shape.

        Only then does an operation on the value's axes mean the same on darknet's.
        """
        if not isinstance(value, Value) or value.shape[:1] != (1,):
            return None
        node = self.node(value)
        missing_axes = (1,) * (4 - len(value.shape))
        return node if value.shape[1:] + missing_axes == node.shape else None

    def channel_numbers(self, value: Value) -> np.ndarray | None:
        """Return the node's channel numbers, laid out as the value has them.

        Split attention, for example, sees one map as [1, radix, channels, height, width]. The
        result lacks the last two axes, unless the map has only one cell.
        """
        channels, height, width = self.node(value).shape
        if (height, width) == (1, 1):
            return np.arange(channels).reshape(value.shape)
        if value.shape[-2:] == (height, width):
            return np.arange(channels).reshape(value.shape[:-2])
        return None

    def extendable(self, value: Value) -> Node | None:
        """Return the node, if the next operation may be folded into it.

        That needs a node which nothing else reads, and which has no activation yet.
        """
        node = self.node(value)
        is_moved = node is not self.root_node(value) or node.moved is not None
        if is_moved or node in self._shared:
            return None
        if node.activation != "linear" or node.kind == "foreign":
            return None
        return node

    def params(self, **tensors: Tensor | None) -> Params:
        """Return the tensors as a layer's arrays, with the keys that they have in the module."""
        params = Params({})
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            params.arrays[name] = tensor.detach().float().contiguous().numpy()
            if tensor.data_ptr() in self._keys:
                params.keys[name] = self._keys[tensor.data_ptr()]
        return params
