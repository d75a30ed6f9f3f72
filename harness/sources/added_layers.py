"""The arrays of the layers that `export` adds for the stock builds, which no checkpoint holds.

They follow from the cfg alone, so a later checkpoint converts without its model.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from harness.formats.editing import title
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op
from harness.tracing.writing.workarounds import FLOOR_NAME, PADDING_NAME, SWISH_FLOOR, padded

_PADDING_LAYERS = 4  # with weights, for one pool


def added_params(net: Network) -> dict[int, Params]:
    """Only for layers that still have the comment and the shape that they were written with."""
    found = {}
    for layer, node in itertools.chain(_floors(net), _paddings(net)):
        assert node.params
        if node.params.arrays["kernel"].shape == layer.arrays["kernel"]:
            found[layer.index] = node.params
    return found


def with_floors(net: Network, params: Mapping[int, Params]) -> dict[int, Params]:
    """Add to the layer before each floored swish what that one takes off again."""
    return {
        index: own.lifted(-SWISH_FLOOR) if is_raised(net, net.layers[index]) else own
        for index, own in params.items()
    }


def is_raised(net: Network, layer: Layer) -> bool:
    """Whether the layer's ReLU is only the first half of a swish with a floor."""
    return any(_has_title(net, reader, FLOOR_NAME) for reader in net.readers[layer.index])


def as_the_model_pools(net: Network, layer: Layer) -> Layer:
    """A pool whose input was padded beforehand, with that padding as its own. Else the layer."""
    feeder = layer.sources[0]
    if (
        layer.kind != "maxpool"
        or feeder < 0
        or not _has_title(net, net.layers[feeder], PADDING_NAME)
    ):
        return layer
    padder = net.layers[min(net.layers[feeder].sources)]  # the later one is the border
    padding = padder.shape[1] - padder.inputs[0][1]
    return replace(layer, options=layer.options | {"padding": padding}, inputs=padder.inputs)


def _floors(net: Network) -> Iterator[tuple[Layer, Node]]:
    for layer in _titled(net, FLOOR_NAME):
        source = _input_of(layer)
        if net.layers[layer.sources[0]].arrays:
            yield layer, graph.affine(source, source.origin, 1.0, SWISH_FLOOR)


def _paddings(net: Network) -> Iterator[tuple[Layer, Node]]:
    layers = _titled(net, PADDING_NAME)
    for start in range(0, len(layers), _PADDING_LAYERS):
        own = layers[start : start + _PADDING_LAYERS]
        source = _input_of(own[0])
        end = padded(source, source.origin, padding=own[-1].shape[1] - source.shape[1])
        yield from zip(own, (node for node in graph.in_order([end]) if node.params), strict=False)


def _titled(net: Network, name: str) -> list[Layer]:
    convolutions = (layer for layer in net.weighted if layer.kind == "convolutional")
    return [layer for layer in convolutions if _has_title(net, layer, name)]


def _has_title(net: Network, layer: Layer, name: str) -> bool:
    return title(net, layer).startswith(f"{name} in ")


def _input_of(layer: Layer) -> Node:
    return Node("image", [], layer.inputs[0], Op(layer.index, layer.kind))
