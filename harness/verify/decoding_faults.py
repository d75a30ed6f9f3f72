"""Name the mistake in another converter's boxes, by making each known one in our own decoding."""

import itertools
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from harness.causes import Cause, Difference
from harness.detection.detections import Candidates
from harness.detection.heads import decode
from harness.formats.cfg import format_value
from harness.formats.decoding import anchors
from harness.formats.head_layout import SIZE, layout_of
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.reference.operations import OPERATIONS
from harness.verify.rows import PARTS, SIZES, RowUnits, row_count

CONVERT_AGAIN = "Write the file with `darknet-harness convert`, or correct its converter."
# Each mistake, as it completes "the file ...".
_NO_SCALE = "ignores scale_x_y"
_EXP = "takes exp of a size, as if there were no new_coords=1"
_SQUARE = "squares a size, as if there were new_coords=1"
_NO_OBJECTNESS = "does not multiply class scores by objectness"
_DOUBLE_SIGMOID = "takes a sigmoid too many"
_NO_SIGMOID = "leaves out a sigmoid"
_NO_SOFTMAX = "takes a sigmoid of each class instead of their softmax"
# Of the rows, for a mistake to count as found. Undoing a sigmoid is inexact near 1.
_MOST_ROWS = 0.99


def decoding_fault(
    net: Network, inputs: Mapping[int, Tensor], found: Candidates, slack: float
) -> Difference | None:
    """Explain the first head whose rows differ. `inputs` has what each head reads, by its index."""
    start = 0
    for head in net.heads:
        rows = slice(start, start + row_count(head))
        start = rows.stop
        theirs = Candidates(found.boxes[rows], found.scores[rows])
        comparison = _HeadComparison(net, head, inputs[head.index], theirs, slack)
        if comparison.wrong_parts:
            return comparison.fault()
    return None


class _HeadComparison:
    """One head's rows in the file, beside our own decoding of the same input."""

    def __init__(
        self, net: Network, head: Layer, x: Tensor, found: Candidates, slack: float
    ) -> None:
        self.net = net
        self.head = head
        self.x = x
        self.found = found
        self.slack = slack
        self.units = RowUnits.of(net, [head])
        self.expected = self._decoded_with(())
        self.errors = self.units.errors(self.expected, found)
        self.wrong_parts = [part for part in PARTS if self.errors[part].max() > slack]

    def fault(self) -> Difference | None:
        """Name the mistakes that give the file's rows. None if no known one fits."""
        explained = self._explanations()
        mistakes = list(dict.fromkeys(itertools.chain(*explained.values())))
        rest = [part for part in self.wrong_parts if part not in explained]
        if SIZES in rest and (used := self._other_anchors()):
            return self._anchor_fault(used, mistakes)
        if not mistakes:
            return None
        message = f"{self.head.place()}: the ONNX file {', and '.join(mistakes)}."
        if rest:
            message += f" Its {' and '.join(rest)} differ too, for no known reason."
        return Difference(Cause.BOX_DECODING, self.head.index, message, CONVERT_AGAIN)

    def _explanations(self) -> dict[str, tuple[str, ...]]:
        """For each wrong part, the fewest mistakes that give the file's values."""
        possible = _possible_mistakes(self.head)
        explained: dict[str, tuple[str, ...]] = {}
        for count in (1, 2):  # no part is touched by more
            for mistakes in itertools.combinations(possible, count):
                errors = self.units.errors(self._decoded_with(mistakes), self.found)
                for part in self.wrong_parts:
                    if self._mostly_agree(errors[part]) and self._mends(part, errors[part]):
                        explained.setdefault(part, mistakes)
        return explained

    def _mostly_agree(self, errors: np.ndarray) -> bool:
        return bool(np.mean(errors <= self.slack) >= _MOST_ROWS)

    def _mends(self, part: str, errors: np.ndarray) -> bool:
        """A mistake explains nothing unless it puts right most of the rows that were wrong."""
        were_wrong = self.errors[part] > self.slack
        return bool(np.median(errors[were_wrong]) <= self.slack)

    def _decoded_with(self, mistakes: tuple[str, ...]) -> Candidates:
        """Decode the head as a converter with these mistakes would."""
        head = self.head
        x = self.x
        if _NO_SCALE in mistakes:
            head = head.with_options(scale_x_y=1)
        if _NO_SOFTMAX in mistakes:
            head = head.with_options(softmax=0)
        if _DOUBLE_SIGMOID in mistakes:
            x = x.sigmoid()
        activate = _without_sigmoid if _NO_SIGMOID in mistakes else OPERATIONS[head.kind]
        return self._boxes(head, activate(head, x), mistakes)

    def _boxes(self, head: Layer, y: Tensor, mistakes: tuple[str, ...]) -> Candidates:
        """Turn the head's activated output into boxes, with those mistakes that come last."""
        output = y.numpy().copy()
        if _NO_OBJECTNESS in mistakes:
            by_anchor = output.reshape(len(head["mask"]), -1, *head.shape[1:])
            by_anchor[:, layout_of(head).objectness] = 1
        if _EXP in mistakes or _SQUARE in mistakes:
            head = head.with_options(new_coords=_SQUARE in mistakes)
        return decode(head, output, self.net.shape)

    @np.errstate(all="ignore")
    def _other_anchors(self) -> list[float]:
        """Return the file's anchors, if each anchor's sizes are off by one factor."""
        if self.head.kind == "detection":
            return []
        own = anchors(self.head)
        ratios = (self.found.boxes[:, SIZE] / self.expected.boxes[:, SIZE]).reshape(len(own), -1, 2)
        factors = np.median(ratios, axis=1)
        if not self._mostly_agree(np.abs(ratios / factors[:, None] - 1)):
            return []
        return [float(f"{size:.4g}") for size in (own * factors).ravel()]

    def _anchor_fault(self, used: list[float], mistakes: list[str]) -> Difference:
        """Describe the file's other anchors, and any mistakes that it makes besides."""
        own = format_value(anchors(self.head).ravel().tolist())
        message = (
            f"{self.head.place('anchors')}: the head has the anchors {own}, and the ONNX file "
            f"uses {format_value(used)}."
        )
        if mistakes:
            message += f" It also {', and '.join(mistakes)}."
        fix = f"If the cfg's anchors and mask are right, the file is not. {CONVERT_AGAIN}"
        return Difference(Cause.ANCHORS, self.head.index, message, fix)


def _possible_mistakes(head: Layer) -> list[str]:
    """Return the mistakes that would change this kind of head."""
    if head.kind == "detection":
        return []
    mistakes = [
        _NO_OBJECTNESS,
        _DOUBLE_SIGMOID,
        _EXP if head.options.get("new_coords") else _SQUARE,
    ]
    if head.kind != "Gaussian_yolo":
        mistakes.append(_NO_SIGMOID)
    if head.options.get("scale_x_y", 1) != 1:
        mistakes.append(_NO_SCALE)
    if head.options.get("softmax"):
        mistakes.append(_NO_SOFTMAX)
    return mistakes


def _without_sigmoid(head: Layer, x: Tensor) -> Tensor:
    """Activate a head with no sigmoid. With new_coords=1 that undoes the layer before's."""
    if head.options.get("new_coords"):
        x = x.logit()
    scale = head.options.get("scale_x_y", 1)
    return OPERATIONS["yolo"](head.with_options(new_coords=1, scale_x_y=scale), x)
