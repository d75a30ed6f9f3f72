"""Signs of the input's scale in a network whose first layer has no batch norm to remember it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.checkpoint.audit import photograph_batch
from harness.checkpoint.statistics import MAX_SHIFT, has_statistics, live_filters
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import smaller
from harness.reference.module import Darknet
from harness.sources.scaling import Scaling
from harness.sources.source import Source

# A network for 0..255 gets 255 times less contrast than it expects. Photographs give a network
# for 0..1 at least a few tenths of what its own images did.
FAINT = 1 / 30
_EARLY = 12  # layers. Further on, the biases have drowned the image's scale


@dataclass
class EarlyLayers:
    """The first layers, run on photographs."""

    source: Source

    def __post_init__(self) -> None:
        net = smaller(self.source.net)
        self.photographs = photograph_batch(net.shape)
        self.blocks = Darknet(net, self.source.params).blocks[:_EARLY]

    def _linear_outputs(self, scaling: Scaling) -> Iterator[tuple[Layer, Tensor]]:
        outputs = {IMAGE: torch.from_numpy(scaling.apply(self.photographs))}
        for block in self.blocks:
            inputs = [outputs[index] for index in block.layer.sources]
            yield block.layer, block.linear(*inputs)
            outputs[block.layer.index] = block(*inputs)

    @torch.no_grad()
    def misfit(self, scaling: Scaling) -> float | None:
        """At the first batch norm: the shift in deviations, plus the logarithm of their ratio."""
        for layer, y in self._linear_outputs(scaling):
            params = self.source.params.get(layer.index)
            if params and has_statistics(params) and (live := live_filters(params)).any():
                deviation = np.sqrt(params.arrays["variance"][live])
                shift = (y.mean((0, 2, 3)).numpy() - params.arrays["mean"])[live] / deviation
                spread = np.log(y.std((0, 2, 3)).numpy()[live] / deviation + 1e-20)
                return float(np.median(np.abs(shift).clip(max=MAX_SHIFT) + np.abs(spread)))
        return None

    @torch.no_grad()
    def faint_response(self, scaling: Scaling) -> str:
        """Says so if the first activated layer's biases drown the image, or is empty."""
        for layer, y in self._linear_outputs(scaling):
            if layer.options.get("activation", "linear") == "linear":
                continue
            params = self.source.params.get(layer.index)
            if not params or params.normalised or not np.any(params.arrays.get("bias", 0)):
                return ""
            share = float(y.std((0, 2, 3)).mean()) / np.abs(params.arrays["bias"]).mean()
            sentence = f"photographs move this layer's output by {share:.1%} of its biases"
            bytes_would_cure_it = share < FAINT < share * 255
            return f"{layer.place()}: {sentence}" if bytes_would_cure_it else ""
        return ""
