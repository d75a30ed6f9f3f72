"""Whether an activation was applied in training, from the batch norms alone.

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
CLEARLY = 2.0  # how many times better the winner has to fit
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)  # integrate over a standard normal


def was_applied(net: Network, params: Mapping[int, Params], activation: str) -> bool | None:
    """False if the layers that name it were trained as linear ones. None if nothing tells."""
    normalised = {
        layer.index: layer
        for layer in net.weighted
        if layer.kind == "convolutional" and params[layer.index].normalised
    }
    pairs = [
        (params[layer.index], params[reader.index])
        for layer in normalised.values()
        if layer["activation"] == activation
        for reader in net.readers[layer.index]
        if reader.index in normalised and params[reader.index].arrays["mean"].any()
    ][:MOST_PAIRS]
    applied = sum(_misfit(first, second, activation) for first, second in pairs)
    skipped = sum(_misfit(first, second, "linear") for first, second in pairs)
    if CLEARLY * applied < skipped:
        return True
    if CLEARLY * skipped < applied:
        return False
    return None


@np.errstate(all="ignore")
def _misfit(first: Params, second: Params, activation: str) -> float:
    """How far the second layer's running mean is from the prediction, in deviations."""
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
