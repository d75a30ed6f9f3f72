"""Check whether a head's box sizes were trained under YOLOv3's formula or under YOLOv5's.

Several anchors of one cell often see the same object. Under the right formula they give it the
same size. The *gap* between two sizes is the absolute logarithm of their ratio.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import AuditRun
from harness.formats.decoding import V5_SCALE, Decoding, decoding_differences
from harness.formats.head_layout import HEIGHT, OBJECTNESS, WIDTH
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.statistics.head_outputs import MAX_TRAINED_OBJECTNESS, HeadOutput, head_outputs

# These were set on the tuning models in docs/audit.md.
MIN_OBJECTNESS = 0.1  # from which an anchor counts as seeing an object
MIN_GAPS = 30  # fewer give no reliable median
MAX_AGREEING_GAP = 0.03  # the median under the right formula
WIDER_FACTOR = 3.0  # how many times wider the cfg's median has to be


def misdecoded_sizes(net: Network, run: AuditRun, drafted: bool) -> list[Difference]:
    """Return a difference if the anchors agree on sizes only under the other formula.

    `drafted` says that we wrote the cfg, so that the fix has to name an option and not its lines.
    """
    outputs = [
        output
        for output in head_outputs(net, run)
        if output.head.kind == "yolo" and output.mean_objectness < MAX_TRAINED_OBJECTNESS
    ]
    stated_gaps = []
    other_gaps = []
    for output in outputs:
        stated = Decoding.of(net, output.head)
        stated_gaps += _gaps(output, stated)
        other_gaps += _gaps(output, _other_formula(stated))
    if sum(map(len, stated_gaps)) < MIN_GAPS:
        return []
    stated_gap = float(torch.cat(stated_gaps).median())
    other_gap = float(torch.cat(other_gaps).median())
    if not (other_gap < MAX_AGREEING_GAP and WIDER_FACTOR * other_gap < stated_gap):
        return []
    heads = [output.head for output in outputs]
    return [_difference(net, heads, stated_gap, other_gap, drafted)]


def _gaps(output: HeadOutput, decoding: Decoding) -> list[Tensor]:
    """Return, for each two anchors, the gaps in width and height where both see an object."""
    logits = output.logits[..., [WIDTH, HEIGHT]]
    # A size is its anchor's times (2 · sigmoid)² in YOLOv5, and times exp(logit) in YOLOv3.
    log_factors = 2 * (2 * logits.sigmoid()).log() if decoding.v5 else logits
    log_sizes = log_factors + torch.from_numpy(decoding.anchors).float().log()[:, None]
    sees_an_object = output.sigmoids[..., OBJECTNESS] > MIN_OBJECTNESS
    gaps = []
    for first, second in itertools.combinations(range(len(log_sizes)), 2):
        both = sees_an_object[first] & sees_an_object[second]
        gaps.append((log_sizes[first] - log_sizes[second])[both].abs().flatten())
    return gaps


def _other_formula(decoding: Decoding) -> Decoding:
    return replace(decoding, v5=not decoding.v5, scale=1.0 if decoding.v5 else V5_SCALE)


def _difference(
    net: Network, heads: list[Layer], stated_gap: float, other_gap: float, drafted: bool
) -> Difference:
    """Describe heads whose anchors agree better on sizes under the other formula."""
    version = "v3" if Decoding.of(net, heads[0]).v5 else "v5"
    message = (
        f"{heads[0].place()}: on photographs, two anchors that see one object agree on its size "
        f"within {other_gap:.0%} if they decode as in YOLO{version}, and within {stated_gap:.0%} "
        "as the cfg has it."
    )
    if drafted:
        fix = f"Pass --decode {version}."
    else:
        fix = " ".join(_edit_for_other_formula(net, head) for head in heads)
    fix += " If the cfg is right, pass --trust-cfg."
    return Difference(Cause.BOX_DECODING, heads[0].index, message, fix)


def _edit_for_other_formula(net: Network, head: Layer) -> str:
    wanted = _other_formula(Decoding.of(net, head))
    return next(decoding_differences(net, head, wanted, "")).fix
