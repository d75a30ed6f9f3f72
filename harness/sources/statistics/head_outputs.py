"""What a detector's heads gave in a run, by anchor, cell and entry."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from harness.checkpoint.statistics import AuditRun
from harness.formats.head_layout import BOX_ENTRIES, OBJECTNESS
from harness.formats.layer import Layer
from harness.formats.network import Network

# A mean over photographs. It separates untrained heads, at 0.5, from trained ones, which stay at
# or below 0.12 in the tuning models of docs/audit.md.
MAX_TRAINED_OBJECTNESS = 0.25
# The top cells are meant to be those on objects, and enough of them for an average.
TOP_SHARE = 0.01
MIN_TOP_CELLS = 20
_LOGIT_EPS = 1e-7  # about float32's resolution near 1


@dataclass
class HeadOutput:
    head: Layer
    logits: Tensor  # anchors × cells of all images × entries

    @cached_property
    def sigmoids(self) -> Tensor:
        return self.logits.sigmoid()

    @cached_property
    def means(self) -> Tensor:
        """The mean sigmoids, as anchors × entries."""
        return self.sigmoids.mean(1)

    @property
    def mean_objectness(self) -> float:
        return float(self.means[:, OBJECTNESS].mean())

    def top_cells(self, entry: int) -> Tensor:
        """Return the logits of the cells where this entry is highest, as cells × entries."""
        cells = self.logits.flatten(0, 1)
        wanted = max(int(TOP_SHARE * len(cells)), MIN_TOP_CELLS)
        return cells[torch.topk(cells[:, entry], min(wanted, len(cells))).indices]


def plain_heads(net: Network) -> Iterator[tuple[Layer, Layer]]:
    """Yield each [yolo] and [region] head that one convolution feeds, with that convolution.

    The input of any other head may be assembled to mean anything.
    """
    for head in net.heads:
        if head.kind not in ("yolo", "region"):
            continue
        feeder = net.layers[head.input_indices[0]]
        # A [region] may have more, and then its objectness is elsewhere.
        has_plain_boxes = head.options.get("coords", BOX_ENTRIES) == BOX_ENTRIES
        if has_plain_boxes and feeder.kind == "convolutional":
            yield head, feeder


def head_outputs(net: Network, run: AuditRun) -> Iterator[HeadOutput]:
    """Yield what each of the plain heads was fed in the run."""
    for head, convolution in plain_heads(net):
        if convolution.index not in run.outputs:
            continue
        # Images × anchors × entries × rows × columns.
        output = run.outputs[convolution.index].unflatten(1, (len(head["mask"]), -1))
        if head.options.get("new_coords"):  # the convolution has applied the sigmoid
            output = output.logit(_LOGIT_EPS)
        yield HeadOutput(head, output.permute(1, 0, 3, 4, 2).flatten(1, 3))
