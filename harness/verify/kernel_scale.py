"""Scale as few of a training file's kernels as the forks' batch norms allow."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from harness.forks.support import able_forks
from harness.formats.network import Network
from harness.formats.params import EXACT_VARIANCE, Params, initial, scaled_back, stored
from harness.verify.compare import TOLERANCE
from harness.verify.other_forks import norm_faults

# The least variances to try. Trained ResNets get by with the first, and MobileNets with 0.01.
_FLOORS = (1e-4, 1e-3, 1e-2, 3e-2, 0.1, 1.0)
_MARGIN = 0.5  # the share of the tolerance that one photograph may use up


def at_training_scale(
    net: Network, params: Mapping[int, Params], tolerance: float = TOLERANCE
) -> tuple[dict[int, Params], list[str]]:
    """Return the same functions, each with the `least_variance` to write, and notes."""
    plain = {index: scaled_back(own) for index, own in params.items()}
    notes = []
    if any(plain[index] is not own for index, own in params.items()):
        notes.append("The kernels had been scaled up for inference, and are scaled down again.")
    rng = np.random.default_rng(0)  # for what a partial file lacks
    whole = {layer.index: plain.get(layer.index) or initial(layer, rng) for layer in net.weighted}
    suitable = (floor for floor in _FLOORS if _suits_every_fork(net, whole, floor, tolerance))
    floor = next(suitable, EXACT_VARIANCE)
    are_small = [
        own.arrays["variance"] + own.eps < floor for own in plain.values() if own.normalised
    ]
    if count := sum(map(np.count_nonzero, are_small)):
        notes.append(
            f"Kernels keep their scale, but for {count:,} of {sum(map(len, are_small)):,} filters "
            f"whose variance is below {floor:g}, where the forks' batch norms would differ."
        )
    return {index: replace(own, least_variance=floor) for index, own in plain.items()}, notes


def _suits_every_fork(
    net: Network, params: Mapping[int, Params], floor: float, tolerance: float
) -> bool:
    """Whether each fork's batch norm computes the model from a file with this floor."""
    written = {
        layer.index: Params(stored(layer, replace(params[layer.index], least_variance=floor)))
        for layer in net.weighted
    }
    return not any(norm_faults(net, written, params, able_forks(net), _MARGIN * tolerance))
