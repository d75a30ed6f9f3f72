"""Evidence for an epsilon. It damps filters of small variance, and the next batch norms saw that.

One layer proves little, because unfamiliar images can mimic the damping. So the layers vote.
"""

from dataclasses import dataclass, replace

import numpy as np

from harness.checkpoint.statistics import Bench, Change
from harness.formats.params import Params

WITNESSES = 12  # the layers that are tried, of those that the epsilon changes most
LEAST_DAMPING = 0.01  # as a share of a layer's output; less is lost in the noise

# A gain is the logarithm of the next layers' misfit before over after. These were set on the
# models in docs/audit.md.
VOTE = 0.03  # a smaller gain or loss counts for neither side
CLEAR_VOTES = 3
CLEAR_MAJORITY = 3  # to one
CLEAR_GAIN = 0.3  # in all
CERTAIN_VOTES = 6
CERTAIN_GAIN = 0.6


@dataclass(frozen=True)
class Evidence:
    gains: dict[int, float]  # by the layer whose epsilon was changed

    @property
    def gain(self) -> float:
        return sum(self.gains.values())

    @property
    def supporters(self) -> int:
        return sum(gain > VOTE for gain in self.gains.values())

    @property
    def opponents(self) -> int:
        return sum(gain < -VOTE for gain in self.gains.values())

    @property
    def layer(self) -> int:
        """The first that supports it."""
        return min(index for index, gain in self.gains.items() if gain > VOTE)

    @property
    def is_clear(self) -> bool:
        needed = max(CLEAR_VOTES, CLEAR_MAJORITY * self.opponents)
        return self.supporters >= needed and self.gain > CLEAR_GAIN

    @property
    def is_beyond_doubt(self) -> bool:
        return self.supporters >= CERTAIN_VOTES and not self.opponents and self.gain > CERTAIN_GAIN

    @property
    def is_refuted(self) -> bool:
        return Evidence({index: -gain for index, gain in self.gains.items()}).is_clear


def evidence_for(bench: Bench, eps: float) -> Evidence:
    """Try the epsilon in one layer at a time, and see whether the next layers fit better."""
    normalised = [index for index in bench.fits if bench.params[index].normalised]
    damping = {index: _damping(bench.params[index], eps) for index in normalised}
    most_changed = sorted(normalised, key=lambda index: -damping[index])[:WITNESSES]
    gains = {}
    for index in most_changed:
        if damping[index] < LEAST_DAMPING:
            break
        fits = bench.attempt(Change({index: replace(bench.params[index], eps=eps)}))
        readers = [other for other in fits if other != index and other in damping]
        before = sum(bench.fits[other].misfit for other in readers)
        after = sum(fits[other].misfit for other in readers)
        if before and after:
            gains[index] = float(np.log(before / after))
    return Evidence(gains)


def _damping(params: Params, eps: float) -> float:
    """How much the other epsilon changes the layer's output, as a share of it."""
    variance = params.arrays["variance"].astype(np.float64).clip(min=1e-30)
    gamma = params.arrays["gamma"].astype(np.float64)
    change = np.sqrt(variance / (variance + params.eps)) - np.sqrt(variance / (variance + eps))
    return float(np.linalg.norm(gamma * change) / (np.linalg.norm(gamma) + 1e-30))
