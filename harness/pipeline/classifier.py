"""How an exported classifier ends: in probabilities, which darknet's commands expect, or logits."""

from collections.abc import Sequence

from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.formats.classifier import (
    SOFTMAX_NOTE,
    gives_logits,
    gives_probabilities,
    gives_vector,
    with_softmax,
)
from harness.formats.layer import dims
from harness.sources.records.multi_label import multi_label_sign
from harness.sources.source import Source
from harness.tracing.heads.outputs import is_raw


def end_classifier(
    source: Source, softmax: bool | None, labels: Sequence[str], for_training: bool
) -> None:
    """Add a [softmax] to a classifier where it is wanted, or note that it gives logits.

    `softmax` is None where the user did not say. Class names, or training, then speak for one,
    unless the model was trained for several labels in an image.
    """
    net = source.net
    if net.heads or is_raw(net):
        return
    _require_possible(source, softmax)
    if gives_probabilities(net, source.params):
        return
    if not gives_vector(net):
        if labels and len(net.outputs) == net.classes == 1:
            source.notes.append(
                "The cfg has no [softmax], since that of one score is always 1. For a probability, "
                "end the model in a sigmoid."
            )
        return
    if softmax:
        _add_softmax(source)
    elif labels or gives_logits(net):
        _end_unasked(source, may_add=softmax is None and (bool(labels) or for_training))


def _end_unasked(source: Source, may_add: bool) -> None:
    """End class scores for which the user asked for no [softmax]."""
    if sign := multi_label_sign(source):
        source.notes.append(
            f"The cfg has no [softmax], since {sign} shows multi-label training. The outputs are "
            "logits. For probabilities, end the model in a sigmoid, or pass --softmax if each "
            "image has exactly one class."
        )
    elif may_add:
        _add_softmax(source)
        detail = "a softmax, for one class in each image; if there may be more, pass --no-softmax"
        source.claim(Fact.SCORES, Basis.GUESSED, detail)
    else:
        source.notes.append(
            "The outputs are logits. For probabilities, and for `darknet classifier`, pass "
            "--softmax."
        )


def _add_softmax(source: Source) -> None:
    source.net = with_softmax(source.net)
    source.notes.append(SOFTMAX_NOTE)


def _require_possible(source: Source, softmax: bool | None) -> None:
    """Refuse a --softmax or --no-softmax that the model contradicts."""
    net = source.net
    has_one = net.output.kind == "softmax"
    if softmax is False and has_one:
        raise BadInput("--no-softmax contradicts the model, which ends in one. Leave it out.")
    if not softmax or has_one:
        return
    if not gives_vector(net):
        shapes = " and ".join(dims(layer.shape) for layer in net.outputs)
        raise BadInput(
            f"--softmax needs one output with a score for each of several classes, found {shapes}. "
            "Leave it out or, for a YOLO, pass --anchors."
        )
    if gives_probabilities(net, source.params):
        raise BadInput("--softmax contradicts the model, which gives probabilities. Leave it out.")
