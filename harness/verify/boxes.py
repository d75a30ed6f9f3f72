"""Compare one image's boxes, at each stage at which the engine shows them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from harness.detection.detections import Candidates, Detections
from harness.detection.matching import Pairing, pair
from harness.detection.suppression import KEPT, UNSURE, distance_power, suppress
from harness.engines.records import BOXES, CANDIDATES, PRINTED
from harness.forks.fork import Fork
from harness.formats.network import Network

BOX_SLACK = 10  # times the tolerance: boxes come from logits, whose range is ten or more
MOST_SLACK = 0.5
_MOST_TO_SUPPRESS = 20_000  # for a fork that leaves it to us; the time grows with the square
_STRONGEST = 20  # candidates that are compared where none reaches the threshold
_SEARCH_STEP = 1.5  # between the tolerances that are tried


@dataclass
class BoxOutcome:
    before: Pairing | None = None  # suppression
    after: Pairing | None = None
    unmatched: int = 0
    needed: float = 0.0  # the smallest tolerance that passes
    # PyTorch's best scores, if no box matched.
    strongest: np.ndarray = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True)
class BoxComparison:
    expected: Candidates
    found: dict[int, Detections]  # by the records' tag
    net: Network
    fork: Fork
    threshold: float

    def outcome(self, tolerance: float) -> BoxOutcome:
        comparison = self._suppressed()
        pairings = comparison._pairings(tolerance)
        outcome = BoxOutcome(pairings.get(CANDIDATES), pairings.get(BOXES) or pairings.get(PRINTED))
        outcome.unmatched = max((p.unmatched for p in pairings.values()), default=0)
        if outcome.unmatched:
            outcome.needed = comparison._smallest_passing(tolerance)
        else:
            outcome.needed = max((p.worst / BOX_SLACK for p in pairings.values()), default=0)
        if not any(p.matched for p in pairings.values()):
            scores = self.expected.scores.ravel()
            outcome.strongest = -np.sort(-scores[scores >= 0.1 * scores.max()])[:_STRONGEST]
        return outcome

    def _suppressed(self) -> "BoxComparison":
        """Do the caller's part, for a fork that leaves suppression to its caller."""
        if self.fork.suppresses or len(candidates := self.found[CANDIDATES]) >= _MOST_TO_SUPPRESS:
            return self
        return replace(
            self, found=self.found | {BOXES: candidates[suppress(candidates, 0) == KEPT]}
        )

    def _smallest_passing(self, tolerance: float) -> float:
        while any(p.unmatched for p in self._pairings(tolerance).values()):
            if BOX_SLACK * tolerance >= MOST_SLACK:
                return math.inf
            tolerance *= _SEARCH_STEP
        return tolerance

    def _pairings(self, tolerance: float) -> dict[int, Pairing]:
        slack = min(BOX_SLACK * tolerance, MOST_SLACK)
        pairings: dict[int, Pairing] = {}
        for tag in (CANDIDATES, BOXES, PRINTED):
            if tag in self.found:
                pairings[tag] = self._pairing(tag, slack, pairings.get(CANDIDATES))
        return pairings

    def _pairing(self, tag: int, slack: float, before: Pairing | None) -> Pairing:
        floor = self.fork.lowest_printed_score if tag == PRINTED else 0
        threshold = max(self.threshold, floor)
        if before and not before.unmatched:
            # We know what darknet suppressed among, and how little it differs from these.
            doubt = min(10 * before.worst + 1e-6, slack)
            is_printable = before.expected.scores > floor * (1 - doubt)
            expected = before.expected[before.taken & is_printable]
        else:
            doubt = slack
            expected = self.expected.above(threshold * (1 - slack))
        if tag != CANDIDATES:
            fate = suppress(expected, threshold, doubt, distance_power(self.net, self.fork))
        elif self.fork.region_overlap and self.net.heads[0].kind == "region":
            fate = suppress(expected, threshold, slack, limit=self.fork.region_overlap)
        else:
            fate = np.full(len(expected), KEPT)
        fate[(fate == KEPT) & (expected.scores <= threshold * (1 + slack))] = UNSURE
        return pair(expected, fate, self.found[tag], slack, pixel=1 / max(self.net.shape[1:]))
