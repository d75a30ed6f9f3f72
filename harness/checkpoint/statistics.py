"""How well each batch norm's running statistics fit what its layer outputs on real images.

Every batch norm normalises by the statistics that it observes. So neither unfamiliar images nor a
wrong layer throw off the layers further on, and a misfit stays where its cause is.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.module import Block


@dataclass
class Trial:
    """The layers that were run, with what they gave."""

    outputs: dict[int, Tensor]
    misfits: dict[int, float]  # in running standard deviations


class Bench:
    """Keeps every output, so that a change can be tried on only the layers near it."""

    def __init__(self, net: Network, params: Mapping[int, Params], images: np.ndarray) -> None:
        self.net, self.params = net, dict(params)
        self.reversed: set[int] = set()
        x = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
        self.outputs, self.misfits = {IMAGE: x}, dict[int, float]()
        self.refresh(0)

    def refresh(self, start: int) -> None:
        last = max(layer.index for layer in self.net.weighted)
        trial = self.run(self.net.layers[start : last + 1], self.params, self.reversed)
        self.outputs |= trial.outputs
        self.misfits |= trial.misfits

    def near(self, changed: list[int]) -> list[Layer]:
        """The changed layers, and those after them up to the next batch norms."""
        found, todo = set(changed), list(changed)
        while todo:
            for reader in self.net.readers[todo.pop()]:
                if reader.index not in found and reader.index in self.outputs:
                    found.add(reader.index)
                    todo += [] if reader.index in self.misfits else [reader.index]
        return [self.net.layers[i] for i in sorted(found)]

    @torch.no_grad()
    def run(self, layers: list[Layer], params: Mapping[int, Params], reverse: set[int]) -> Trial:
        trial = Trial({}, {})
        for layer in layers:
            xs = [(trial.outputs if i in trial.outputs else self.outputs)[i] for i in layer.sources]
            block = Block(layer, params.get(layer.options.get("owner", layer.index)))
            y = block.linear(*(xs[::-1] if layer.index in reverse else xs))
            if block.bn:
                y, trial.misfits[layer.index] = _normalise(y, block.bn)
            elif heads := [r for r in self.net.readers[layer.index] if r.kind == "yolo"]:
                trial.misfits[layer.index] = _head_misfit(y, heads[0])
            trial.outputs[layer.index] = block.activate(y)
        return trial


def _normalise(y: Tensor, bn: torch.nn.BatchNorm2d) -> tuple[Tensor, float]:
    assert bn.running_mean is not None and bn.running_var is not None
    expected = bn.running_var.clamp(min=1e-30)
    mean, variance = torch.zeros_like(expected), torch.ones_like(expected)
    if y[:, 0].numel() > 1:
        # In a filter that is dying, epsilon outweighs the variance and damps the output.
        gain = bn.weight * (expected / (expected + bn.eps)).sqrt()
        y = torch.batch_norm(y, gain, bn.bias, mean, variance, True, 1.0, 1e-20, False)
    live = expected > (1e-4 * expected.median()).clamp(min=1e-7)
    shift = ((mean - bn.running_mean) / expected.sqrt())[live].abs().clamp(max=3).mean()
    spread = ((variance + 1e-20) / expected)[live].log() / 2
    scatter = (spread - spread.nanmedian()).abs().clamp(max=2).mean()
    return y, float((shift + scatter / 2).nan_to_num(0 if not live.any() else 3))


def _head_misfit(y: Tensor, head: Layer) -> float:
    """A head has no statistics, but a trained one centres its boxes' offsets on 0."""
    offsets = y.unflatten(1, (len(head["mask"]), -1))[:, :, :2].mean((0, 3, 4))
    return float(offsets.abs().clamp(max=3).mean().nan_to_num(3))
