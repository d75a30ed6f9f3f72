"""Read from the first batch norm what the images were like that a network was trained on.

Its running means are its kernels' sums times the mean colour, so least squares gives that colour.
No filter varies more than its input times the sum of its weights' sizes, which gives a floor for
the input's deviation. Neither needs an image.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from harness.checkpoint.means import channel_sums, filter_means
from harness.checkpoint.misfit import live_filters
from harness.checkpoint.statistics import has_statistics
from harness.formats.layer import COLOUR_CHANNELS, IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params, is_scaled_up

# The noise is what the mean colour leaves unexplained of the running means, in running deviations.
MIN_NOISE = 0.01  # assumed at least; trained models leave up to 0.02
MAX_NOISE = 0.2  # beyond this the statistics do not belong to the kernels
HUGE_DEVIATION = 5.0  # so far beyond 0..1 that the noise does not matter
SPARE_FILTERS = 2  # more than there are channels, or the noise cannot be measured
# A filter's strength is its weights' size over its deviation. Below this share of the median
# strength it is dead.
DEAD_SHARE = 0.01
# In our own files a variance includes the epsilon, so a filter that is nearly dead overstates the
# input's deviation. timm's MobileNetV2 has one such filter. So many of the highest are ignored.
NEARLY_DEAD_FILTERS = 2
# Two priors on the mean colour, as deviations in units of the input's range.
COLOUR_PRIOR = 0.25  # how far one channel may be from the others
BRIGHTNESS_PRIOR = 100  # so wide that it only keeps the equations solvable
# Images have a range of roughly twice their mean, or four times their deviation.
RANGE_OVER_MEAN = 2
RANGE_OVER_DEVIATION = 4
# A batch norm starts with mean 0 and variance 1, and short training leaves a share of that. These
# shares are tried, from none to 99%.
LEFTOVERS = 1 - np.geomspace(1, 0.01, 40)
_TINY = 1e-12  # only keeps divisions finite


@dataclass(frozen=True)
class TrainingInput:
    """An estimate of what a network was fed in training."""

    colour: np.ndarray  # each channel's mean
    covariance: np.ndarray  # of the estimate of that colour
    min_deviation: float

    @property
    def standard_error(self) -> np.ndarray:
        """That of each channel's mean."""
        return np.sqrt(np.diag(self.covariance))

    def scaled(self, gain: np.ndarray, offset: np.ndarray) -> "TrainingInput":
        """Return the same estimate for gain · input + offset."""
        covariance = self.covariance * np.outer(gain, gain)
        min_deviation = self.min_deviation * float(np.abs(gain).min())
        return TrainingInput(self.colour * gain + offset, covariance, min_deviation)


@dataclass(frozen=True)
class _Response:
    """How each channel of a layer's output depends on the image."""

    slopes: np.ndarray  # of its mean on each colour's mean, as channels × colours
    offset: np.ndarray  # its mean for a black image
    max_gain: np.ndarray  # the sum of its weights' sizes

    def of(self, channels: np.ndarray) -> "_Response":
        """Return the response of the channels in a mask."""
        return _Response(self.slopes[channels], self.offset[channels], self.max_gain[channels])


def training_inputs(net: Network, params: Mapping[int, Params]) -> list[TrainingInput]:
    """Return the inputs that would explain the first batch norm, or none if it holds no evidence.

    The first takes its statistics as they are. The others allow for ever shorter training.
    """
    found = _first_norm(net, params)
    if not found:
        return []
    norm, response = found
    live = live_filters(norm) & _has_weights(norm, response)
    if not has_statistics(norm) or live.sum() < _filters_needed(response):
        return []

    mean = norm.arrays["mean"][live].astype(np.float64)
    variance = norm.arrays["variance"][live].astype(np.float64)
    # No variance can be below what is left over of the initial 1.
    leftovers = LEFTOVERS[norm.arrays["variance"].min().clip(0) >= LEFTOVERS]
    outliers = NEARLY_DEAD_FILTERS if is_scaled_up(norm) else 0
    inputs: list[TrainingInput] = []
    for leftover in leftovers:
        estimate, noise = _estimate(response.of(live), mean, variance, leftover, outliers)
        is_first = not inputs
        if is_first and noise > MAX_NOISE and estimate.min_deviation < HUGE_DEVIATION:
            return []
        inputs.append(estimate)
    return inputs


def _has_weights(norm: Params, response: _Response) -> np.ndarray:
    """Return a mask of the filters whose kernels are not dead.

    Our own files scale a dead filter's variance up, so there only its kernel shows that it is dead.
    """
    strength = response.max_gain / np.sqrt(np.abs(norm.arrays["variance"]) + _TINY)
    return np.asarray(strength > DEAD_SHARE * np.median(strength))


def _filters_needed(response: _Response) -> int:
    """Return how many live filters it takes to estimate the colour."""
    colours = response.slopes.shape[1]
    # A batch norm on the image itself holds the colour as it is, with no noise to measure.
    is_direct = (np.count_nonzero(response.slopes, axis=1) == 1).all()
    return colours if is_direct else colours + SPARE_FILTERS


def _estimate(
    response: _Response, mean: np.ndarray, variance: np.ndarray, leftover: float, outliers: int
) -> tuple[TrainingInput, float]:
    """Return the input that explains these running statistics, and the noise that it leaves.

    The `outliers` filters that ask for the largest deviation do not count for that.
    """
    trained_share = 1 - leftover
    deviations = np.sqrt((variance - leftover).clip(0) / trained_share)
    floors = deviations / response.max_gain
    # Kernels that were summed from colour ones keep the variance of colours that now cancel.
    has_colour = response.slopes.shape[1] >= COLOUR_CHANNELS
    highest = np.sort(floors)[::-1][min(outliers, len(floors) - 1)]
    min_deviation = float(highest if has_colour else np.median(floors))

    weights = 1 / np.sqrt(variance)  # so that each filter's equation is in its own deviations
    slopes = response.slopes * weights[:, None]
    means = (mean / trained_share - response.offset) * weights
    noise = _noise(slopes, means)
    precision = slopes.T @ slopes / noise**2 + _prior_precision(slopes, means, min_deviation)
    covariance = np.linalg.pinv(precision, hermitian=True)
    colour = covariance @ slopes.T @ means / noise**2
    return TrainingInput(colour, covariance, min_deviation), noise


def _noise(slopes: np.ndarray, means: np.ndarray) -> float:
    """Return the deviation of what least squares leaves unexplained of the means."""
    filters, colours = slopes.shape
    residuals = means - slopes @ _least_squares(slopes, means)
    degrees_of_freedom = max(filters - colours, 1)
    return max(float(np.sqrt(residuals @ residuals / degrees_of_freedom)), MIN_NOISE)


def _prior_precision(slopes: np.ndarray, means: np.ndarray, min_deviation: float) -> np.ndarray:
    """Return the inverse covariance of a prior that the colour is grey, and of any brightness.

    Kernels that treat all channels alike show only the brightness, and edge filters not even that.
    The prior decides what they leave open.
    """
    colours = slopes.shape[1]
    (brightness,) = _least_squares(slopes.sum(1, keepdims=True), means)
    input_range = max(
        RANGE_OVER_MEAN * abs(brightness), RANGE_OVER_DEVIATION * min_deviation, _TINY
    )
    greyness = (np.eye(colours) - 1 / colours) / (COLOUR_PRIOR * input_range) ** 2
    any_brightness = np.eye(colours) / (BRIGHTNESS_PRIOR * input_range) ** 2
    return greyness + any_brightness


def _least_squares(matrix: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(matrix, targets, rcond=None)[0]


def _first_norm(net: Network, params: Mapping[int, Params]) -> tuple[Params, _Response] | None:
    """Return the first batch norm and what it is fed, if only linear layers come before it."""
    colours = net.shape[0]
    responses = {IMAGE: _Response(np.eye(colours), np.zeros(colours), np.ones(colours))}
    for layer in net.layers:
        own = params.get(layer.index)
        response = _response_of(layer, own, [responses[index] for index in layer.input_indices])
        if not response:
            return None
        if own and own.normalised:
            return own, response
        if layer.options.get("activation", "linear") != "linear":
            return None
        responses[layer.index] = response
    return None


def _response_of(layer: Layer, params: Params | None, inputs: list[_Response]) -> _Response | None:
    """Return the layer's response before its batch norm, or None for a kind that is not linear."""
    first = inputs[0]
    if layer.kind == "convolutional" and params:
        kernel = params.arrays["kernel"].astype(np.float64)
        sums = channel_sums(layer, kernel)
        return _Response(
            slopes=filter_means(layer, sums, first.slopes),
            offset=filter_means(layer, sums, first.offset)[:, 0] + params.arrays.get("bias", 0),
            max_gain=filter_means(layer, np.abs(kernel).sum((2, 3)), first.max_gain)[:, 0],
        )
    if layer.kind == "route" and layer["groups"] == 1:
        return _Response(
            slopes=np.vstack([part.slopes for part in inputs]),
            offset=np.hstack([part.offset for part in inputs]),
            max_gain=np.hstack([part.max_gain for part in inputs]),
        )
    only_picks_pixels = layer.kind == "maxpool" and layer["size"] == 1
    if only_picks_pixels or layer.kind in ("batchnorm", "dropout"):
        return first
    return None
