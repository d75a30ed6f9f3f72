"""Measure how far a layer's output on some images is from its batch norm's running statistics.

A filter's *error* says how far its mean and its deviation are off. A layer's *misfit* is the mean
error of its filters. Both are in running standard deviations, so that layers can be compared.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.formats.head_layout import CENTRE
from harness.formats.layer import Layer
from harness.formats.params import Params

# The correct layers of the tuning models in docs/audit.md stay below this, even on another kind of
# image.
MAX_CORRECT_MISFIT = 0.35
SIGNIFICANT = 3.0  # standard errors: the usual three-sigma rule
# Errors are capped, so that a few wild filters cannot decide a layer's misfit.
MAX_SHIFT = 3.0  # running standard deviations
MAX_SPREAD = 2.0  # the natural logarithm of a ratio of deviations
SPREAD_WEIGHT = 0.5  # in a filter's error, where the shift has a weight of 1
OVERFLOW = 1e3  # stands for NaN and infinity; it only has to be far past the caps
# A filter is dead if its running variance is below either of these.
DEAD_SHARE = 1e-4  # of the median variance in its layer
DEAD_VARIANCE = 1e-7
# These only keep divisions and logarithms finite.
TINY_VARIANCE = 1e-30
TINY = 1e-20
TINY_DEVIATION = 1e-12


@dataclass(frozen=True)
class Residuals:
    """How the output of each live filter of a layer departs from its running statistics."""

    shift: np.ndarray  # of the mean, in running standard deviations
    spread: np.ndarray  # the logarithm of the observed deviation over the running one
    running_means: np.ndarray  # in running standard deviations

    @property
    def observed_means(self) -> np.ndarray:
        return self.running_means + self.shift

    @property
    def errors(self) -> np.ndarray:
        """Each filter's error.

        Other images widen or narrow all filters alike, so only the scatter of the spreads counts.
        """
        scatter = self.spread - np.median(self.spread)
        return shift_errors(self.shift) + SPREAD_WEIGHT * np.abs(scatter).clip(max=MAX_SPREAD)

    @property
    def misfit(self) -> float:
        return float(self.errors.mean())


def shift_errors(shifts: np.ndarray) -> np.ndarray:
    """Return the part of each filter's error that comes from its mean."""
    return np.abs(shifts).clip(max=MAX_SHIFT)


def shift_misfit(shifts: np.ndarray) -> float:
    """Return a layer's misfit, judged by its means only."""
    return float(shift_errors(shifts).mean())


def significance(worse: np.ndarray, better: np.ndarray) -> float:
    """Return Student's paired t for two errors of each filter.

    Among few filters, luck can look like a better match, and t allows for their number.
    """
    gaps = worse - better
    if len(gaps) < 2:
        return 0.0
    return float(gaps.mean() / (gaps.std(ddof=1) + TINY_DEVIATION) * np.sqrt(len(gaps)))


def live_filters(params: Params) -> np.ndarray:
    """Return a mask of the filters that vary. A dead filter's statistics are rounding errors."""
    variance = params.arrays["variance"]
    return variance > max(DEAD_SHARE * float(np.median(variance)), DEAD_VARIANCE)


def normalise_and_measure(output: Tensor, params: Params) -> tuple[Tensor, Residuals | None]:
    """Apply a batch norm as in training, and compare what it observes with its running statistics.

    The residuals are None if every filter is dead.
    """
    arrays = params.arrays
    running_variance = arrays["variance"].clip(min=TINY_VARIANCE)
    # In a filter that is dying, epsilon outweighs the variance and damps the output.
    damping = np.sqrt(running_variance / (running_variance + params.eps))
    gain = torch.from_numpy(arrays["gamma"] * damping)
    # With a momentum of 1, torch overwrites these two with the batch's own statistics.
    observed_mean = torch.zeros_like(gain)
    observed_variance = torch.ones_like(gain)
    normalised = torch.batch_norm(
        output,
        weight=gain,
        bias=torch.from_numpy(arrays["beta"]),
        running_mean=observed_mean,
        running_var=observed_variance,
        training=True,
        momentum=1.0,
        eps=TINY,
        cudnn_enabled=False,
    )

    live = live_filters(params)
    if not live.any():
        return normalised, None
    deviation = np.sqrt(running_variance[live], dtype=np.float64)
    running_means = arrays["mean"][live] / deviation
    shift = observed_mean.numpy()[live] / deviation - running_means
    spread = np.log((observed_variance.numpy()[live] + TINY) / deviation**2) / 2
    return normalised, Residuals(_finite(shift), _finite(spread), running_means)


def head_residuals(output: Tensor, head: Layer) -> Residuals:
    """Return how far the mean logits of a [yolo] head's x and y are from 0.

    A head has no statistics, but a trained one spreads its boxes' centres evenly over their cells.
    """
    by_anchor = output.unflatten(1, (len(head["mask"]), -1))  # images, anchors, entries, rows, ...
    centres = by_anchor[:, :, CENTRE]
    means = centres.mean((0, 3, 4)).flatten().numpy()
    zeros = np.zeros_like(means)
    return Residuals(shift=_finite(means), spread=zeros, running_means=zeros)


def _finite(values: np.ndarray) -> np.ndarray:
    """Return the values with each overflow as the worst possible error."""
    return np.nan_to_num(values, nan=OVERFLOW).clip(-OVERFLOW, OVERFLOW)
