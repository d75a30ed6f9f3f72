"""How an exported classifier ends: in probabilities, which darknet's commands expect, or logits."""

from collections.abc import Sequence

from harness.errors import BadInput
from harness.formats.classifier import (
    SOFTMAX_NOTE,
    gives_logits,
    gives_probabilities,
    gives_vector,
    with_softmax,
)
from harness.formats.layer import dims
from harness.formats.network import Network
from harness.sources.source import Source
from harness.tracing.heads.outputs import is_raw


def end_classifier(
    source: Source, softmax: bool | None, labels: Sequence[str], for_training: bool
) -> None:
    """Add a [softmax] to a classifier where it is wanted, or note that it gives logits.

    `softmax` is None where the user did not say. Class names, or training, then speak for one.
    """
    net = source.net
    if net.heads or is_raw(net):
        return
    _require_possible(net, softmax)
    if not gives_vector(net) or gives_probabilities(net):
        return
    if softmax is None:
        softmax = bool(labels) or (for_training and gives_logits(net))
    if softmax:
        source.net = with_softmax(net)
        source.notes.append(SOFTMAX_NOTE)
    elif labels or gives_logits(net):
        source.notes.append(
            "The outputs are logits. For probabilities, and for `darknet classifier`, pass "
            "--softmax."
        )


def _require_possible(net: Network, softmax: bool | None) -> None:
    """Refuse a --softmax or --no-softmax that the model contradicts."""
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
    if gives_probabilities(net):
        raise BadInput("--softmax contradicts the model, which ends in a sigmoid. Leave it out.")
