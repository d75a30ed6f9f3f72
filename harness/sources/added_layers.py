"""Recognise the layers that `export` adds for the stock builds, and make their arrays again.

These are the floor of a swish and the padding before a pool. No checkpoint holds their arrays, but
they follow from the cfg, so a later checkpoint converts without its model.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from harness.formats.editing import title
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op
from harness.tracing.writing.workarounds import FLOOR_NAME, PADDING_NAME, SWISH_FLOOR, padded

_PADDING_LAYERS = 4  # with weights, for one pool


def added_params(net: Network) -> dict[int, Params]:
    """Return the arrays of each added layer that still has its written comment and shape."""
    found = {}
    for layer, node in itertools.chain(_floors(net), _paddings(net)):
        assert node.params
        if node.params.arrays["kernel"].shape == layer.arrays["kernel"]:
            found[layer.index] = node.params
    return found


def with_floors(net: Network, params: Mapping[int, Params]) -> dict[int, Params]:
    """Add to the layer before each floored swish what that one takes off again."""
    raised = dict(params)
    for index, own in params.items():
        if starts_floored_swish(net, net.layers[index]):
            raised[index] = own.lifted(-SWISH_FLOOR)
    return raised


def starts_floored_swish(net: Network, layer: Layer) -> bool:
    """Whether the layer's ReLU is only the first half of a swish with a floor."""
    return any(_has_title(net, reader, FLOOR_NAME) for reader in net.readers[layer.index])


def with_own_padding(net: Network, layer: Layer) -> Layer:
    """Return a pool that follows added padding layers as the one pool that the model has.

    Any other layer is returned as it is.
    """
    feeder = layer.input_indices[0]
    if layer.kind != "maxpool" or feeder == IMAGE:
        return layer
    if not _has_title(net, net.layers[feeder], PADDING_NAME):
        return layer
    padder = net.layers[min(net.layers[feeder].input_indices)]  # the later one is the border
    padding = padder.shape[1] - padder.inputs[0][1]
    return replace(layer, options=layer.options | {"padding": padding}, inputs=padder.inputs)


def _floors(net: Network) -> Iterator[tuple[Layer, Node]]:
    """Yield each layer that ends a floored swish, with the node that `export` wrote it from."""
    for layer in _titled(net, FLOOR_NAME):
        feeder = _stand_in_for_input(layer)
        if net.layers[layer.input_indices[0]].arrays:
            yield layer, graph.affine(feeder, feeder.origin, 1.0, SWISH_FLOOR)


def _paddings(net: Network) -> Iterator[tuple[Layer, Node]]:
    """Yield each convolution that pads for a pool, with the node that `export` wrote it from."""
    layers = _titled(net, PADDING_NAME)
    for start in range(0, len(layers), _PADDING_LAYERS):
        of_one_pool = layers[start : start + _PADDING_LAYERS]
        feeder = _stand_in_for_input(of_one_pool[0])
        padding = of_one_pool[-1].shape[1] - feeder.shape[1]
        end = padded(feeder, feeder.origin, padding=padding)
        nodes = [node for node in graph.in_order([end]) if node.params]
        yield from zip(of_one_pool, nodes, strict=False)


def _titled(net: Network, name: str) -> list[Layer]:
    """Return the convolutions whose comment calls them `name`."""
    convolutions = (layer for layer in net.weighted if layer.kind == "convolutional")
    return [layer for layer in convolutions if _has_title(net, layer, name)]


def _has_title(net: Network, layer: Layer, name: str) -> bool:
    return title(net, layer).startswith(f"{name} in ")


def _stand_in_for_input(layer: Layer) -> Node:
    """Make a node with the shape of this layer's input, for the writer's functions to build on."""
    return Node("image", [], layer.inputs[0], Op(layer.index, layer.kind))
