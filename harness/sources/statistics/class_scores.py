"""Check whether a head's classes were trained under a softmax, or each under its own sigmoid.

A softmax ignores what all logits share, so training leaves their mean at about 0 in every cell.
Sigmoids push all but one logit far down, and then their scores add up to about 1.
"""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import AuditRun
from harness.formats.decoding import Decoding, anchors_text
from harness.formats.head_layout import FIRST_CLASS, OBJECTNESS
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.statistics.head_outputs import MAX_TRAINED_OBJECTNESS, HeadOutput, head_outputs

# These were set on the tuning models in docs/audit.md. A head has to pass all three limits of one
# kind. Sums and means are those of the cells with the highest objectness.
MAX_SIGMOID_SUM_GAP = 0.3  # from 1; trained sigmoids add up to between 0.85 and 1.05
MAX_SIGMOID_MEAN_LOGIT = -2.0
MIN_SIGMOID_VARIANCE_RATIO = 2.0
MIN_SOFTMAX_SUM = 1.5  # of its logits' sigmoids. Below this, a few classes could be either kind
MAX_SOFTMAX_MEAN_LOGIT = 0.5  # on either side of 0
MAX_SOFTMAX_VARIANCE_RATIO = 0.5

_OVERRIDE = "If the cfg is right, pass --trust-cfg."


def misscored_heads(net: Network, run: AuditRun) -> Iterator[Difference]:
    """Yield a difference for each head whose classes were clearly trained in the other way."""
    for output in head_outputs(net, run):
        head = output.head
        is_untrained = output.mean_objectness > MAX_TRAINED_OBJECTNESS
        if head["classes"] < 2 or is_untrained:
            continue
        logits = output.top_cells(OBJECTNESS)[:, FIRST_CLASS:]
        score_sum = float(logits.sigmoid().sum(1).median())
        mean_logit = float(logits.mean())
        variance_ratio = _variance_ratio(output)
        looks_like_sigmoids = (
            abs(score_sum - 1) < MAX_SIGMOID_SUM_GAP
            and mean_logit < MAX_SIGMOID_MEAN_LOGIT
            and variance_ratio > MIN_SIGMOID_VARIANCE_RATIO
        )
        looks_like_softmax = (
            score_sum > MIN_SOFTMAX_SUM
            and abs(mean_logit) < MAX_SOFTMAX_MEAN_LOGIT
            and variance_ratio < MAX_SOFTMAX_VARIANCE_RATIO
        )
        states_softmax = head.options.get("softmax")
        if states_softmax and looks_like_sigmoids:
            yield _needs_sigmoids(head, score_sum)
        elif not states_softmax and looks_like_softmax:
            yield _needs_softmax(net, head, score_sum)


def _variance_ratio(output: HeadOutput) -> float:
    """Return the variance of the class logits' sum, over the sum of their variances.

    It is 0 if their sum is fixed, as under a softmax. It is 1 if they vary independently, as
    untrained ones do, and more if they rise and fall together, as under sigmoids.
    """
    logits = output.logits[..., FIRST_CLASS:]
    sum_of_variances = float(logits.var(1).sum())
    variance_of_sum = float(logits.sum(-1).var(1).sum())
    return variance_of_sum / sum_of_variances if sum_of_variances else 1.0


def _needs_sigmoids(head: Layer, score_sum: float) -> Difference:
    """Describe a head that takes a softmax over classes that were trained with sigmoids."""
    message = (
        f"{head.place('softmax')}: the cfg takes a softmax over the classes, but they were trained "
        f"with a sigmoid each: on photographs, those add up to {score_sum:.2f} without "
        "it."
    )
    fix = (
        "Use the [yolo] head that the model was trained with. If it was a [region], set "
        f"softmax=0 at line {head.line('softmax')}. {_OVERRIDE}"
    )
    return Difference(Cause.BOX_DECODING, head.index, message, fix)


def _needs_softmax(net: Network, head: Layer, score_sum: float) -> Difference:
    """Describe a head that takes sigmoids of classes that were trained under a softmax."""
    message = (
        f"{head.place()}: this head takes a sigmoid of each class, but they were trained under a "
        f"softmax: on photographs, a box's class scores add up to {score_sum:.1f} instead of 1."
    )
    if head.kind == "region":
        fix = f"Set softmax=1 at line {head.line('softmax')}."
    else:
        keys = _region_keys(net, head)
        fix = (
            f"Run `check` with a cfg that has [region] in place of this head, with {keys}. "
            "`export --trust-cfg` writes the rest of such a cfg."
        )
    return Difference(Cause.BOX_DECODING, head.index, message, f"{fix} {_OVERRIDE}")


def _region_keys(net: Network, head: Layer) -> str:
    """Return the keys of a [region] for this [yolo] head. A [region] counts anchors in cells."""
    cell_width = net.shape[2] / head.shape[2]
    cell_height = net.shape[1] / head.shape[1]
    anchors = Decoding.of(net, head).anchors / (cell_width, cell_height)
    return (
        f"anchors={anchors_text(anchors)} num={len(anchors)} "
        f"classes={head['classes']} coords=4 softmax=1"
    )
