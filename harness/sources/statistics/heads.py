"""Check the order of a head's channels, and whether it is trained.

A head has no batch norm to audit, but a trained one's output is easy to recognise. Nearly all its
cells are empty, its centres lie all over their cells, and its class scores add up to about 1.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import AuditRun
from harness.formats.head_layout import CENTRE, FIRST_CLASS, OBJECTNESS, PLAIN_LAYOUT
from harness.formats.network import Network
from harness.sources.statistics.head_outputs import MAX_TRAINED_OBJECTNESS, HeadOutput, head_outputs

# These were set on the tuning models in docs/audit.md. First, means of a sigmoid over photographs:
HIGHEST_SEEN_OBJECTNESS = 0.12  # of any trained head
NEAR_ZERO = 0.05  # only training brings an entry so low
MIN_BOX_ENTRY = 0.1  # trained heads stay above 0.2
# Second, limits on the gap between 1 and the sum of a cell's class scores:
MAX_SUM_GAP = 0.25
MAX_GAP_SHARE = 0.35  # of the gap that the cfg's order leaves
MIN_MEDIAN_SUM = 0.5  # halfway between a sum of 0 and one of 1
_LAST = -1  # an entry


def misordered_heads(net: Network, run: AuditRun, is_confirmed: bool) -> Iterator[Difference]:
    """Yield a difference for each head whose channels seem to be in another order.

    One anchor is evidence only if the audit has confirmed the other layers.
    """
    for output in head_outputs(net, run):
        sign = (
            _high_objectness(output, is_confirmed)
            or _scores_in_a_box(output, is_confirmed)
            or _objectness_last(output)
        )
        if not sign:
            continue
        message = (
            f"{output.head.place()}: darknet reads x, y, width, height, objectness and the "
            f"classes for each anchor in turn. On photographs, {sign}."
        )
        fix = (
            "Put the filters of the last convolution in that order. If they are, pass --trust-cfg."
        )
        yield Difference(Cause.BOX_DECODING, output.head.index, message, fix)


def _high_objectness(output: HeadOutput, is_confirmed: bool) -> str | None:
    """Describe it if another entry behaves as an objectness would, and the objectness does not."""
    means = output.means
    highest = float(means[:, OBJECTNESS].max())
    some_entry_is_always_low = means.amax(0).min() < NEAR_ZERO
    some_centre_is_low = means[:, CENTRE].min() < NEAR_ZERO
    in_all_anchors = output.mean_objectness > MAX_TRAINED_OBJECTNESS and some_entry_is_always_low
    in_one_anchor = highest > MAX_TRAINED_OBJECTNESS and some_centre_is_low
    if not (in_all_anchors or (is_confirmed and in_one_anchor)):
        return None
    return f"that gives an objectness of {highest:.2f} on average, while another entry stays near 0"


def _scores_in_a_box(output: HeadOutput, is_confirmed: bool) -> str | None:
    """Describe it if an anchor's x, its y and a size are all as low as scores are.

    The centre by itself is no evidence, since it may lean so far in a set of like images.
    """
    is_low = output.means[:, PLAIN_LAYOUT.box] < MIN_BOX_ENTRY
    low_centres, low_sizes = is_low.split(2, dim=1)
    anchors_with_scores = low_centres.all(1) & low_sizes.any(1)
    is_trained = is_confirmed or output.means.median() < NEAR_ZERO
    if not (is_trained and anchors_with_scores.any()):
        return None
    return "that puts an anchor's boxes in the corners of their cells, and makes them tiny"


def _objectness_last(output: HeadOutput) -> str | None:
    """Describe it if the entry after the box completes the classes' sum, and the last does not."""
    if output.means[:, _LAST].mean() > HIGHEST_SEEN_OBJECTNESS:
        return None
    cells = torch.cat([output.top_cells(OBJECTNESS), output.top_cells(_LAST)]).sigmoid()
    other_classes = slice(OBJECTNESS, _LAST)  # where they are if the objectness comes last
    stated_gap = _gap_to_one(cells[:, FIRST_CLASS:])
    other_gap = _gap_to_one(cells[:, other_classes])
    is_nearer = other_gap < MAX_SUM_GAP < stated_gap and other_gap < MAX_GAP_SHARE * stated_gap
    # Where classes were dropped, the objectness completes the sum too, but only on objects.
    holds_everywhere = output.sigmoids[..., other_classes].sum(-1).median() > MIN_MEDIAN_SUM
    if not (is_nearer and holds_everywhere):
        return None
    return "the class scores add up to 1 only if the objectness comes after them"


def _gap_to_one(scores: Tensor) -> float:
    """Return how far a cell's scores are from adding up to 1, on average."""
    return float((scores.sum(1) - 1).abs().mean())


def untrained_heads(net: Network, run: AuditRun, file: str) -> Iterator[Difference]:
    """Yield a difference for each [yolo] head that looks untrained in a trained .weights file.

    This is not for a model, whose new head may be untrained on purpose, to train it in darknet.
    """
    for output in head_outputs(net, run):
        if output.head.kind == "yolo" and output.mean_objectness > MAX_TRAINED_OBJECTNESS:
            feeder = net.layers[output.head.input_indices[0]]
            message = (
                f"{file}, {feeder}: the layers before it are trained, but this head's mean "
                f"objectness on photographs is {output.mean_objectness:.2f}, where a trained one's "
                "is near 0."
            )
            fix = (
                "Check that its bias comes before its kernel, and that the model was trained. "
                "If the file is as you want it, pass --trust-cfg."
            )
            yield Difference(Cause.UNKNOWN, feeder.index, message, fix)
