"""Replace what a fork lacks or misreads with layers that compute exactly the same."""

import numpy as np

from harness.formats.kinds import CV, P
from harness.formats.params import Params
from harness.tracing.lowering import copying, graph
from harness.tracing.lowering.graph import NO_PADS, Node
from harness.tracing.writing.activations import take_activation, with_activation


def rewrite(ends: list[Node], fork: str, widest_short_clamp: float) -> list[Node]:
    """Return the ends of a graph that the fork can run. The old graph's nodes are used up."""
    gates = [node.inputs[0] for node in graph.in_order(ends) if node.kind == "scale_channels"]
    feeds_a_gate = set(graph.in_order(gates))
    rewritten: dict[Node, Node] = {}
    for old in graph.in_order(ends):
        is_pointwise = old.kind == "connected" and old.inputs[0].shape[1:] == (1, 1)
        if is_pointwise and (old in feeds_a_gate or fork == CV):
            _make_convolution(old)
        old.inputs = [rewritten[input_node] for input_node in old.inputs]
        rewritten[old] = _rewritten(old, fork, widest_short_clamp)
    return [rewritten[end] for end in ends]


def _make_convolution(node: Node) -> None:
    """Turn a connected node that reads a single cell into a 1×1 convolution.

    OpenCV misreads a connected layer's batch norm, and cannot use its output as an image.
    """
    assert node.params
    node.params.arrays["kernel"] = node.params.arrays["kernel"][:, :, None, None]
    node.kind = "convolutional"
    node.options |= graph.convolution(node.inputs[0], node.origin, node.params).options


def _rewritten(old: Node, fork: str, widest_short_clamp: float) -> Node:
    """Rewrite the layer and then its activation. The last of the new nodes takes over the tap."""
    tap = old.tap
    old.tap = None
    activation = take_activation(old)
    node = _rewritten_layer(old, fork)
    node.activator = old.activator
    node.size_step = old.size_step
    if activation:
        node = with_activation(node, activation, fork, widest_short_clamp)
    node.tap = tap
    return node


def _rewritten_layer(node: Node, fork: str) -> Node:
    """Return the node, or an equivalent if it needs another form in this fork."""
    options = node.options
    match node.kind:
        case "batchnorm":  # only one fork can run it by itself
            return _batch_norm_as_convolution(node)
        case "local_avgpool" if options.get("zeros") or not options["padding"]:
            return _average_as_convolution(node)
        case "maxpool" if options.get("zeros"):
            return _after_zero_padding(node)
        case "route" if "groups" in options and fork == P:
            return _grouped_route_as_convolution(node)
        case "convolutional" if options["dilation"] > 1 and fork in (P, CV):
            return _without_dilation(node)
        case "convolutional" if options["size"] == 1 and _stride(node) != (1, 1) and fork == P:
            return _after_strided_pool(node)
    return node


def _stride(node: Node) -> tuple[int, int]:
    return node.options["stride_y"], node.options["stride_x"]


def _batch_norm_as_convolution(node: Node) -> Node:
    assert node.params
    node.params.arrays["kernel"] = np.ones((node.shape[0], 1, 1, 1), np.float32)
    convolution = graph.convolution(node.inputs[0], node.origin, node.params)
    convolution.altered = True
    return convolution


def _average_as_convolution(pool: Node) -> Node:
    size = pool.options["size"]
    pads = pool.options.get("zeros", NO_PADS)
    kernel = np.full((pool.shape[0], 1, size, size), size**-2.0, np.float32)
    params = Params({"kernel": kernel})
    return graph.convolution(pool.inputs[0], pool.origin, params, _stride(pool), pads)


def _after_zero_padding(pool: Node) -> Node:
    """Pad in a layer before the pool, since zeros can be the maximum and darknet's padding not."""
    pads = pool.options.pop("zeros")
    pool.inputs = [graph.affine(pool.inputs[0], pool.origin, pads=pads)]
    pool.options["padding"] = 0
    return pool


def _grouped_route_as_convolution(route: Node) -> Node:
    length = route.shape[0]
    channels = route.options["group_id"] * length + np.arange(length)
    return copying.selection(route.inputs[0], route.origin, copying.channel_picks(channels))


def _without_dilation(node: Node) -> Node:
    """Put zeros between the kernel's taps."""
    assert node.params
    kernel = node.params.arrays["kernel"]
    dilation = node.options["dilation"]
    size = (node.options["size"] - 1) * dilation + 1
    if not graph.is_affordable((*kernel.shape[:2], size, size), kernel.size):
        return node  # it is left to the forks that have dilation
    node.params.arrays["kernel"] = graph.zero_filled(kernel, size, (dilation, dilation))
    node.options |= {"size": size, "padding": size // 2, "dilation": 1}
    node.altered = True
    return node


def _after_strided_pool(node: Node) -> Node:
    """Leave a 1×1 convolution's stride, which the original ignores, to a pool of size 1."""
    input_node = node.inputs[0]
    stride_y, stride_x = _stride(node)
    window = {"size": 1, "padding": 0, "stride_y": stride_y, "stride_x": stride_x}
    shape = (input_node.shape[0], *node.shape[1:])
    node.inputs = [Node("maxpool", [input_node], shape, node.origin, window)]
    node.options |= {"stride_y": 1, "stride_x": 1}
    return node
