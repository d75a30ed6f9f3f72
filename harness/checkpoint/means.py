"""Work out a convolution's mean output from its input's means, without running it."""

import numpy as np
from torch import Tensor

from harness.formats.layer import Layer


def channel_means(images: Tensor) -> np.ndarray:
    """Return the mean of each channel, over all images and positions."""
    return images.mean((0, 2, 3)).numpy()


def channel_sums(layer: Layer, kernel: np.ndarray) -> np.ndarray:
    """Return what each input channel's mean adds to each filter's, as filters × a group's channels.

    A tap of the kernel counts as often as it falls inside the input, and not on the padding.
    """
    rows = _shares_inside(layer, axis=1, stride=layer["stride_y"])
    columns = _shares_inside(layer, axis=2, stride=layer["stride_x"])
    tap_weights = np.outer(rows, columns).ravel()
    return (kernel.reshape(-1, len(tap_weights)) @ tap_weights).reshape(kernel.shape[:2])


def _shares_inside(layer: Layer, axis: int, stride: int) -> np.ndarray:
    """Return, for each tap along one axis, the share of its positions that are inside the input."""
    taps = (np.arange(layer["size"]) - layer["padding"]) * layer["dilation"]
    positions = taps[:, None] + stride * np.arange(layer.shape[axis])
    inside = (positions >= 0) & (positions < layer.inputs[0][axis])
    return inside.mean(1, dtype=np.float32)


def filter_means(layer: Layer, sums: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """Return a convolution's mean output without its bias, as filters × columns.

    `sums` comes from `channel_sums`. `input_means` has a row for each input channel, and one column
    or several. Each column is treated as an input of its own.
    """
    groups = layer["groups"]
    channels_in_a_group = sums.shape[1]
    grouped_sums = sums.reshape(groups, -1, channels_in_a_group)
    grouped_means = input_means.reshape(groups, channels_in_a_group, -1)
    return (grouped_sums @ grouped_means).reshape(len(sums), -1)
