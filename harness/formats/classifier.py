"""Whether a network ends in class scores, and the [softmax] that darknet's commands expect."""

import math
from collections.abc import Mapping

import numpy as np

from harness.formats import cfg, signature
from harness.formats.editing import is_helper, title
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network, parse_network
from harness.formats.params import Params

SOFTMAX_NOTE = "The cfg ends in [softmax], so its outputs are probabilities."

Bounds = tuple[float, float]  # the lowest and the highest value
_UNBOUNDED = (-math.inf, math.inf)
_ROUNDING = 1e-5  # by which the float32 weights of a mean may add up to more than 1
# These only move, select or average values.
_KEEP_BOUNDS = (
    *("maxpool", "avgpool", "local_avgpool", "route", "dropout"),
    *("reorg", "reorg3d", "activation"),
)
_CLIPS = {"linear": _UNBOUNDED, "relu": (0, math.inf), "relu6": (0, 6)}


def gives_vector(net: Network) -> bool:
    """Whether its only output is one number for each of several classes or features."""
    channels, height, width = net.output.shape
    return not net.heads and len(net.outputs) == 1 and channels > 1 and height == width == 1


def gives_probabilities(net: Network, params: Mapping[int, Params] | None = None) -> bool:
    """Whether its output stays in 0..1, as after a sigmoid or a softmax.

    With `params`, it also sees through the layers that stand for constant scales and offsets.
    """
    bounds = {IMAGE: _UNBOUNDED}
    for layer in net.layers:
        inputs = [bounds[index] for index in layer.input_indices]
        constants = None
        if params and layer.arrays and is_helper(title(net, layer)):
            constants = params.get(layer.index)
        bounds[layer.index] = _bounds(layer, inputs, constants)
    low, high = bounds[net.output.index]
    return low >= -_ROUNDING and high <= 1 + _ROUNDING


def _bounds(layer: Layer, inputs: list[Bounds], constants: Params | None) -> Bounds:
    """Return the bounds of a layer's output, from those of its inputs."""
    activation = layer.options.get("activation", "linear")
    if layer.kind in ("softmax", "logistic") or activation == "logistic":
        return 0, 1
    if activation not in _CLIPS:
        return _UNBOUNDED
    low, high = np.clip(_bounds_before_activation(layer, inputs, constants), *_CLIPS[activation])
    return float(low), float(high)


def _bounds_before_activation(
    layer: Layer, inputs: list[Bounds], constants: Params | None
) -> Bounds:
    if not inputs or not np.isfinite(inputs).all():
        return _UNBOUNDED
    lows, highs = zip(*inputs, strict=True)
    if layer.kind in _KEEP_BOUNDS:
        return min(lows), max(highs)
    if layer.kind == "shortcut" and not layer.arrays:
        return sum(lows), sum(highs)
    if layer.kind in ("sam", "scale_channels") and min(lows) >= 0:
        return math.prod(lows), math.prod(highs)
    if constants and "kernel" in constants.arrays and not constants.normalised:
        kernel = constants.arrays["kernel"]
        rows = kernel.reshape(len(kernel), -1)
        ends = np.stack([rows * min(*lows, 0), rows * max(*highs, 0)])  # padding adds zeros
        bias = constants.arrays.get("bias", 0)
        return (ends.min(0).sum(1) + bias).min(), (ends.max(0).sum(1) + bias).max()
    return _UNBOUNDED


def gives_logits(net: Network) -> bool:
    """Whether it ends in class scores that still need a softmax.

    Such scores come from a linear layer, or as in SqueezeNet from a pool after a convolution
    without a batch norm. A backbone's features end in an activation or a norm instead.
    """
    if not gives_vector(net) or gives_probabilities(net) or has_loss(net):
        return False
    last = net.output
    if last.kind == "avgpool" and last.index:
        pooled = net.layers[last.index - 1]
        return pooled.kind == "convolutional" and not pooled["batch_normalize"]
    is_models_layer = bool(last.arrays) and not is_helper(title(net, last))
    return is_models_layer and last.options.get("activation") == "linear"


def has_loss(net: Network) -> bool:
    """Whether darknet has something to train it by."""
    return bool(net.heads) or net.layers[-1].kind in ("softmax", "cost")


def with_softmax(net: Network) -> Network:
    section = cfg.Section("softmax", title=f"{len(net.layers)}: the classes' probabilities")
    return parse_network(f"{signature.unsigned(net.text)}\n{cfg.dump([section])}", net.file)
