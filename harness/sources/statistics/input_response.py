"""Find signs of the input's scale where the first layer has no batch norm to remember it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.checkpoint.audit import image_batch, photograph_batch
from harness.checkpoint.means import channel_means
from harness.checkpoint.misfit import TINY, live_filters, shift_errors
from harness.checkpoint.statistics import has_statistics
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import at_small_size
from harness.reference.module import Darknet
from harness.sources.records.recorded_scaling import MAX_BYTE
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import common_scalings

# The best wrong scaling left at least 1.9 times the misfit of the right one. That was measured at
# 64, 96 and 224 pixels, on timm's resnet18.a1_in1k and resnet50.a1_in1k and two fine-tuned copies.
CLEARLY = 1.5
# A layer's response is its output's deviation as a share of its biases. Photographs give a network
# for 0..1 at least a few tenths, and one for 0..255 gets 255 times less. This lies in between.
FAINT_RESPONSE = 1 / 30
# Further on than these, the biases have drowned the image's scale. The second count is for a model
# whose first layers needed many helper layers, as a reflecting border does.
EARLY_LAYERS = 12
EARLY_OWN_LAYERS = 4


class EarlyLayers:
    """Runs a network's first layers on the photographs, under any scaling.

    `built_in` is the scaling that the layers apply themselves. Any other is tried in its place.
    `images` are the user's own, which may be more like those of the training.
    """

    def __init__(self, source: Source, built_in: Scaling, images: Sequence[Path] = ()) -> None:
        net = at_small_size(source.net)
        self.params = source.unfused_params
        self.built_in = built_in
        self.photographs = photograph_batch(net.shape)
        self.batches = [self.photographs]
        if images:
            self.batches.append(image_batch(images, net.shape))
        self.blocks = Darknet(net, self.params).blocks[: _early_count(source)]

    @classmethod
    def of_stated(
        cls, source: Source, stated: Scaling, lacking: Scaling, images: Sequence[Path] = ()
    ) -> "EarlyLayers":
        """`lacking` is the part of `stated` that the layers do not hold yet: all or nothing."""
        return cls(source, Scaling.plain(len(stated.std)) if lacking.rescales else stated, images)

    def rivals_of(self, scaling: Scaling) -> dict[str, float]:
        """Return the misfits of the other common scalings by name, the best first."""
        misfits = {
            name: self.misfit(common)
            for name, common in common_scalings(len(scaling.std)).items()
            if not common.is_close_to(scaling)
        }
        return dict(sorted(misfits.items(), key=lambda entry: entry[1]))

    def misfit(self, scaling: Scaling) -> float:
        """Return the misfit on the photographs or on the user's images, whichever is less."""
        return min(self._misfit_on(batch, scaling) for batch in self.batches)

    @torch.no_grad()
    def _misfit_on(self, batch: np.ndarray, scaling: Scaling) -> float:
        """Return the median error of the first trained batch norm, or infinity if there is none.

        Unlike in the audit, a spread that all filters share counts, since it shows the scale.
        """
        for layer, output in self._linear_outputs(batch, scaling):
            params = self.params.get(layer.index)
            if not params or not has_statistics(params):
                continue
            live = live_filters(params)
            if not live.any():
                continue
            deviation = np.sqrt(params.arrays["variance"][live])
            shift = (channel_means(output) - params.arrays["mean"])[live] / deviation
            spread = np.log(output.std((0, 2, 3)).numpy()[live] / deviation + TINY)
            return float(np.median(shift_errors(shift) + np.abs(spread)))
        return np.inf

    @torch.no_grad()
    def faint_response(self, scaling: Scaling) -> str | None:
        """Describe it if the first activated layer's biases drown the image, but not in 0..255."""
        for layer, output in self._linear_outputs(self.photographs, scaling):
            if layer.options.get("activation", "linear") != "linear":
                return self._describe_if_faint(layer, output)
        return None

    def _describe_if_faint(self, layer: Layer, output: Tensor) -> str | None:
        params = self.params.get(layer.index)
        if not params or params.normalised or not np.any(params.arrays.get("bias", 0)):
            return None
        response = float(output.std((0, 2, 3)).mean()) / np.abs(params.arrays["bias"]).mean()
        if not response < FAINT_RESPONSE < response * MAX_BYTE:
            return None
        return (
            f"{layer.place()}: photographs move this layer's output by {response:.1%} of its biases"
        )

    def _linear_outputs(
        self, batch: np.ndarray, scaling: Scaling
    ) -> Iterator[tuple[Layer, Tensor]]:
        """Yield each layer with its output before its batch norm and its activation."""
        images = scaling.before(self.built_in).apply(batch)
        outputs = {IMAGE: torch.from_numpy(images)}
        for block in self.blocks:
            inputs = [outputs[index] for index in block.layer.input_indices]
            yield block.layer, block.linear(*inputs)
            outputs[block.layer.index] = block(*inputs)


def _early_count(source: Source) -> int:
    """Return how many layers, from the first on, still show the image's scale."""
    own = sorted(index for index, params in source.params.items() if params.keys)
    return max([EARLY_LAYERS, *(index + 1 for index in own[:EARLY_OWN_LAYERS])])
