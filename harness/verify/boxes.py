"""Compare one image's boxes, at each stage at which the engine shows them.

Two boxes agree if 1 − IoU and the relative difference of their scores are both within the
*slack*, which follows from the tolerance for layers.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from harness.detection.detections import Candidates, Detections
from harness.detection.matching import Pairing, pair
from harness.detection.suppression import KEPT, UNSURE, distance_power, suppress
from harness.engines.records import BOX_STAGES, BOXES, CANDIDATES, PRINTED
from harness.forks.fork import Fork
from harness.formats.network import Network

BOX_SLACK = 10  # times the tolerance: boxes come from logits, whose range is ten or more
MOST_SLACK = 0.5  # boxes that overlap by less than half are never the same box
_MOST_TO_SUPPRESS = 20_000  # for a fork that leaves it to us; the time grows with the square
_SEARCH_STEP = 1.5  # between the tolerances that are tried

# Where no box reaches the threshold, this many candidates are compared instead. They have to
# score at least this share of the best one, since fainter scores are mostly rounding.
_STRONGEST = 20
_SHARE_OF_THE_BEST = 0.1

# The noise that could change a box's fate, from the worst gap that the candidates showed. The
# margin is there because an overlap involves two boxes; the least is float32's rounding.
_NOISE_MARGIN = 10
_LEAST_NOISE = 1e-6


def slack_for(tolerance: float) -> float:
    """Return how far apart two boxes may be, at this tolerance for layers."""
    return min(BOX_SLACK * tolerance, MOST_SLACK)


@dataclass
class BoxOutcome:
    """What the comparison of one image's boxes found."""

    before: Pairing | None = None  # before suppression, if the engine shows that stage
    after: Pairing | None = None  # after it
    unmatched: int = 0  # at the stage that has the most
    smallest_tolerance: float = 0.0  # that passes
    # PyTorch's best scores, if no box matched.
    strongest: np.ndarray = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True)
class BoxComparison:
    """PyTorch's candidates for one image, and what the engine reported of its own."""

    expected: Candidates
    found: dict[int, Detections]  # by stage, which is one of BOX_STAGES
    net: Network
    fork: Fork
    threshold: float

    def outcome(self, tolerance: float) -> BoxOutcome:
        """Pair the boxes at every stage, and sum up."""
        comparison = self._with_suppression()
        by_stage = comparison._pairings(tolerance)
        pairings = list(by_stage.values())
        outcome = BoxOutcome(
            before=by_stage.get(CANDIDATES),
            after=by_stage.get(BOXES) or by_stage.get(PRINTED),
            unmatched=max((pairing.unmatched for pairing in pairings), default=0),
        )
        if outcome.unmatched:
            outcome.smallest_tolerance = comparison._smallest_passing(tolerance)
        else:
            worst_gap = max((pairing.worst for pairing in pairings), default=0)
            outcome.smallest_tolerance = worst_gap / BOX_SLACK
        if not any(pairing.matched for pairing in pairings):
            outcome.strongest = self._strongest_scores()
        return outcome

    def _with_suppression(self) -> "BoxComparison":
        """Add the stage after suppression, for a fork that leaves that to its caller."""
        if self.fork.suppresses:
            return self
        candidates = self.found[CANDIDATES]
        if len(candidates) >= _MOST_TO_SUPPRESS:
            return self
        kept = candidates[suppress(candidates, 0) == KEPT]
        return replace(self, found=self.found | {BOXES: kept})

    def _strongest_scores(self) -> np.ndarray:
        scores = self.expected.scores.ravel()
        strong = scores[scores >= _SHARE_OF_THE_BEST * scores.max()]
        return np.sort(strong)[::-1][:_STRONGEST]

    def _smallest_passing(self, tolerance: float) -> float:
        """Raise the tolerance until every box has a partner. Infinite if that never happens."""
        while any(pairing.unmatched for pairing in self._pairings(tolerance).values()):
            if slack_for(tolerance) >= MOST_SLACK:
                return math.inf
            tolerance *= _SEARCH_STEP
        return tolerance

    def _pairings(self, tolerance: float) -> dict[int, Pairing]:
        slack = slack_for(tolerance)
        pairings: dict[int, Pairing] = {}
        for stage in BOX_STAGES:
            if stage in self.found:
                pairings[stage] = self._pairing(stage, slack, pairings.get(CANDIDATES))
        return pairings

    def _pairing(self, stage: int, slack: float, candidates: Pairing | None) -> Pairing:
        """Pair the boxes of one stage. `candidates` is the pairing before suppression."""
        lowest_printed = self.fork.lowest_printed_score if stage == PRINTED else 0
        threshold = max(self.threshold, lowest_printed)
        if candidates and not candidates.unmatched:
            # We know what darknet suppressed among, and how little it differs from these.
            noise = min(_NOISE_MARGIN * candidates.worst + _LEAST_NOISE, slack)
            is_printable = candidates.expected.scores > lowest_printed * (1 - noise)
            expected = candidates.expected[candidates.taken & is_printable]
        else:
            noise = slack
            expected = self.expected.above(threshold * (1 - slack))

        if stage != CANDIDATES:
            fate = suppress(expected, threshold, noise, distance_power(self.net, self.fork))
        elif self.fork.region_overlap and self.net.heads[0].kind == "region":
            # This fork suppresses inside the layer, so its candidates are already thinned.
            fate = suppress(expected, threshold, slack, limit=self.fork.region_overlap)
        else:
            fate = np.full(len(expected), KEPT)
        is_on_the_threshold = expected.scores <= threshold * (1 + slack)
        fate[(fate == KEPT) & is_on_the_threshold] = UNSURE
        pixel = 1 / max(self.net.shape[1:])
        return pair(expected, fate, self.found[stage], slack, pixel)
