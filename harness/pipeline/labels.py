"""With --labels: the one judge that shares none of the assumptions of the two sides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.causes import Cause, Difference
from harness.datasets.classes import match_classes
from harness.datasets.labelled import DataSet
from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.images import CROP, LETTERBOX, STRETCH
from harness.pipeline.findings import Findings
from harness.reference.module import Darknet
from harness.scoring.alternatives import Alternative, Body, Way, alternatives
from harness.scoring.precision import mean_precisions
from harness.scoring.scorecard import Scorecard
from harness.scoring.significance import is_clearly_better
from harness.scoring.trial import score_ways

MOST_IMAGES = 500  # each is run five times
_LEAST_MAP50 = 0.01  # boxes that have nothing to do with the labels stay below this


@dataclass(frozen=True)
class Rival:
    """An alternative to an assumed fact, with its scores on the labelled images."""

    alternative: Alternative
    card: Scorecard


def judge_by_labels(findings: Findings, data: DataSet) -> None:
    """Fail the check if an alternative is clearly better. Otherwise record what is confirmed."""
    source = findings.deployed_source
    net = source.net
    if not net.heads or findings.fit == CROP:
        raise BadInput("Leave out --labels: they are for a detector that sees the whole image.")
    classes = match_classes(data, net.classes, findings.reference.names.labels, net.file)
    count = min(len(data.images), MOST_IMAGES)
    spread = np.linspace(0, len(data.images) - 1, count).round().astype(int)
    data = replace(data, images=[data.images[index] for index in spread])
    if not set(data.used_classes) & set(classes.numbers.tolist()):
        raise BadInput(f"No box is labelled in a sample of {count} images. Pass less background.")

    stated = Way(Body(Darknet(net, source.params), _stated_fit(findings)), net.heads)
    proven = {claim.fact for claim in source.claims.values() if claim.basis == Basis.PROVEN}
    tried = [each for each in alternatives(net, source.params, stated) if each.fact not in proven]
    own, *cards = score_ways(net, [stated, *(each.way for each in tried)], data, classes.numbers)
    rivals = list(map(Rival, tried, cards))

    findings.problem = _problem(own, rivals)
    if findings.problem:
        findings.portability = None  # no fork runs the right function from these files
        return
    findings.confirmed = _confirmed(own, rivals, findings.fit == stated.body.fit)
    findings.notes += [*data.notes, *classes.notes]
    findings.notes.append(
        f"On {count} labelled images, fitted by {stated.body.fit}, the mAP is {_scores(own)}. None "
        f"of {len(rivals)} alternatives to the assumed facts scores clearly better."
    )


def _stated_fit(findings: Findings) -> str:
    """Return the fit that the user's options or files state.

    Our own engine always letterboxes, and that is no fault of files that name no fork.
    """
    request = findings.request
    names_a_fork = request.target or (request.engine and request.engine.names_a_fork)
    if request.fit or request.onnx or names_a_fork:
        return findings.fit
    source = findings.deployed_source
    letterboxes = source.net.letter_box if source.net.states_fit else source.letterboxed
    return LETTERBOX if letterboxes else STRETCH


def _scores(card: Scorecard) -> str:
    map50, overall = mean_precisions(card.curves)
    return f"{map50:.3f} at IoU 0.5 and {overall:.3f} at 0.5:0.95"


def _beats(winner: Scorecard, loser: Scorecard, rivals: Sequence[Rival]) -> bool:
    return is_clearly_better(winner.by_image, loser.by_image, len(rivals))


def _evidence_for(winners: Sequence[Rival], own: Scorecard, rivals: Sequence[Rival]) -> Difference:
    """Word the failure, naming the best of the rivals that beat the stated facts."""
    best = max(winners, key=lambda rival: np.nanmean(rival.card.by_image))
    # Of values that the labels cannot tell apart, the more usual one comes first.
    named, *alike = (
        rival
        for rival in winners
        if rival.alternative.cause == best.alternative.cause
        and not _beats(best.card, rival.card, rivals)
    )
    gains = named.card.by_image - own.by_image
    message = (
        f"The labels speak for {named.alternative.title}: {(gains > 0).sum()} images score better "
        f"that way, and {(gains < 0).sum()} worse. The mAP would be {_scores(named.card)}. It is "
        f"{_scores(own)}."
    )
    if alike:
        message += f" They score about as well with {_titles(alike)}."
    alternative = named.alternative
    return Difference(alternative.cause, alternative.layer, message, alternative.fix)


def _titles(rivals: Sequence[Rival]) -> str:
    return ", or ".join(rival.alternative.title for rival in rivals)


def _problem(own: Scorecard, rivals: Sequence[Rival]) -> Difference | None:
    """Return a failure if a rival wins, or if the model finds none of the labelled boxes."""
    if winners := [rival for rival in rivals if _beats(rival.card, own, rivals)]:
        return _evidence_for(winners, own, rivals)
    if mean_precisions(own.curves)[0] < _LEAST_MAP50:
        message = f"The model finds next to none of the labelled boxes: the mAP is {_scores(own)}."
        fix = (
            "Check that the labels belong to these images, and that their classes are the model's."
        )
        return Difference(Cause.NO_EVIDENCE, None, message, fix)
    return None


def _confirmed(own: Scorecard, rivals: Sequence[Rival], is_the_checks_fit: bool) -> dict[Fact, str]:
    """The facts all of whose alternatives score clearly worse."""
    confirmed = {}
    for fact in dict.fromkeys(rival.alternative.fact for rival in rivals):
        others = [rival for rival in rivals if rival.alternative.fact == fact]
        if fact == Fact.FIT and not is_the_checks_fit:
            continue
        if all(_beats(own, rival.card, rivals) for rival in others):
            confirmed[fact] = f"the images score clearly worse with {_titles(others)}"
    return confirmed
