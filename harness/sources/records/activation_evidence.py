"""Tell from the batch norms whether an activation was applied in training.

A batch norm's output is about normal, with mean beta and deviation gamma. That predicts the mean
of what the next convolution reads, and so the running mean of the next batch norm.
"""

from collections.abc import Mapping

import numpy as np
import torch

from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.activations import ACTIVATE

MOST_PAIRS = 12  # of layers; more add time and no certainty
CLEARLY = 2.0  # how many times smaller the winner's misfit has to be, so that noise cannot decide
# Gauss-Hermite quadrature, for the mean of a function of a standard normal variable.
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


def was_applied(net: Network, params: Mapping[int, Params], activation: str) -> bool | None:
    """Whether the layers that name this activation were trained with it, and not as linear ones.

    Returns None if the statistics do not tell.
    """
    pairs = _neighbours(net, params, activation)[:MOST_PAIRS]
    misfit_with = sum(_misfit(first, second, activation) for first, second in pairs)
    misfit_without = sum(_misfit(first, second, "linear") for first, second in pairs)
    if CLEARLY * misfit_with < misfit_without:
        return True
    if CLEARLY * misfit_without < misfit_with:
        return False
    return None


def _neighbours(
    net: Network, params: Mapping[int, Params], activation: str
) -> list[tuple[Params, Params]]:
    """Return the pairs of convolutions with batch norms that have this activation between them."""
    normalised = {
        layer.index: layer
        for layer in net.weighted
        if layer.kind == "convolutional" and params[layer.index].normalised
    }
    pairs = []
    for layer in normalised.values():
        if layer["activation"] != activation:
            continue
        for reader in net.readers[layer.index]:
            if reader.index in normalised and params[reader.index].arrays["mean"].any():
                pairs.append((params[layer.index], params[reader.index]))
    return pairs


@np.errstate(all="ignore")
def _misfit(first: Params, second: Params, activation: str) -> float:
    """Return how far the second layer's running mean is from the prediction, in deviations."""
    values = first.arrays["beta"][:, None] + first.arrays["gamma"][:, None] * _POINTS
    activated = ACTIVATE[activation](torch.from_numpy(values)).numpy()
    input_means = activated @ _WEIGHTS / _WEIGHTS.sum()

    kernel_sums = second.arrays["kernel"].sum((2, 3))
    per_group = kernel_sums.shape[1]
    groups = len(input_means) // per_group
    grouped = kernel_sums.reshape(groups, -1, per_group)
    predicted = np.einsum("gnc,gc->gn", grouped, input_means.reshape(groups, per_group)).ravel()

    gaps = np.abs(predicted + second.arrays.get("bias", 0) - second.arrays["mean"])
    return float(np.median(gaps / np.sqrt(second.arrays["variance"] + second.eps)))
