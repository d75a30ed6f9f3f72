"""Signs of the input's scale in a network whose first layer has no batch norm to remember it."""

import numpy as np
import torch

from harness.checkpoint.audit import image_batch
from harness.checkpoint.statistics import has_statistics, live_filters
from harness.formats.layer import Layer
from harness.formats.network import smaller
from harness.images import find_images
from harness.reference.module import Block, Darknet
from harness.sources.scaling import Scaling
from harness.sources.source import Source

# A network for 0..255 gets 255 times less contrast than it expects. Photographs give a network
# for 0..1 at least a few tenths of what its own images did.
FAINT = 1 / 30
_EARLY = 12  # layers. Further on, the biases have drowned the image's scale


@torch.no_grad()
def faint_response(source: Source, lacking: Scaling) -> str:
    """Says which layer hardly responds to photographs, or is empty."""
    net = smaller(source.net)
    x = torch.from_numpy(lacking.apply(image_batch(find_images([]), net)))
    module = Darknet(net, source.params)
    outputs = {net.layers[0].sources[0]: x}
    is_first = True
    for block in module.blocks[:_EARLY]:
        layer = block.layer
        inputs = [outputs[index] for index in layer.sources]
        params = source.params.get(layer.index)
        if params and has_statistics(params) and (live := live_filters(params)).any():
            found = _deviations(block, inputs)[live]
            share = np.median(found / np.sqrt(params.arrays["variance"][live]))
            return _sentence(layer, share, "what its batch norm remembers")
        if is_first and params and "bias" in params.arrays and _is_activated(layer):
            biases = np.abs(params.arrays["bias"]).mean()
            share = _deviations(block, inputs).mean() / biases if biases else np.inf
            if sentence := _sentence(layer, share, "its biases"):
                return sentence
        is_first &= not _is_activated(layer)
        outputs[layer.index] = block(*inputs)
    return ""


def _is_activated(layer: Layer) -> bool:
    return bool(layer.options.get("activation", "linear") != "linear")


def _deviations(block: Block, inputs: list[torch.Tensor]) -> np.ndarray:
    return block.linear(*inputs).std((0, 2, 3)).numpy()


def _sentence(layer: Layer, share: float, of_what: str) -> str:
    if not share < FAINT:
        return ""
    return f"{layer.place()}: photographs move this layer's output by {share:.1%} of {of_what}"
