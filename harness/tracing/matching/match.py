"""Pair a cfg's layers with a model's nodes by walking both graphs back from their outputs."""

from collections import Counter
from dataclasses import dataclass, field

from harness.checkpoint.units import describe, main_shape, signature
from harness.errors import BadInput
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.tracing.lowering.graph import Node, in_order
from harness.tracing.recording.record import Op

_MOVERS = ("reorg", "reorg3d")


class Mismatch(BadInput):
    """The two graphs have different structures."""

    progress = 0


@dataclass
class Match:
    nodes: dict[int, Node] = field(default_factory=dict)  # by layer
    # For each layer, the layers that it reads, and each one's position among the node's sources.
    sources: dict[int, list[tuple[int, int]]] = field(default_factory=dict)


def leaves(node: Node) -> list[Node]:
    """What a node reads, seen through nested concatenations."""
    if not _joins(node):
        return _pooled(node)[0].sources
    found, todo = [], node.sources[::-1]
    while todo:
        source = todo.pop()
        if _joins(source):
            todo += source.sources[::-1]
        else:
            found.append(source)
    return found


def pool_size(node: Node) -> int:
    return _pooled(node)[1]


def _pooled(node: Node) -> tuple[Node, int]:
    """A chain of centred pools is one larger pool, as in SPPF: its first pool, and the size."""

    def centred(n: Node) -> bool:
        plain = n.kind == "maxpool" and n.shape == n.sources[0].shape and "zeros" not in n.options
        return plain and n.options["size"] == 2 * (n.options["padding"] // 2) + 1

    size = node.options.get("size", 0)
    while centred(node) and centred(node.sources[0]):
        node = node.sources[0]
        size += node.options["size"] - 1
    return node, size


def _joins(node: Node) -> bool:
    return node.kind == "route" and node.options.get("groups", 1) == 1


def cfg_nodes(net: Network) -> dict[int, Node]:
    """The cfg in the model's form. A layer that only passes its input on is that input."""
    nodes = {IMAGE: Node("image", [], net.shape, Op(IMAGE, "image"))}
    for layer in net.layers:
        sources = [nodes[i] for i in layer.sources]
        node = Node(layer.kind, sources, layer.shape, Op(layer.index, layer.kind), layer.options)
        lone = _joins(node) and len(sources) == 1
        still = layer.kind == "maxpool" and layer["size"] == 1 and layer.shape == layer.inputs[0]
        nodes[layer.index] = (
            sources[0] if lone or still or layer.kind in ("dropout", "cost") else node
        )
    return nodes


class _Matcher:
    def __init__(self, net: Network, theirs: list[Node], ours: list[Node]) -> None:
        self.net, self.match = net, Match()
        self.colour: dict[Node, int] = {}
        self.shade: dict[Node, int] = {}  # a colour that also tells activations apart
        self.depth: dict[Node, int] = {}
        self.readers = Counter[Node]()
        for ends, from_cfg in ((theirs, True), (ours, False)):
            for node in in_order(ends):
                sources = leaves(node)
                self.readers.update(node.sources)
                shape = self.arrays(node, from_cfg)
                own = shape or (node.kind, pool_size(node), node.options.get("group_id", 0))
                self.colour[node] = hash((own, *sorted(self.colour[s] for s in sources)))
                shades = sorted(self.shade[s] for s in sources)
                self.shade[node] = hash((own, node.activation, *shades))
                self.depth[node] = bool(shape) + max((self.depth[s] for s in sources), default=0)

    def layer(self, node: Node) -> Layer:
        return self.net.layers[max(node.origin.number, 0)]

    def arrays(self, node: Node, from_cfg: bool) -> tuple[int, ...]:
        if from_cfg:
            layer = self.layer(node)
            layer = self.net.layers[layer.options.get("owner", layer.index)]
            return main_shape(layer) if layer.arrays and node.kind != "image" else ()
        arrays = node.params.arrays if node.params else {}
        return next((arrays[name].shape for name in ("kernel", "gamma") if name in arrays), ())

    def fail(self, theirs: Node, ours: Node, why: str = "") -> Mismatch:
        def told(node: Node, from_cfg: bool) -> str:
            shape, count = self.arrays(node, from_cfg), len(leaves(node))
            what = node.options.get("what") or (
                "the image" if node.kind == "image" else f"[{node.kind}]"
            )
            return what + (
                f" of {describe(shape, False)}" if shape else f" of {count} inputs" * (count > 1)
            )

        error = Mismatch(
            f"{self.layer(theirs).place()}: the cfg has {told(theirs, True)} where the model has "
            f"{told(ours, False)}, at {ours.origin.place()}{why}. Use this "
            "model's own cfg, or write one with `export`."
        )
        error.progress = len(self.match.nodes)
        return error

    def run(self, theirs: list[Node], ours: list[Node]) -> Match:
        """Each task pairs the deepest of some layers, and all behind it, before the others."""
        tasks = [(len(self.net.layers), list(enumerate(theirs)), list(enumerate(ours)))]
        self.match.sources[len(self.net.layers)] = [(0, 0)] * len(theirs)
        seen = set()
        while tasks:
            reader, left, right = tasks.pop()
            slot, a = max(left, key=lambda item: self.depth[item[1]])
            position, b = max(right, key=lambda item: (*self.likeness(a, item[1]), item[0] == slot))
            self.match.sources[reader][slot] = a.origin.number, position
            if len(left) > 1:
                rest = [x for x in left if x[0] != slot], [x for x in right if x[0] != position]
                tasks.append((reader, *rest))
            if (a, b) not in seen:
                seen.add((a, b))
                if self.pair(a, b):
                    self.match.sources.setdefault(a.origin.number, [(0, 0)] * len(leaves(a)))
                    tasks.append(
                        (a.origin.number, list(enumerate(leaves(a))), list(enumerate(leaves(b))))
                    )
        return self.match

    def likeness(self, a: Node, b: Node) -> tuple[int, ...]:
        bound = self.match.nodes.get(a.origin.number)
        taken = bound is not b and b.params is not None and b in self.match.nodes.values()
        alike = (
            self.colour[a] == self.colour[b],
            a.shape == b.shape,
            -abs(self.depth[a] - self.depth[b]),
        )
        same = all(a.options.get(key) == value for key, value in b.options.items())
        return (
            bound is b,
            not taken,
            self.shade[a] == self.shade[b],
            *alike,
            self.readers[a] == self.readers[b],
            same,
        )

    def pair(self, a: Node, b: Node) -> bool:
        """Returns whether they have sources."""
        wanted, found = self.arrays(a, True), self.arrays(b, False)
        if a.kind in _MOVERS and b.moved is not None:
            pass  # compared by their indices later
        elif wanted or found:
            kinds = {a.kind, b.kind}
            alike = len(kinds) == 1 or (
                kinds == {"connected", "convolutional"} and a.shape[1:] == (1, 1)
            )
            if not alike or signature(wanted, False) != signature(found, False):
                raise self.fail(a, b)
            if self.match.nodes.get(a.origin.number, b) is not b:
                raise self.fail(a, b, ", but another path leads from this layer to another module")
        elif (a.kind == "image") != (b.kind == "image") or (
            a.kind != b.kind and len(b.sources) > 1
        ):
            raise self.fail(a, b)
        if len(leaves(a)) != len(leaves(b)):
            raise self.fail(a, b)
        self.match.nodes.setdefault(a.origin.number, b)
        return a.kind != "image"


def match(net: Network, ours: list[Node]) -> tuple[Match, dict[int, Node]]:
    """The model's ends are its raw heads, or its outputs. Also returns the cfg's nodes."""
    nodes = cfg_nodes(net)
    last = net.outputs if len(ours) > 1 else [net.output]
    theirs = [nodes[head.sources[0]] for head in net.heads] or [nodes[x.index] for x in last]
    if len(theirs) == len(ours) == 1 and theirs[0].kind == "softmax" and ours[0].kind != "softmax":
        theirs = theirs[0].sources  # a PyTorch classifier usually leaves it to the caller
    if len(theirs) != len(ours):
        raise Mismatch(
            f"{net.file}: the cfg has {len(theirs)} outputs and the model {len(ours)}. Use this "
            "model's own cfg, or write one with `export`."
        )
    return _Matcher(net, theirs, ours).run(theirs, ours), nodes
