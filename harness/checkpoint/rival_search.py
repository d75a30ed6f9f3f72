"""Look for a rival cfg that the batch-norm statistics match clearly better than the stated one.

A run of the whole network for each rival would be slow, so only those that `rival_probes`
shortlists get one. A layer's *witness* is the first batch norm that its output reaches.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from harness.checkpoint.misfit import (
    MAX_CORRECT_MISFIT,
    SIGNIFICANT,
    TINY,
    shift_misfit,
    significance,
)
from harness.checkpoint.rival_probes import BETTER_SHARE, MIN_GAIN, MIN_LONE_GAIN, shortlist
from harness.checkpoint.rivals import Rival, rivals_of
from harness.checkpoint.statistics import AuditRun
from harness.formats.layer import Layer

# These were set on the tuning models in docs/audit.md.
MANY_WITNESSES = 8  # with so many, a rival's misfit need only be BETTER_SHARE of the cfg's
FAR_BETTER_SHARE = 0.5  # what it has to be with fewer
TIED_SHARE = 0.9  # of the best gain; a gain above this is about as good
MAX_FAMILIAR_MISFIT = 0.2  # a higher median means that the images are unlike the training set
# A smaller feature map is mostly padding, so a model that was trained on larger images misfits
# there. 7 is the side of the last map of most networks at 224 pixels.
MIN_MAP_SIDE = 7


@dataclass(frozen=True)
class Finding:
    """A rival, the layers in which it is tried, and what it does to their witnesses."""

    rival: Rival
    layers: list[Layer]
    witnesses: set[int]
    before: float  # the witnesses' mean misfit with the cfg's layers
    after: float  # and with the rival
    ties: tuple[Rival, ...] = ()  # other values that match about as well

    @property
    def gain(self) -> float:
        return len(self.witnesses) * (self.before - self.after)


def better_rival(
    run: AuditRun, other_batches: Callable[[], Iterable[np.ndarray]]
) -> Finding | None:
    """Return the rival that matches the statistics best, if one is clearly better than the cfg.

    `other_batches` give a second opinion, since a wrong cfg misfits on every kind of image.
    """
    layers_by_rival = _layers_by_rival(run)
    promising = shortlist(run, layers_by_rival)
    findings = []
    for rival, layers in layers_by_rival.items():
        if rival in promising and (finding := _try_rival(run, rival, layers)):
            findings.append(finding)
    if not findings:
        return None
    finding = _likeliest(run, findings)
    if any(_is_refuted_by(batch, run, finding) for batch in other_batches()):
        return None
    return finding


def _layers_by_rival(run: AuditRun) -> dict[Rival, list[Layer]]:
    """Return every rival, with the layers that it could replace."""
    found = defaultdict(list)
    for layer in run.layers:
        # The last layers may share a wrong activation with the rest, but many are rightly linear.
        if layer.options.get("activation") == "linear" and not run.path_to_next_norm(layer):
            continue
        for rival in rivals_of(layer):
            found[rival].append(layer)
    return found


def _try_rival(run: AuditRun, rival: Rival, layers: list[Layer]) -> Finding | None:
    """Run the rival in all its layers, or else in the stretch where it gains, such as a backbone.

    Returns None unless it is clearly better there.
    """
    witness_of = {}
    for layer in layers:
        if path := run.path_to_next_norm(layer):
            witness_of[layer.index] = path[-1].index

    rival_run = run.rerun(map(rival.in_place_of, layers))
    gains = [_gain(run, rival_run, witness_of.get(layer.index)) for layer in layers]
    if stretch := _only_gaining_stretch(gains):
        layers = layers[stretch]
        rival_run = run.rerun(map(rival.in_place_of, layers))

    witnesses = {witness_of[layer.index] for layer in layers if layer.index in witness_of}
    if not witnesses or _may_mislead(run, rival_run, witnesses):
        return None
    before = _mean_misfit(run, witnesses)
    after = _mean_misfit(rival_run, witnesses)
    finding = Finding(rival, layers, witnesses, before, after)
    is_significant = (
        significance(_errors(run, witnesses), _errors(rival_run, witnesses)) > SIGNIFICANT
    )
    return finding if is_significant and _gains_enough(finding) else None


def _gain(run: AuditRun, rival_run: AuditRun, witness: int | None) -> float:
    if witness is None:
        return 0.0
    return run.misfit(witness) - rival_run.misfit(witness)


def _only_gaining_stretch(gains: list[float]) -> slice | None:
    """Return the consecutive gains with the largest sum, if the rest add up to a real loss."""
    totals = np.cumsum([0.0, *gains])
    end = int(np.argmax(totals - np.minimum.accumulate(totals)))  # of the largest rise in totals
    start = end - int(np.argmin(totals[end::-1]))
    gain_inside = sum(gains[start:end])
    loss_outside = gain_inside - sum(gains)
    if loss_outside > max(MIN_LONE_GAIN, (1 - TIED_SHARE) * gain_inside):
        return slice(start, end)
    return None


def _may_mislead(run: AuditRun, rival_run: AuditRun, witnesses: set[int]) -> bool:
    """Say whether other images, short training or a small input could explain a rival's gain."""
    if statistics.median(rival_run.wiring_misfits().values()) > MAX_FAMILIAR_MISFIT:
        return True
    if _pattern_misfit(rival_run, witnesses) >= _pattern_misfit(run, witnesses):
        return True
    largest_side = max(max(run.net.layers[index].shape[1:]) for index in witnesses)
    has_only_small_maps = 1 < largest_side < MIN_MAP_SIDE  # a pooled 1×1 map has no padding
    return has_only_small_maps and len(witnesses) < MANY_WITNESSES


def _pattern_misfit(run: AuditRun, witnesses: set[int]) -> float:
    """Return the misfit of the means that is left once each layer's are scaled by the best factor.

    After short training all running means fall short, so any weaker activation would match better.
    The factor takes that advantage away.
    """
    total = 0.0
    for index in witnesses:
        observed = run.residuals[index].observed_means
        running = run.residuals[index].running_means
        factor = (observed @ running) / (observed @ observed + TINY)  # by least squares
        total += shift_misfit(factor * observed - running)
    return total


def _gains_enough(finding: Finding) -> bool:
    """Say whether the rival is far better, or else better according to many witnesses."""
    gain = finding.before - finding.after
    far_better_below = min(FAR_BETTER_SHARE * finding.before, MAX_CORRECT_MISFIT)
    if finding.after < far_better_below and gain > MIN_LONE_GAIN:
        return True
    better_below = min(BETTER_SHARE * finding.before, MAX_FAMILIAR_MISFIT)
    is_better = finding.after < better_below and gain > MIN_GAIN
    return is_better and len(finding.witnesses) >= MANY_WITNESSES


def _likeliest(run: AuditRun, findings: list[Finding]) -> Finding:
    """Return the best finding. Of several that tie, take the value that the cfg uses most."""
    best = max(findings, key=lambda finding: finding.gain)
    tied = [finding for finding in findings if _is_tied(finding, best)]
    uses = Counter(layer.options.get(best.rival.key) for layer in run.net.layers)
    chosen = max(tied, key=lambda finding: uses[finding.rival.value])
    return replace(chosen, ties=tuple(other.rival for other in tied if other is not chosen))


def _is_tied(finding: Finding, best: Finding) -> bool:
    """Say whether it replaces the same value as the best, gains as much and leaves as little."""
    if finding.rival.key != best.rival.key or finding.rival.stated != best.rival.stated:
        return False
    return finding.gain >= TIED_SHARE * best.gain and BETTER_SHARE * finding.after <= best.after


def _is_refuted_by(batch: np.ndarray, run: AuditRun, finding: Finding) -> bool:
    """Say whether the cfg matches these images about as well as the rival matches any."""
    stated_misfit = _mean_misfit(run.rerun(images=batch), finding.witnesses)
    to_beat = BETTER_SHARE * stated_misfit
    if finding.after < to_beat:
        return False
    rival_run = run.rerun(map(finding.rival.in_place_of, finding.layers), batch)
    return _mean_misfit(rival_run, finding.witnesses) > to_beat


def _mean_misfit(run: AuditRun, witnesses: set[int]) -> float:
    return statistics.fmean(map(run.misfit, witnesses))


def _errors(run: AuditRun, witnesses: set[int]) -> np.ndarray:
    return np.hstack([run.residuals[index].errors for index in witnesses])
