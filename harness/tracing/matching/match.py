"""Pair a cfg's layers with a model's nodes by walking both graphs back from their outputs.

The two may list the inputs of a route or a shortcut in different orders, and their outputs too.
So each input in the cfg is paired with the model's input that is most like it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.checkpoint.units import describe, main_shape, signature
from harness.errors import BadInput
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.tracing.lowering.graph import Node, in_order
from harness.tracing.matching.structure import cfg_graph, flat_inputs, layer_index, pool_size

REORG_KINDS = ("reorg", "reorg3d")
_USE_ITS_OWN_CFG = "Use this model's own cfg, or write one with `export`."

WeightShape = tuple[int, ...]  # of a node's kernel, or else its gamma; empty without weights


class Mismatch(BadInput):
    """The two graphs have different structures."""

    progress = 0  # how many layers had been paired


class Link(NamedTuple):
    """One input of a layer, or one output of the cfg."""

    layer: int  # that holds it
    model_position: int  # where the model has it, among the same inputs or outputs


@dataclass
class Match:
    cfg_nodes: dict[int, Node]  # by layer
    nodes: dict[int, Node] = field(default_factory=dict)  # the model's, by layer
    # These are by the position in the cfg: each layer's `flat_inputs`, and the cfg's outputs.
    inputs: dict[int, dict[int, Link]] = field(default_factory=dict)
    outputs: dict[int, Link] = field(default_factory=dict)


def in_cfg_order(links: dict[int, Link]) -> list[Link]:
    return [links[position] for position in sorted(links)]


def match(net: Network, model_ends: list[Node]) -> Match:
    """Pair the graphs, or raise `Mismatch`. The model's ends are its raw heads, or its outputs."""
    cfg_nodes = cfg_graph(net)
    cfg_ends = _cfg_ends(net, cfg_nodes, model_ends)
    if len(cfg_ends) != len(model_ends):
        raise Mismatch(
            f"{net.file}: the cfg has {len(cfg_ends)} outputs and the model {len(model_ends)}. "
            f"{_USE_ITS_OWN_CFG}"
        )
    return _Matcher(net, cfg_nodes, cfg_ends, model_ends).run()


def _cfg_ends(net: Network, cfg_nodes: dict[int, Node], model_ends: list[Node]) -> list[Node]:
    """Return the nodes of the cfg that should equal the model's ends."""
    if net.heads:
        ends = [cfg_nodes[head.input_indices[0]] for head in net.heads]
    elif len(model_ends) > 1:
        ends = [cfg_nodes[layer.index] for layer in net.outputs]
    else:
        ends = [cfg_nodes[net.output.index]]
    has_one_end = len(ends) == len(model_ends) == 1
    if has_one_end and ends[0].kind == "softmax" and model_ends[0].kind != "softmax":
        return ends[0].inputs  # a PyTorch classifier usually leaves the softmax to its caller
    return ends


@dataclass(frozen=True)
class _Summary:
    """What tells a node from its siblings. Equal hashes mean equal graphs back to the image."""

    weight_shape: WeightShape
    structure_hash: int  # of kinds, weight shapes and pool sizes
    activation_hash: int  # of those and the activations
    depth: int  # the most layers with weights on any path from the image
    readers: int


def _summaries(ends: list[Node], shape_of: Callable[[Node], WeightShape]) -> dict[Node, _Summary]:
    """Summarise each node with all that feeds it, so that two graphs' nodes can be compared."""
    nodes = in_order(ends)
    readers = Counter(input_node for node in nodes for input_node in node.inputs)
    summaries: dict[Node, _Summary] = {}
    for node in nodes:
        inputs = [summaries[input_node] for input_node in flat_inputs(node)]
        weight_shape = shape_of(node)
        label = weight_shape or (node.kind, pool_size(node), node.options.get("group_id", 0))
        # Sorted, so that the order of the inputs does not count.
        structure_hashes = sorted(summary.structure_hash for summary in inputs)
        activation_hashes = sorted(summary.activation_hash for summary in inputs)
        input_depth = max((summary.depth for summary in inputs), default=0)
        summaries[node] = _Summary(
            weight_shape=weight_shape,
            structure_hash=hash((label, *structure_hashes)),
            activation_hash=hash((label, node.activation, *activation_hashes)),
            depth=input_depth + 1 if weight_shape else input_depth,
            readers=readers[node],
        )
    return summaries


def _model_weight_shape(node: Node) -> WeightShape:
    arrays = node.params.arrays if node.params else {}
    for name in ("kernel", "gamma"):
        if name in arrays:
            return arrays[name].shape
    return ()


class _Siblings:
    """The inputs of two paired nodes, or the two graphs' ends, that are not paired yet."""

    def __init__(self, cfg: list[Node], model: list[Node], links: dict[int, Link]) -> None:
        self.cfg = dict(enumerate(cfg))  # by position
        self.model = dict(enumerate(model))
        self.links = links  # the part of the `Match` in which their pairs are noted


class _Matcher:
    def __init__(
        self, net: Network, cfg_nodes: dict[int, Node], cfg_ends: list[Node], model_ends: list[Node]
    ) -> None:
        self.net = net
        self.match = Match(cfg_nodes)
        self.ends = _Siblings(cfg_ends, model_ends, self.match.outputs)
        self.summaries = _summaries(cfg_ends, self._cfg_weight_shape)
        self.summaries |= _summaries(model_ends, _model_weight_shape)

    def run(self) -> Match:
        """Pair the deepest of some siblings, and all behind it, before the next of them.

        A shallow sibling is often an input of the deep one too, as in a residual block. By its
        turn it is then paired already, which leaves no doubt about its partner.
        """
        stack = [self.ends]
        visited: set[tuple[Node, Node]] = set()
        while stack:
            siblings = stack[-1]
            if not siblings.cfg:
                stack.pop()
                continue
            pair = self._take_pair(siblings)
            if pair not in visited:
                visited.add(pair)
                stack.append(self._accept(*pair))
        return self.match

    def _take_pair(self, siblings: _Siblings) -> tuple[Node, Node]:
        """Remove and return the cfg's deepest sibling, and the model's that is most like it."""
        cfg_position = max(siblings.cfg, key=lambda at: self.summaries[siblings.cfg[at]].depth)
        cfg_node = siblings.cfg.pop(cfg_position)

        def preference(position: int) -> tuple[int, ...]:
            return *self._likeness(cfg_node, siblings.model[position]), position == cfg_position

        model_position = max(siblings.model, key=preference)
        siblings.links[cfg_position] = Link(layer_index(cfg_node), model_position)
        return cfg_node, siblings.model.pop(model_position)

    def _likeness(self, cfg_node: Node, model_node: Node) -> tuple[int, ...]:
        """Return the signs that the two belong together, from the strongest to the weakest."""
        cfg = self.summaries[cfg_node]
        model = self.summaries[model_node]
        already_paired = self.match.nodes.get(layer_index(cfg_node)) is model_node
        has_no_weights = model_node.params is None
        is_free = already_paired or has_no_weights or model_node not in self.match.nodes.values()
        same_options = all(
            cfg_node.options.get(key) == value for key, value in model_node.options.items()
        )
        return (
            already_paired,
            is_free,
            cfg.activation_hash == model.activation_hash,
            cfg.structure_hash == model.structure_hash,
            cfg_node.shape == model_node.shape,
            -abs(cfg.depth - model.depth),
            cfg.readers == model.readers,
            same_options,
        )

    def _accept(self, cfg_node: Node, model_node: Node) -> _Siblings:
        """Note the pair if the two can be one layer, and return their inputs."""
        self._require_same_layer(cfg_node, model_node)
        cfg_inputs = flat_inputs(cfg_node)
        model_inputs = flat_inputs(model_node)
        if len(cfg_inputs) != len(model_inputs):
            raise self._mismatch(cfg_node, model_node)
        index = layer_index(cfg_node)
        self.match.nodes.setdefault(index, model_node)
        return _Siblings(cfg_inputs, model_inputs, self.match.inputs.setdefault(index, {}))

    def _require_same_layer(self, cfg_node: Node, model_node: Node) -> None:
        """Refuse what no binding could bridge. `differences.py` reports lesser things later."""
        if cfg_node.kind in REORG_KINDS and model_node.moved is not None:
            return  # they are compared by their indices later
        if self.summaries[cfg_node].weight_shape or self.summaries[model_node].weight_shape:
            self._require_same_weights(cfg_node, model_node)
        elif cfg_node.kind != model_node.kind:
            one_is_the_image = "image" in (cfg_node.kind, model_node.kind)
            if one_is_the_image or len(model_node.inputs) > 1:
                raise self._mismatch(cfg_node, model_node)

    def _require_same_weights(self, cfg_node: Node, model_node: Node) -> None:
        """Refuse a pair whose kinds or shapes differ, or whose layer has another partner."""
        kinds = {cfg_node.kind, model_node.kind}
        are_one_matrix = kinds == {"connected", "convolutional"} and cfg_node.shape[1:] == (1, 1)
        same_kind = len(kinds) == 1 or are_one_matrix
        cfg_signature = signature(self.summaries[cfg_node].weight_shape, normalised=False)
        model_signature = signature(self.summaries[model_node].weight_shape, normalised=False)
        if not same_kind or cfg_signature != model_signature:
            raise self._mismatch(cfg_node, model_node)
        partner = self.match.nodes.get(layer_index(cfg_node), model_node)
        if partner is not model_node:
            reason = ", but another path leads from this layer to another module"
            raise self._mismatch(cfg_node, model_node, reason)

    def _layer(self, cfg_node: Node) -> Layer:
        """Return the node's layer. For the image, that is the first layer."""
        index = layer_index(cfg_node)
        return self.net.layers[0 if index == IMAGE else index]

    def _cfg_weight_shape(self, cfg_node: Node) -> WeightShape:
        if cfg_node.kind == "image":
            return ()
        layer = self._layer(cfg_node)
        owner = self.net.layers[layer.options.get("owner", layer.index)]  # if it shares weights
        return main_shape(owner) if owner.arrays else ()

    def _mismatch(self, cfg_node: Node, model_node: Node, reason: str = "") -> Mismatch:
        error = Mismatch(
            f"{self._layer(cfg_node).place()}: the cfg has {self._described(cfg_node)} where the "
            f"model has {self._described(model_node)}, at {model_node.origin.place()}{reason}. "
            f"{_USE_ITS_OWN_CFG}"
        )
        error.progress = len(self.match.nodes)
        return error

    def _described(self, node: Node) -> str:
        if node.kind == "image":
            return "the image"
        what = node.options.get("what") or f"[{node.kind}]"
        if weight_shape := self.summaries[node].weight_shape:
            return f"{what} of {describe(weight_shape, normalised=False)}"
        input_count = len(flat_inputs(node))
        return f"{what} of {input_count} inputs" if input_count > 1 else what
