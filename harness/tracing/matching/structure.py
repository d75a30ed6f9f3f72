"""One view of a cfg's graph and a model's, in which ways of writing the same thing look alike."""

from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op


def cfg_graph(net: Network) -> dict[int, Node]:
    """Return the cfg as nodes, by layer. A layer that only passes its input on is that input."""
    nodes = {IMAGE: Node("image", [], net.shape, Op(IMAGE, "image"))}
    for layer in net.layers:
        inputs = [nodes[index] for index in layer.input_indices]
        if _passes_input_on(layer):
            nodes[layer.index] = inputs[0]
        else:
            origin = Op(layer.index, layer.kind)
            nodes[layer.index] = Node(layer.kind, inputs, layer.shape, origin, layer.options)
    return nodes


def layer_index(cfg_node: Node) -> int:
    """Return the number of the layer that a node of `cfg_graph` stands for."""
    return cfg_node.origin.number


def _passes_input_on(layer: Layer) -> bool:
    if layer.kind == "route":
        return layer["groups"] == 1 and len(layer.input_indices) == 1
    if layer.kind == "maxpool":
        return layer["size"] == 1 and layer.shape == layer.inputs[0]
    return layer.kind in ("dropout", "cost")


def flat_inputs(node: Node) -> list[Node]:
    """Return what a node reads, seen through nested concatenations and chains of pools."""
    if not _is_concatenation(node):
        return _pool_chain(node)[-1].inputs
    found = []
    stack = node.inputs[::-1]
    while stack:
        input_node = stack.pop()
        if _is_concatenation(input_node):
            stack += input_node.inputs[::-1]
        else:
            found.append(input_node)
    return found


def pool_size(node: Node) -> int:
    """Return the size of the one pool that the node's chain amounts to, or else its own size."""
    earlier_pools = _pool_chain(node)[1:]
    growth = sum(pool.options["size"] - 1 for pool in earlier_pools)
    return node.options.get("size", 0) + growth


def _is_concatenation(node: Node) -> bool:
    return node.kind == "route" and node.options.get("groups", 1) == 1


def _pool_chain(node: Node) -> list[Node]:
    """Return the node and, if it is a centred pool, those that run just before it.

    Such a chain, as in SPPF, is one larger pool.
    """
    chain = [node]
    while _is_centred_pool(node) and _is_centred_pool(node.inputs[0]):
        node = node.inputs[0]
        chain.append(node)
    return chain


def _is_centred_pool(node: Node) -> bool:
    if node.kind != "maxpool" or "zeros" in node.options:
        return False
    reach = node.options["padding"] // 2
    return node.shape == node.inputs[0].shape and node.options["size"] == 2 * reach + 1
