"""The input scaling that the user states, and how it is built into darknet's layers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from harness.causes import Cause, Difference
from harness.errors import BadInput
from harness.formats.editing import has_scaling_layer, with_scaling_layer
from harness.formats.layer import bgr_order
from harness.formats.network import Network
from harness.formats.params import Params
from harness.sources.request import SourceRequest
from harness.sources.source import Source


@dataclass(frozen=True)
class Scaling:
    """(x − mean) / std on darknet's input, which is RGB in 0..1."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def stated(cls, request: SourceRequest, channels: int) -> Self:
        """Read --mean and --std, with one value for each channel."""
        mean = _per_channel("--mean", request.mean or (0.0,), channels)
        std = _per_channel("--std", request.std or (1.0,), channels)
        if not std.all():
            raise BadInput(f"Expected no 0 in --std, found {request.std}.")
        return cls(mean, std)

    @classmethod
    def plain(cls, channels: int) -> Self:
        """Return the scaling that changes nothing."""
        return cls(np.zeros(channels), np.ones(channels))

    @property
    def rescales(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    def apply(self, images: np.ndarray) -> np.ndarray:
        scaled = (images - self.mean[:, None, None]) / self.std[:, None, None]
        return scaled.astype(np.float32)

    def before(self, applied: "Scaling") -> "Scaling":
        """Return the scaling that gives this one when `applied` follows it."""
        std = self.std / applied.std
        return Scaling(self.mean - applied.mean * std, std)

    def is_close_to(self, other: "Scaling") -> bool:
        return np.allclose([self.mean, self.std], [other.mean, other.std])

    def as_layer(self) -> Params:
        """Return the arrays of a depthwise 1×1 convolution that applies this scaling."""
        gain = 1 / self.std.astype(np.float32)  # rounded as when a model is traced
        bias = -self.mean.astype(np.float32) * gain
        return Params({"kernel": gain.reshape(-1, 1, 1, 1), "bias": bias})


def _per_channel(option: str, values: tuple[float, ...], channels: int) -> np.ndarray:
    if len(values) not in (1, channels) or not np.isfinite(values).all():
        raise BadInput(f"Expected 1 or {channels} finite numbers in {option}, found {values}.")
    return np.broadcast_to(np.array(values, np.float64), channels)


def fills_first_layer(net: Network, request: SourceRequest) -> bool:
    """Whether the options, and not the checkpoint, supply the cfg's first layer."""
    return bool(request.mean or request.std) and has_scaling_layer(net)


def missing_scaling(source: Source, request: SourceRequest) -> Scaling:
    """Return the part of the stated scaling that the source's layers do not apply yet."""
    channels = source.net.shape[0]
    stated = Scaling.stated(request, channels)  # which also refuses bad values
    if source.binding or fills_first_layer(source.net, request):  # a traced graph includes it
        return Scaling.plain(channels)
    return stated


def fold_colour_order(source: Source, request: SourceRequest) -> None:
    """Fold --bgr into a checkpoint's first kernel. A module's traced graph already includes it."""
    if source.binding or not request.bgr:
        return
    index = 1 if fills_first_layer(source.net, request) else 0
    source.net.layers[index].require(
        _is_sole_reader(source.net, index),
        "",
        "--bgr needs a convolution without groups here, to fold into. Pass --model.",
    )
    params = source.params[index]
    kernel = np.ascontiguousarray(params.arrays["kernel"][:, bgr_order(source.net.shape[0])])
    source.params[index] = replace(params, arrays=params.arrays | {"kernel": kernel})


def _is_sole_reader(net: Network, index: int) -> bool:
    """Whether this layer is a plain convolution, and no other sees its input or its kernel."""
    layer = net.layers[index]
    shared = any(other.options.get("owner") == index for other in net.layers)
    plain = layer.kind == "convolutional" and layer["groups"] == 1 and bool(layer.arrays)
    return plain and not shared and len(net.readers[index - 1]) == 1


def build_in_scaling(source: Source, scaling: Scaling, may_add_layers: bool) -> None:
    """Make the network take 0..1: by its first kernel where that is exact, or by a new layer."""
    if not scaling.rescales:
        return
    first = source.net.layers[0]
    # The model pads with zeros after it has taken off the mean, which no kernel can imitate.
    can_fold = _is_sole_reader(source.net, 0) and not (scaling.mean.any() and first["padding"])
    if can_fold:
        source.params[0] = _folded(source.params[0], scaling)
    elif not may_add_layers:
        message = (
            f"{first.place()}: the model normalises the image first, which cannot be folded into "
            "this layer, and darknet feeds it plain RGB in 0..1."
        )
        fix = "Run `convert` with the same options, and use the cfg that it writes."
        source.differences.append(Difference(Cause.NORMALISATION, 0, message, fix))
    elif not source.differences:  # differences have to keep the layer numbers of the user's cfg
        _insert_scaling_layer(source, scaling)


def _insert_scaling_layer(source: Source, scaling: Scaling) -> None:
    """Add a first layer that applies the scaling, and renumber all that refers to the others."""
    source.net = with_scaling_layer(source.net)
    shifted = {index + 1: params for index, params in source.params.items()}
    source.params = {0: scaling.as_layer()} | shifted
    source.movable = [index + 1 for index in source.movable]
    source.sure_classes = {index + 1: count for index, count in source.sure_classes.items()}


def _folded(params: Params, scaling: Scaling) -> Params:
    """Return a convolution that gives on plain images what this one gives on scaled ones."""
    kernel = params.arrays["kernel"] / scaling.std[:, None, None]
    arrays = params.arrays | {"kernel": kernel.astype(np.float32)}
    if scaling.mean.any():
        bias = params.arrays.get("bias", 0) - kernel.sum((2, 3)) @ scaling.mean
        arrays["bias"] = bias.astype(np.float32)
    return replace(params, arrays=arrays)
