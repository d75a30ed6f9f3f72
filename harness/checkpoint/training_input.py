"""What the first batch norm remembers of the images that a network was trained on.

Its running means are its kernels' sums times the mean colour, so least squares gives that colour.
No filter varies more than its input times the sum of its weights' sizes, which gives a floor for
the input's deviation. Neither needs an image.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from harness.checkpoint.statistics import channel_sums, filter_means, has_statistics, live_filters
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params

# What the mean colour leaves unexplained of the running means, in running standard deviations.
LEAST_NOISE = 0.01  # trained models leave up to 0.02
MOST_NOISE = 0.2  # beyond this the statistics do not belong to the kernels
HUGE_DEVIATION = 5.0  # so far beyond 0..1 that noise does not matter
DEAD_STRENGTH = 0.01  # of the median filter's weights, each in units of its own deviation
SPARE_FILTERS = 2  # more than there are channels, or the noise cannot be measured
COLOURFULNESS = 0.25  # how far a channel's mean may be from the others', as a share of the range
# A batch norm starts with mean 0 and variance 1, and short training leaves a share of that.
LEFTOVERS = 1 - np.geomspace(1, 0.01, 40)


@dataclass(frozen=True)
class TrainingInput:
    colour: np.ndarray  # each channel's mean
    covariance: np.ndarray  # of that estimate
    deviation: float  # at least

    @property
    def error(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    def mapped(self, gain: np.ndarray, offset: np.ndarray) -> "TrainingInput":
        """The same for gain · x + offset."""
        covariance = self.covariance * np.outer(gain, gain)
        deviation = self.deviation * float(np.abs(gain).min())
        return TrainingInput(self.colour * gain + offset, covariance, deviation)


@dataclass(frozen=True)
class _Response:
    """How each channel of a layer's output depends on the image."""

    slopes: np.ndarray  # of its mean on each colour's mean
    offset: np.ndarray  # its mean for a black image
    reach: np.ndarray  # the sum of its weights' sizes


def training_inputs(net: Network, params: Mapping[int, Params]) -> list[TrainingInput]:
    """The inputs that would explain the first batch norm, or none if it holds no evidence.

    The first takes its statistics as they are. The others allow for very short training.
    """
    found = _first_norm(net, params)
    if not found:
        return []
    norm, response = found
    live = live_filters(norm) & _has_weights(norm, response)
    # A batch norm on the image itself holds the colour as it is.
    is_direct = bool((np.count_nonzero(response.slopes, axis=1) == 1).all())
    if not has_statistics(norm) or live.sum() < net.shape[0] + (0 if is_direct else SPARE_FILTERS):
        return []
    mean = norm.arrays["mean"][live].astype(np.float64)
    variance = norm.arrays["variance"][live].astype(np.float64)
    weights = 1 / np.sqrt(variance)
    slopes = response.slopes[live] * weights[:, None]
    inputs: list[TrainingInput] = []
    for leftover in LEFTOVERS[norm.arrays["variance"].min().clip(0) >= LEFTOVERS]:
        deviations = np.sqrt((variance - leftover).clip(0) / (1 - leftover))
        floors = deviations / response.reach[live]
        # Kernels that were summed from colour ones keep the variance of colours that now cancel.
        floor = float(floors.max() if net.shape[0] >= 3 else np.median(floors))
        means = (mean / (1 - leftover) - response.offset[live]) * weights
        colour, covariance, noise = _solve(slopes, means, floor)
        if not inputs and noise > MOST_NOISE and floor < HUGE_DEVIATION:
            return []
        inputs.append(TrainingInput(colour, covariance, floor))
    return inputs


def _has_weights(norm: Params, response: _Response) -> np.ndarray:
    """Our files scale a dead filter's variance up, so only its kernel shows that it is dead."""
    strength = response.reach / np.sqrt(np.abs(norm.arrays["variance"]) + 1e-12)
    return np.asarray(strength > DEAD_STRENGTH * np.median(strength))


def _solve(
    slopes: np.ndarray, means: np.ndarray, deviation: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The colour, its covariance and the noise.

    Kernels that treat all channels alike show only the brightness. So the colour is taken to be
    grey as far as they leave it open.
    """
    filters, channels = slopes.shape
    residuals = means - slopes @ np.linalg.lstsq(slopes, means, rcond=None)[0]
    noise = max(float(np.sqrt(residuals @ residuals / max(filters - channels, 1))), LEAST_NOISE)
    brightness = np.linalg.lstsq(slopes.sum(1, keepdims=True), means, rcond=None)[0][0]
    scale = max(2 * abs(brightness), 4 * deviation, 1e-12)  # of the input's range, roughly
    greyness = (np.eye(channels) - 1 / channels) / (COLOURFULNESS * scale) ** 2
    anything = np.eye(channels) / (100 * scale) ** 2  # edge filters show no brightness either
    covariance = np.linalg.pinv(slopes.T @ slopes / noise**2 + greyness + anything, hermitian=True)
    return covariance @ slopes.T @ means / noise**2, covariance, noise


def _first_norm(net: Network, params: Mapping[int, Params]) -> tuple[Params, _Response] | None:
    """The first batch norm and what it is fed, if only linear layers come before it."""
    channels = net.shape[0]
    responses = {IMAGE: _Response(np.eye(channels), np.zeros(channels), np.ones(channels))}
    for layer in net.layers:
        own = params.get(layer.index)
        response = _respond(layer, own, [responses[index] for index in layer.sources])
        if response and own and own.normalised:
            return own, response
        if not response or layer.options.get("activation", "linear") != "linear":
            return None
        responses[layer.index] = response
    return None


def _respond(layer: Layer, params: Params | None, inputs: list[_Response]) -> _Response | None:
    first = inputs[0]
    if layer.kind == "convolutional" and params:
        kernel = params.arrays["kernel"].astype(np.float64)
        sums = channel_sums(layer, kernel)
        return _Response(
            filter_means(layer, sums, first.slopes),
            filter_means(layer, sums, first.offset)[:, 0] + params.arrays.get("bias", 0),
            filter_means(layer, np.abs(kernel).sum((2, 3)), first.reach)[:, 0],
        )
    if layer.kind == "route" and layer["groups"] == 1:
        return _Response(
            np.vstack([part.slopes for part in inputs]),
            np.hstack([part.offset for part in inputs]),
            np.hstack([part.reach for part in inputs]),
        )
    copies = layer.kind == "maxpool" and layer["size"] == 1
    return first if copies or layer.kind in ("batchnorm", "dropout") else None
