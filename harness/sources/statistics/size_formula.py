"""Whether a head's sizes were trained as YOLOv3's or as YOLOv5's.

Several anchors of one cell often see the same object. Under the right formula they give it the
same size.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import Bench
from harness.formats.decoding import Decoding, decoding_differences
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.statistics.heads import MOST_OBJECTNESS, HeadOutput, head_outputs
from harness.tracing.heads.grids import OBJECTNESS

SIZES = slice(OBJECTNESS - 2, OBJECTNESS)
V5_SCALE = 2.0  # the scale_x_y that goes with YOLOv5's sizes
# These were set on the models in docs/audit.md.
SEES_AN_OBJECT = 0.1  # an objectness
FEWEST_GAPS = 30
AGREE = 0.03  # the median gap between two anchors' sizes, as the logarithm of their ratio
CLEARLY = 3.0  # how many times wider the cfg's gap has to be


def misdecoded_sizes(net: Network, bench: Bench, drafted: bool) -> list[Difference]:
    outputs = [
        output
        for output in head_outputs(net, bench)
        if output.head.kind == "yolo" and output.objectness < MOST_OBJECTNESS
    ]
    as_the_cfg = [torch.zeros(0)]
    otherwise = [torch.zeros(0)]
    for output in outputs:
        stated = Decoding.of(net, output.head)
        as_the_cfg += _gaps(output, stated)
        otherwise += _gaps(output, _other(stated))
    if sum(map(len, as_the_cfg)) < FEWEST_GAPS:
        return []
    gap = float(torch.cat(as_the_cfg).median())
    other_gap = float(torch.cat(otherwise).median())
    if not (other_gap < AGREE and CLEARLY * other_gap < gap):
        return []

    heads = [output.head for output in outputs]
    version = "v3" if Decoding.of(net, heads[0]).v5 else "v5"
    message = (
        f"{heads[0].place()}: on photographs, two anchors that see one object agree on its size "
        f"within {other_gap:.0%} if they decode as in YOLO{version}, and within {gap:.0%} as the "
        "cfg has it."
    )
    fix = f"Pass --decode {version}." if drafted else " ".join(_edit(net, x) for x in heads)
    fix += " If the cfg is right, pass --trust-cfg."
    return [Difference(Cause.BOX_DECODING, heads[0].index, message, fix)]


def _other(decoding: Decoding) -> Decoding:
    return replace(decoding, v5=not decoding.v5, scale=1.0 if decoding.v5 else V5_SCALE)


def _edit(net: Network, head: Layer) -> str:
    return next(decoding_differences(net, head, _other(Decoding.of(net, head)), "")).fix


def _gaps(output: HeadOutput, decoding: Decoding) -> list[Tensor]:
    """For each two anchors, between their widths and heights where both see an object."""
    logits = output.logits[..., SIZES]
    growth = 2 * (2 * logits.sigmoid()).log() if decoding.v5 else logits
    sizes = growth + torch.from_numpy(decoding.anchors).float().log()[:, None]
    sees = output.chances[..., OBJECTNESS] > SEES_AN_OBJECT
    return [
        (sizes[first] - sizes[second])[sees[first] & sees[second]].abs().flatten()
        for first, second in itertools.combinations(range(len(sizes)), 2)
    ]
