"""Choose the swish layers that an export gives a floor.

Some stock builds compute NaN for the swish of a very negative number. A floor clamps the input from
below, and costs a layer, so only the layers that come near that limit get one.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.checkpoint.audit import photograph_batch
from harness.forks.builds import LARGEST_EXPONENT
from harness.formats.layer import Layer, Shape
from harness.formats.network import at_small_size
from harness.images import STRETCH, fit, to_input
from harness.reference.module import Darknet
from harness.sources.source import Source
from harness.tracing.writing.workarounds import swish_layers

# In the trained YOLOv5n and YOLOv8s, 64 other photographs took a layer up to 2.7 times as low as
# ours did. Noise took the first layers up to 6 times as low, so it is among the images.
_MARGIN = 5
_NOISE_GRAINS = (1, 2, 4)  # in pixels


@torch.no_grad()
def endangered_swishes(source: Source, images: Sequence[Path]) -> frozenset[int]:
    """Return the positions, among `swish_layers`, of the layers that need a floor."""
    positions = {layer.index: position for position, layer in enumerate(swish_layers(source.net))}
    if not positions:
        return frozenset()
    found = set()

    def observe(layer: Layer, before_activation: Tensor) -> None:
        if layer.index in positions and before_activation.min() * _MARGIN < -LARGEST_EXPONENT:
            found.add(positions[layer.index])

    net = at_small_size(source.net)
    module = Darknet(net, source.params)
    for image in _trial_images(net.shape, images):
        for _ in module.outputs(torch.from_numpy(image), observe):  # which runs each layer
            pass
    return frozenset(found)


def _trial_images(shape: Shape, own_images: Sequence[Path]) -> Iterator[np.ndarray]:
    """Yield the shipped photographs, the user's images and noise, each as a batch of one."""
    for photograph in photograph_batch(shape):
        yield photograph[None].copy()  # the batch is shared with the audit
    for path in own_images:
        pixels, _ = fit(path, shape, STRETCH)
        yield to_input(pixels)
    generator = np.random.default_rng(0)
    _, height, width = shape
    for grain in _NOISE_GRAINS:
        noise = generator.integers(0, 2, (1, *shape)).repeat(grain, 2).repeat(grain, 3)
        yield noise[:, :, :height, :width].astype(np.float32)
