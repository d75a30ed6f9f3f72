"""A head has no batch norm to audit, but what a trained one gives has a well-known shape.

Nearly all its cells are empty, its centres lie all over their cells, and its class scores add up
to about 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import Bench
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.heads.grids import OBJECTNESS, X, Y

FIRST_CLASS = OBJECTNESS + 1
# Means of a sigmoid over photographs. These were set on the models in docs/audit.md.
MOST_OBJECTNESS = 0.25  # an untrained head's is 0.5
TRAINED_OBJECTNESS = 0.12  # the highest of any trained head
QUIET = 0.05  # only training brings an entry so low
LEAST_BOX_ENTRY = 0.1  # trained heads stay above 0.2
# By how much the class scores miss a sum of 1.
NEAR_ONE = 0.25
FAR_NEARER = 0.35  # as a share of the other reading's miss
BUSIEST = 0.01  # the share of the cells in which an entry counts as high
FEWEST_CELLS = 20


@dataclass
class HeadOutput:
    head: Layer
    logits: Tensor  # anchors × cells of all images × entries

    @cached_property
    def chances(self) -> Tensor:
        return self.logits.sigmoid()

    @cached_property
    def means(self) -> Tensor:
        """Anchors × entries."""
        return self.chances.mean(1)

    @property
    def objectness(self) -> float:
        return float(self.means[:, OBJECTNESS].mean())

    def busiest(self, entry: int) -> Tensor:
        """The logits of the cells where this entry is highest, as cells × entries."""
        cells = self.logits.flatten(0, 1)
        count = min(max(int(BUSIEST * len(cells)), FEWEST_CELLS), len(cells))
        return cells[cells[:, entry].topk(count).indices]


def head_outputs(net: Network, bench: Bench) -> Iterator[HeadOutput]:
    """Of the heads that one convolution feeds. Others may be assembled to mean anything."""
    for head in net.heads:
        has_boxes_first = head.kind in ("yolo", "region") and head.options.get("coords", 4) == 4
        feeder = net.layers[head.sources[0]]
        if has_boxes_first and feeder.kind == "convolutional" and feeder.index in bench.outputs:
            output = bench.outputs[feeder.index].unflatten(1, (len(head["mask"]), -1))
            logits = output.logit(1e-7) if head.options.get("new_coords") else output
            yield HeadOutput(head, logits.permute(1, 0, 3, 4, 2).flatten(1, 3))


def misordered_heads(net: Network, bench: Bench, fits: bool) -> Iterator[Difference]:
    """One anchor is evidence only if the other layers' statistics show that the network `fits`."""
    for output in head_outputs(net, bench):
        sign = (
            _busy_objectness(output, fits) or _quiet_box(output, fits) or _objectness_last(output)
        )
        if sign:
            message = (
                f"{output.head.place()}: darknet reads x, y, width, height, objectness and the "
                f"classes for each anchor in turn. On photographs, {sign}."
            )
            fix = (
                "Put the filters of the last convolution in that order. If they are, pass "
                "--trust-cfg."
            )
            yield Difference(Cause.BOX_DECODING, output.head.index, message, fix)


def _busy_objectness(output: HeadOutput, fits: bool) -> str:
    """Another entry behaves as an objectness would, and the objectness does not."""
    means = output.means
    highest = float(means[:, OBJECTNESS].max())
    in_all_anchors = output.objectness > MOST_OBJECTNESS and means.amax(0).min() < QUIET
    in_one_anchor = highest > MOST_OBJECTNESS and means[:, [X, Y]].min() < QUIET
    if not (in_all_anchors or (fits and in_one_anchor)):
        return ""
    return f"that gives an objectness of {highest:.2f} on average, while another entry stays near 0"


def _quiet_box(output: HeadOutput, fits: bool) -> str:
    """Scores stand where a box should. A centre alone may lean so far, in a set of like images."""
    quiet = output.means[:, :OBJECTNESS] < LEAST_BOX_ENTRY
    quiet_centres, quiet_sizes = quiet.split(2, dim=1)
    is_trained = fits or output.means.median() < QUIET
    if not (is_trained and (quiet_centres.all(1) & quiet_sizes.any(1)).any()):
        return ""
    return "that puts an anchor's boxes in the corners of their cells, and makes them tiny"


def _objectness_last(output: HeadOutput) -> str:
    """Of the entry after the box and the last one, the class is the one that completes the sum."""
    if output.means[:, -1].mean() > TRAINED_OBJECTNESS:
        return ""
    cells = torch.cat([output.busiest(OBJECTNESS), output.busiest(-1)]).sigmoid()
    as_the_cfg = float((cells[:, FIRST_CLASS:].sum(1) - 1).abs().mean())
    if_last = float((cells[:, OBJECTNESS:-1].sum(1) - 1).abs().mean())
    # Where classes were dropped, the objectness completes the sum too, but only on objects.
    holds_everywhere = output.chances[..., OBJECTNESS:-1].sum(-1).median() > 0.5
    is_nearer = if_last < NEAR_ONE < as_the_cfg and if_last < FAR_NEARER * as_the_cfg
    if not (holds_everywhere and is_nearer):
        return ""
    return "the class scores add up to 1 only if the objectness comes after them"


def untrained_heads(net: Network, bench: Bench, file: str) -> Iterator[Difference]:
    """For a lone file. A model's new head may be untrained on purpose, to train it in darknet."""
    for output in head_outputs(net, bench):
        if output.head.kind == "yolo" and output.objectness > MOST_OBJECTNESS:
            feeder = net.layers[output.head.sources[0]]
            message = (
                f"{file}, {feeder}: the layers before it are trained, but this head's mean "
                f"objectness on photographs is {output.objectness:.2f}, where a trained one's is "
                "near 0."
            )
            fix = (
                "Check that its bias comes before its kernel, and that the model was trained. "
                "If the file is as you want it, pass --trust-cfg."
            )
            yield Difference(Cause.UNKNOWN, feeder.index, message, fix)
