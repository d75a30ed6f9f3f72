"""Whether a head's classes were trained under a softmax, or each under its own sigmoid.

A softmax ignores what all logits share, so training leaves their mean at about 0 in every cell.
Sigmoids push all but one logit far down, and then their scores add up to about 1.
"""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import Bench
from harness.formats.cfg import spell
from harness.formats.decoding import Decoding
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.statistics.heads import (
    FIRST_CLASS,
    MOST_OBJECTNESS,
    HeadOutput,
    head_outputs,
)
from harness.tracing.heads.grids import OBJECTNESS

# In the cells of highest objectness. These were set on the models in docs/audit.md.
SUM_SLACK = 0.3  # trained sigmoids add up to between 0.85 and 1.05
LEAST_SOFTMAX_SUM = 1.5  # of its logits' sigmoids. Below this, a few classes could be either
CENTRED = 0.5  # a mean logit
PUSHED_DOWN = -2.0
# Of `_togetherness`.
OPPOSED = 0.5
TOGETHER = 2.0
_OVERRIDE = "If the cfg is right, pass --trust-cfg."


def misscored_heads(net: Network, bench: Bench) -> Iterator[Difference]:
    for output in head_outputs(net, bench):
        head = output.head
        if head["classes"] < 2 or output.objectness > MOST_OBJECTNESS:  # the latter is untrained
            continue
        logits = output.busiest(OBJECTNESS)[:, FIRST_CLASS:]
        total = float(logits.sigmoid().sum(1).median())
        mean = float(logits.mean())
        togetherness = _togetherness(output)
        if head.options.get("softmax"):
            if abs(total - 1) < SUM_SLACK and mean < PUSHED_DOWN and togetherness > TOGETHER:
                yield _needs_sigmoids(head, total)
        elif total > LEAST_SOFTMAX_SUM and abs(mean) < CENTRED and togetherness < OPPOSED:
            yield _needs_softmax(net, head, total)


def _togetherness(output: HeadOutput) -> float:
    """1 if the class logits vary independently, as untrained ones do. 0 if their sum is fixed."""
    logits = output.logits[..., FIRST_CLASS:]
    apart = float(logits.var(1).sum())
    return float(logits.sum(-1).var(1).sum()) / apart if apart else 1.0


def _needs_sigmoids(head: Layer, total: float) -> Difference:
    message = (
        f"{head.place('softmax')}: the cfg takes a softmax over the classes, but they were trained "
        f"with a sigmoid each: on photographs, those add up to {total:.2f} without it."
    )
    fix = (
        "Use the [yolo] head that the model was trained with. If it was a [region], set "
        f"softmax=0 at line {head.line('softmax')}. {_OVERRIDE}"
    )
    return Difference(Cause.BOX_DECODING, head.index, message, fix)


def _needs_softmax(net: Network, head: Layer, total: float) -> Difference:
    message = (
        f"{head.place()}: this head takes a sigmoid of each class, but they were trained under a "
        f"softmax: on photographs, a box's class scores add up to {total:.1f} instead of 1."
    )
    if head.kind == "region":
        fix = f"Set softmax=1 at line {head.line('softmax')}."
    else:
        cell = net.shape[2] / head.shape[2], net.shape[1] / head.shape[1]
        in_cells = (Decoding.of(net, head).anchors / cell).round(4)
        keys = (
            f"anchors={spell(in_cells.ravel().tolist())} num={len(in_cells)} "
            f"classes={head['classes']} coords=4 softmax=1"
        )
        fix = (
            f"Run `check` with a cfg that has [region] in place of this head, with {keys}. "
            "`export --trust-cfg` writes the rest of such a cfg."
        )
    return Difference(Cause.BOX_DECODING, head.index, message, f"{fix} {_OVERRIDE}")
