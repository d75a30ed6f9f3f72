"""PyTorch's side of a check. It reads the .weights file only if there is nothing else."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from harness.detection.detections import Candidates
from harness.forks.builds import EXP_SIGNS, observed_layers
from harness.formats.decoding import Decoding
from harness.formats.head_layout import FIRST_CLASS
from harness.formats.ignored_class import SURE_LOGIT, class_filters
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.module import Block, Darknet
from harness.sources.source import Source
from harness.tracing.heads.branches import JoinedHead, branches_of
from harness.tracing.matching.bind import Binding
from harness.tracing.matching.differences import squashes
from harness.tracing.recording.record import Op, Value, run

Emit = Callable[[Layer, Tensor], None]  # takes a layer and its output


class Side(ABC):
    """What the engine is compared with. It computes one image at a time, layer by layer."""

    def __init__(self, net: Network) -> None:
        self.net = net
        # So far, the largest number that each activation which may overflow gave to exp.
        self.exponents = {layer.index: -math.inf for layer in observed_layers(net)}

    @abstractmethod
    def run(self, x: Tensor, emit: Emit) -> Candidates | None:
        """Hand over each layer's output as it appears. Returns the model's own boxes, if any."""

    def observe(self, layer: Layer, before_activation: Tensor) -> None:
        """Note how close a layer's activation comes to overflowing."""
        if layer.index in self.exponents:
            lowest, highest = map(float, before_activation.aminmax())
            exponent = highest if EXP_SIGNS[layer["activation"]] > 0 else -lowest
            self.exponents[layer.index] = max(self.exponents[layer.index], exponent)


class CfgSide(Side):
    """Our own module, built from the cfg and filled with the checkpoint's tensors."""

    def __init__(self, net: Network, params: Mapping[int, Params]) -> None:
        super().__init__(net)
        self.module = Darknet(net, params)

    @torch.no_grad()
    def run(self, x: Tensor, emit: Emit) -> None:
        for layer, y in self.module.outputs(x, self.observe):
            emit(layer, y)


class ModelSide(Side):
    """The user's own forward pass, in which we watch the operations that match layers."""

    def __init__(self, net: Network, binding: Binding, sure_classes: Mapping[int, int]) -> None:
        """`sure_classes` is as in `Source`."""
        super().__init__(net)
        self.binding = binding
        self.sure_classes = sure_classes
        # By the number of the operation whose result they activate, perhaps in place.
        self.activated: dict[int, list[Layer]] = defaultdict(list)
        for layer in observed_layers(net):
            node = binding.nodes.get(layer.index)
            if node and node.activator:
                self.activated[node.activator.inputs[0].op.number].append(layer)
        # By the number of the operation whose result is their output.
        self.taps: dict[int, list[Layer]] = defaultdict(list)
        for index, node in binding.nodes.items():
            if node.tap and index != IMAGE:
                self.taps[node.tap.op.number].append(net.layers[index])
        self.tapped = {layer.index for layers in self.taps.values() for layer in layers}

    def run(self, x: Tensor, emit: Emit) -> Candidates | None:
        """Run the model, and emit each layer when its operation has run."""
        decoder = self.binding.decoder
        needed = branches_of(self.binding.ends) if self._needs_raw_heads else []
        raw = {branch.op.number: torch.empty(0) for branch in needed}

        def visit(op: Op, results: list[Tensor]) -> None:
            for layer in self.activated.get(op.number, ()):
                self.observe(layer, results[0])
            if op.number in raw:
                raw[op.number] = results[0].clone()  # the model may decode in place
            for layer in self.taps.get(op.number, ()):
                self._pass_on(layer, self._as_layer_gives(layer, results), emit)

        outputs = run(self.binding.model, x, visit)
        raw_heads = [_values_of(head, raw) for head in self.binding.ends] if raw else []
        if decoder:
            return decoder.candidates(outputs, raw_heads)
        # The model has no operation that joins its branches, so that is done here, by formula.
        for position, logits in enumerate(raw_heads):
            assert self.binding.decodings
            y = _as_section_reads(logits, self.binding.decodings[position])
            self._pass_on(self.net.layers[self.binding.feeders[position]], y, emit)
        return None

    def _as_layer_gives(self, layer: Layer, results: list[Tensor]) -> Tensor:
        """Bring the result of a layer's operation into the shape and order that darknet has."""
        node = self.binding.nodes[layer.index]
        y = results[node.tap.slot if node.tap else 0].reshape(1, *node.shape)
        order = self.binding.orders[layer.index]
        if order is not None:
            y = y[:, order]
        if anchors_count := self.sure_classes.get(layer.index):
            y = y.clone()  # the model goes on with its own
            y[:, class_filters(y.shape[1], anchors_count)] = SURE_LOGIT
        return y.sigmoid() if squashes(self.net, layer, node) else y

    @property
    def _needs_raw_heads(self) -> bool:
        if self.binding.decoder:
            return self.binding.decoder.best_class_only
        return isinstance(self.binding.ends[0], JoinedHead)

    def _pass_on(self, layer: Layer, y: Tensor, emit: Emit) -> None:
        """Emit a layer, and the weightless ones after it that the model has no operation for.

        A head is one of those, and so is a route with one input.
        """
        emit(layer, y)
        if y.shape[1:] != layer.shape:
            return
        for reader in self.net.readers[layer.index]:
            weighted = reader.arrays or "owner" in reader.options
            if reader.index not in self.tapped and len(reader.input_indices) == 1 and not weighted:
                self._pass_on(reader, Block(reader).eval()(y), emit)


def _values_of(head: Value, by_operation: Mapping[int, Tensor]) -> Tensor:
    """Return a raw head's values, joining its branches if it has several."""
    branches = [by_operation[branch.op.number] for branch in branches_of([head])]
    return head.join(branches) if isinstance(head, JoinedHead) else branches[0]


def _as_section_reads(logits: Tensor, decoding: Decoding) -> Tensor:
    """With new_coords=1, a [yolo] section expects the sigmoid or softmax to have been taken."""
    if not decoding.v5:
        return logits
    by_anchor = logits.unflatten(1, (len(decoding.anchors), -1))
    chances = by_anchor.sigmoid()
    if decoding.softmax:
        chances[:, :, FIRST_CLASS:] = by_anchor[:, :, FIRST_CLASS:].softmax(2)
    return chances.flatten(1, 2)


def side_of(source: Source, net: Network) -> Side:
    """Return the user's model where there is one, and otherwise the cfg's module."""
    if source.binding:
        return ModelSide(net, source.binding, source.sure_classes)
    return CfgSide(net, source.params)
