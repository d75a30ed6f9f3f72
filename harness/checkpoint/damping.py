"""Find evidence for a batch-norm epsilon in the statistics.

An epsilon damps the filters of small variance, and the next batch norms saw that damping in
training. One layer proves little, because unfamiliar images can mimic it. So the layers vote.

A layer's *gain* is the logarithm of the next layers' misfit with the assumed epsilon over their
misfit with the other one. A positive gain speaks for the other one.
"""

from dataclasses import dataclass, replace

import numpy as np

from harness.checkpoint.misfit import TINY_VARIANCE
from harness.checkpoint.statistics import AuditRun, Change
from harness.formats.params import Params

MAX_VOTERS = 12  # the layers that the epsilon changes most; this bounds the time
MIN_DAMPING = 0.01  # as a share of a layer's output; less is lost in the noise

# These were set on the tuning models in docs/audit.md.
MIN_VOTING_GAIN = 0.03  # a smaller gain or loss counts for neither side
# Clear evidence is enough to doubt a default.
CLEAR_VOTES = 3
CLEAR_MAJORITY = 3  # to one
CLEAR_GAIN = 0.3  # of all layers together
# It takes this much to contradict the user's own --bn-eps.
CERTAIN_VOTES = 6
CERTAIN_GAIN = 0.6


@dataclass(frozen=True)
class Evidence:
    """The vote on one epsilon, against the assumed one."""

    gains: dict[int, float]  # by the layer whose epsilon was changed

    @property
    def gain(self) -> float:
        return sum(self.gains.values())

    @property
    def supporters(self) -> list[int]:
        return [index for index, gain in self.gains.items() if gain > MIN_VOTING_GAIN]

    @property
    def opponents(self) -> list[int]:
        return [index for index, gain in self.gains.items() if gain < -MIN_VOTING_GAIN]

    @property
    def is_clear(self) -> bool:
        needed = max(CLEAR_VOTES, CLEAR_MAJORITY * len(self.opponents))
        return len(self.supporters) >= needed and self.gain > CLEAR_GAIN

    @property
    def is_beyond_doubt(self) -> bool:
        if self.opponents:
            return False
        return len(self.supporters) >= CERTAIN_VOTES and self.gain > CERTAIN_GAIN

    @property
    def is_refuted(self) -> bool:
        """Whether the vote is clear for the assumed epsilon."""
        opposite = Evidence({index: -gain for index, gain in self.gains.items()})
        return opposite.is_clear


def evidence_for(run: AuditRun, eps: float) -> Evidence:
    """Try the epsilon in one layer at a time, and see whether the next layers misfit less."""
    norms = list(filter(run.has_measured_norm, run.residuals))
    damping = {index: _damping(run.params[index], eps) for index in norms}
    most_changed = sorted(norms, key=lambda index: -damping[index])[:MAX_VOTERS]
    gains = {}
    for index in most_changed:
        if damping[index] < MIN_DAMPING:
            break
        attempted = run.attempt(Change({index: replace(run.params[index], eps=eps)}))
        next_norms = [later for later in attempted if later != index and later in norms]
        before = sum(run.misfit(later) for later in next_norms)
        after = sum(attempted[later].misfit for later in next_norms)
        if before and after:
            gains[index] = float(np.log(before / after))
    return Evidence(gains)


def _damping(params: Params, eps: float) -> float:
    """Return how much the other epsilon changes the layer's output, as a share of it."""
    variance = params.arrays["variance"].astype(np.float64).clip(min=TINY_VARIANCE)
    gamma = params.arrays["gamma"].astype(np.float64)
    assumed_factor = np.sqrt(variance / (variance + params.eps))
    other_factor = np.sqrt(variance / (variance + eps))
    change = np.linalg.norm(gamma * (assumed_factor - other_factor))
    return float(change / (np.linalg.norm(gamma) + TINY_VARIANCE))
