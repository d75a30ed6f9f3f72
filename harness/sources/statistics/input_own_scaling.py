"""Measure what a module's own `forward` does to an image before its first convolution."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from harness.formats.layer import Shape
from harness.sources.records.recorded_scaling import MAX_BYTE, is_about
from harness.sources.scaling import Scaling
from harness.tracing.recording.model import Model


@dataclass(frozen=True)
class OwnScaling:
    scaling: Scaling  # in the order of the channels that the convolution gets
    flips: bool = False  # it reverses the channels

    def includes(self, whole: Scaling) -> bool:
        """Say whether the module applies this scaling itself, to an image in 0..1 or 0..255."""
        return self.scaling.rescales and changes_only_range(whole.before(self.scaling))


def changes_only_range(scaling: Scaling) -> bool:
    """Say whether it leaves 0..1 as it is, or makes 0..255 of it."""
    plain = Scaling.plain(len(scaling.std))
    return is_about(scaling, plain) or is_about(scaling, Scaling(plain.mean, plain.std / MAX_BYTE))


def own_scaling(module: nn.Module | None, shape: Shape) -> OwnScaling:
    """Return the module's scaling, which is plain if it has none or none can be measured."""
    channels = shape[0]
    unscaled = OwnScaling(Scaling.plain(channels))
    if module is None:
        return unscaled
    # The colours are as large as a byte, so that a mean for 0..255 leaves the gain its digits.
    colours = MAX_BYTE * np.array([np.zeros(channels), np.ones(channels), np.eye(channels)[0]])
    black, white, red = (_fed_colour(module, shape, colour) for colour in colours)
    if not len(black) == len(white) == len(red) == channels or (white == black).any():
        return unscaled
    std = MAX_BYTE / (white - black)
    return OwnScaling(Scaling(-black * std, std), flips=bool(red[0] == black[0]))


def _fed_colour(module: nn.Module, shape: Shape, colour: np.ndarray) -> np.ndarray:
    """Return the middle pixel that the first convolution gets of an image in one colour."""
    pixels: list[np.ndarray] = []

    def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and not pixels:
            height, width = inputs[0].shape[-2:]
            pixel = inputs[0][..., height // 2, width // 2].flatten()
            pixels.append(pixel[: len(colour)].double().numpy().copy())

    image = torch.tensor(colour).float().view(1, -1, 1, 1).repeat(1, 1, *shape[1:])
    convolutions = [part for part in module.modules() if isinstance(part, nn.Conv2d)]
    hooks = [part.register_forward_pre_hook(keep) for part in convolutions]
    try:
        with suppress(Exception):  # only the start matters, and tracing explains a fault
            Model(module)(image)
    finally:
        for hook in hooks:
            hook.remove()
    return pixels[0] if pixels else np.empty(0)
