"""Run a network on a few images, and measure each batch norm against its running statistics.

Every batch norm normalises by the statistics that it observes, as in training. So neither
unfamiliar images nor a wrong layer throw off the layers further on, and a misfit stays where its
cause is. For the same reason, a change has to be run only as far as the next batch norms.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness.checkpoint.misfit import Residuals, head_residuals, normalise_and_measure
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.activations import ACTIVATE
from harness.reference.module import Block

MIN_SAMPLES = 16  # values of a filter, over all images; fewer give no usable variance
HARD_SWISH = "hard-swish"  # darknet lacks it, but a model may have been trained with it
_ACTIVATE = ACTIVATE | {HARD_SWISH: F.hardswish}


@dataclass(frozen=True)
class Change:
    """Other tensors, input layers or outputs for some layers, each by the layer's index."""

    params: dict[int, Params] = field(default_factory=dict)
    inputs: dict[int, tuple[int, ...]] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)  # can be attempted, but not adopted

    @property
    def layers(self) -> list[int]:
        return [*self.params, *self.inputs, *self.outputs]


class Effect(NamedTuple):
    """The error of each filter of one layer's tensors, without a change and with it."""

    before: np.ndarray
    after: np.ndarray
    of_a_norm: bool  # and not of a head's convolution


def has_statistics(params: Params) -> bool:
    """Say whether the layer has a batch norm that has seen images.

    One that has never run, or that only stands in for a bias, has means of 0.
    """
    return params.normalised and bool(params.arrays["mean"].any())


def activated(layer: Layer, output: Tensor) -> Tensor:
    return _ACTIVATE[layer.options.get("activation", "linear")](output)


class AuditRun:
    """One run of a network. It keeps every output, so that a change can be tried cheaply.

    Attributes:
        params: Each layer's tensors, after the changes that were adopted.
        rewired: The input layers that those changes gave to routes and shortcuts.
        outputs: Each layer's output, up to the last layer with weights.
        residuals: Those of the *measured* layers, which are the layers with a trained batch norm
            and the convolutions that feed a [yolo] head.
    """

    def __init__(self, net: Network, params: Mapping[int, Params], images: np.ndarray) -> None:
        self.net = net
        self.params = dict(params)
        self.rewired: dict[int, tuple[int, ...]] = {}
        self.residuals: dict[int, Residuals] = {}
        pixels = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
        self.outputs = {IMAGE: pixels}
        self._update_from(0)

    @property
    def layers(self) -> list[Layer]:
        """The layers that are run. Nothing after the last layer with weights can be measured."""
        return self.net.layers[: self.net.weighted[-1].index + 1]

    def inputs_of(self, layer: Layer) -> tuple[int, ...]:
        return self.rewired.get(layer.index, layer.input_indices)

    def misfit(self, index: int) -> float:
        return self.residuals[index].misfit

    def has_measured_norm(self, index: int) -> bool:
        return index in self.residuals and self.params[index].normalised

    def wiring_misfits(self) -> dict[int, float]:
        """Return the misfit of each measured batch norm but the first, by its layer.

        The first describes the training images, and says nothing about the wiring.
        """
        norms = sorted(filter(self.has_measured_norm, self.residuals))
        return {index: self.misfit(index) for index in norms[1:]}

    def feeders(self, layer: Layer) -> list[Layer]:
        """Return the layers that lead to this one, back to and with the nearest measured ones."""
        found = set()
        todo = list(self.inputs_of(layer))
        while todo:
            index = todo.pop()
            if index == IMAGE or index in found:
                continue
            found.add(index)
            if index not in self.residuals:
                todo += self.inputs_of(self.net.layers[index])
        return [self.net.layers[index] for index in sorted(found)]

    def path_to_next_norm(self, layer: Layer) -> list[Layer]:
        """Return the layers that this one's output reaches, up to the first measured batch norm.

        That batch norm's layer comes last. The list is empty if the output reaches none.
        """
        path: list[Layer] = []
        reached = {layer.index}
        for later in self.layers[layer.index + 1 :]:
            if not reached.intersection(self.inputs_of(later)):
                continue
            if self.has_measured_norm(later.index):
                return [*path, later]
            if later.index not in self.residuals:
                path.append(later)
                reached.add(later.index)
        return []

    def swap(self, pairs: Iterable[tuple[int, int]]) -> Change:
        """Return the change in which each pair of layers trades its tensors."""
        params = {}
        for first, second in pairs:
            params[first] = self.params[second]
            params[second] = self.params[first]
        return Change(params)

    def attempt(self, change: Change) -> dict[int, Residuals]:
        """Return the residuals that the change would alter. This run stays as it is."""
        _, residuals = self._run(self._affected_by(change), change)
        return residuals

    def misfit_with(self, change: Change, index: int) -> float | None:
        """Return one layer's misfit after the change, or None if `attempt` would not measure it.

        Only the layers between the change and that one are run. That is often far fewer than
        `attempt` runs, since a chain of shortcuts carries a change to every block of a stage.
        """
        needed = {index}
        layers = []
        for layer in reversed(self._affected_by(change)):
            if layer.index in needed:
                layers.append(layer)
                needed.update(self._inputs_after(change, layer))
        _, residuals = self._run(reversed(layers), change)
        return residuals[index].misfit if index in residuals else None

    def effects(self, change: Change, attempted: dict[int, Residuals]) -> list[Effect]:
        """Pair the residuals that `attempt` gave with those that the same tensors have now.

        Tensors are followed to wherever the change put them, so a filter is compared with itself.
        """
        current = {id(self.params[index]): own for index, own in self.residuals.items()}
        changed_params = self.params | change.params
        effects = []
        for index, after in attempted.items():
            params = changed_params[index]
            if before := current.get(id(params)):
                effects.append(Effect(before.errors, after.errors, params.normalised))
        return effects

    def norm_effects(self, change: Change) -> list[Effect]:
        """Attempt the change, and return its effect on each batch norm that it reaches."""
        effects = self.effects(change, self.attempt(change))
        return [effect for effect in effects if effect.of_a_norm]

    def adopt(self, change: Change) -> None:
        """Make the change part of this run."""
        self.params |= change.params
        self.rewired |= change.inputs
        self._update_from(min(change.layers))

    def rerun(self, others: Iterable[Layer] = (), images: np.ndarray | None = None) -> "AuditRun":
        """Return a whole new run. `others` take the place of the layers with their indices."""
        layers = [replace(layer) for layer in self.net.layers]
        for other in others:
            layers[other.index] = replace(other)
        for index, inputs in self.rewired.items():
            layers[index].input_indices = inputs
        if images is None:
            images = self.outputs[IMAGE].numpy()
        return AuditRun(replace(self.net, layers=layers), self.params, images)

    def output_of(self, layer: Layer, earlier_outputs: Mapping[int, Tensor]) -> Tensor:
        """Run one layer on the given outputs. It may be a variant of the network's own layer."""
        inputs = [earlier_outputs[index] for index in self.inputs_of(layer)]
        output, _ = self._run_layer(layer, self.params, inputs)
        return output

    def _update_from(self, start: int) -> None:
        outputs, residuals = self._run(self.layers[start:], Change())
        self.outputs |= outputs
        earlier = {index: own for index, own in self.residuals.items() if index < start}
        self.residuals = earlier | residuals

    def _affected_by(self, change: Change) -> list[Layer]:
        """Return the changed layers, and those after them up to the next measured ones."""
        changed = change.layers
        passing_it_on = set(changed)
        affected = []
        for layer in self.layers[min(changed) :]:
            if layer.index in changed or passing_it_on.intersection(self.inputs_of(layer)):
                affected.append(layer)
                if layer.index not in self.residuals:
                    passing_it_on.add(layer.index)
        return affected

    def _inputs_after(self, change: Change, layer: Layer) -> tuple[int, ...]:
        return change.inputs.get(layer.index, self.inputs_of(layer))

    def _run(
        self, layers: Iterable[Layer], change: Change
    ) -> tuple[dict[int, Tensor], dict[int, Residuals]]:
        """Return the outputs and residuals of these layers. The others' outputs are reused."""
        params = self.params | change.params
        outputs = dict(change.outputs)
        residuals = {}
        for layer in layers:
            if layer.index in change.outputs:
                continue
            inputs = [
                outputs[index] if index in outputs else self.outputs[index]
                for index in self._inputs_after(change, layer)
            ]
            outputs[layer.index], measured = self._run_layer(layer, params, inputs)
            if measured and layer.arrays:  # shared tensors hold their owner's statistics
                residuals[layer.index] = measured
        return outputs, residuals

    @torch.no_grad()
    def _run_layer(
        self, layer: Layer, all_params: Mapping[int, Params], inputs: list[Tensor]
    ) -> tuple[Tensor, Residuals | None]:
        """Return the layer's output, and its residuals if it can be measured."""
        params = all_params.get(layer.options.get("owner", layer.index))
        block = Block(layer, params).eval()
        output = block.linear(*inputs)
        heads = [reader for reader in self.net.readers[layer.index] if reader.kind == "yolo"]
        residuals = None
        if params and has_statistics(params) and output[:, 0].numel() >= MIN_SAMPLES:
            output, residuals = normalise_and_measure(output, params)
        elif block.bn:
            output = block.bn(output)
        elif params and heads:
            residuals = head_residuals(output, heads[0])
        return activated(layer, output), residuals
