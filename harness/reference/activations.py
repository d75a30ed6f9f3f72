"""Darknet's activations. The formulas and their constants are those of activations.h and .c."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_SUM_EPS = 1e-4  # activate_array_normalize_channels starts its sum from this


def _stair(x: Tensor) -> Tensor:
    whole = x.floor()
    return (x / 2).floor() + (x - whole) * (whole % 2)


def _shares(x: Tensor) -> Tensor:
    """Return each channel's share of the sum over the channels."""
    return x / (_SUM_EPS + x.sum(1, keepdim=True))


ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "logistic": torch.sigmoid,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "revleaky": lambda x: F.leaky_relu(x, 0.1),
    "relie": lambda x: F.leaky_relu(x, 0.01),
    "tanh": torch.tanh,
    "loggy": lambda x: 2 * x.sigmoid() - 1,
    "ramp": lambda x: x.relu() + 0.1 * x,
    "elu": F.elu,
    "selu": lambda x: 1.0507 * F.elu(x, 1.6732),
    "hardtan": F.hardtanh,
    "lhtan": lambda x: torch.lerp(x.clamp(0, 1), x, 0.001),
    "plse": lambda x: x.clamp(-4, 4) / 8 + 0.5 + 0.01 * (x - x.clamp(-4, 4)),
    "stair": _stair,
    "swish": F.silu,
    "mish": F.mish,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "hard_mish": lambda x: x / 2 * (x + 2).clamp(0, 2),
    "normalize_channels": lambda x: _shares(x.relu()),
    "normalize_channels_softmax": lambda x: _shares(x.exp()),
    "normalize_channels_softmax_maxval": lambda x: _shares((x - x.amax(1, keepdim=True)).exp()),
}
