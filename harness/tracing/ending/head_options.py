"""What the user says about the heads of a model to export."""

from dataclasses import dataclass

import numpy as np

from harness.console import listed
from harness.errors import BadInput, inapplicable
from harness.formats.decoding import SCALE_SLACK, Decoding
from harness.tracing.ending.anchors import Anchors, given_anchors
from harness.tracing.heads.anchor_conventions import LARGEST_SHARE
from harness.tracing.heads.evidence import BoxEvidence

_MOST_LISTED = 20  # numbers in a message. YOLOv3's nine anchors are shown whole.


@dataclass(frozen=True)
class HeadOptions:
    """The options of `export` that describe the heads. Wrong values are refused at once."""

    anchors: tuple[float, ...] = ()
    masks: tuple[tuple[int, ...], ...] = ()
    decode: str | None = None
    scale_xy: float | None = None
    softmax: bool | None = None  # over the classes; None where the user did not say
    raw: bool = False

    def __post_init__(self) -> None:
        if self.raw:
            inapplicable(
                "--raw writes no [yolo] section",
                anchors=self.anchors,
                decode=self.decode,
                scale_xy=self.scale_xy,
                softmax=self.softmax,
            )
        self._require_valid_anchors()
        self._require_valid_masks()
        if self.scale_xy is not None and not _is_positive_float32(self.scale_xy):
            raise BadInput(f"Expected --scale-xy above 0, such as 1.05, found {self.scale_xy}.")

    def _require_valid_anchors(self) -> None:
        """Refuse --anchors unless they are pairs of positive sizes, in pixels."""
        if len(self.anchors) % 2 or not all(map(_is_positive_float32, self.anchors)):
            raise BadInput(
                "Expected --anchors to be pairs of widths and heights above 0, in pixels, found "
                f"{listed(self.anchors, _MOST_LISTED)}."
            )
        if self.anchors and max(self.anchors) <= LARGEST_SHARE:
            raise BadInput(
                f"Expected --anchors in pixels, found none above {max(self.anchors):g}. Multiply "
                "shares of the image by its width and height."
            )

    def _require_valid_masks(self) -> None:
        if self.masks and not self.anchors:
            raise BadInput("--masks picks from --anchors. Pass both, or neither.")
        for mask in self.masks:
            if not mask or not all(isinstance(row, int | np.integer) and row >= 0 for row in mask):
                raise BadInput(
                    f"Expected whole numbers from 0 in each of --masks, found {list(mask)}."
                )


def _is_positive_float32(number: float) -> bool:
    return 0 < number <= float(np.finfo(np.float32).max)


def stated_anchors(options: HeadOptions, evidence: BoxEvidence) -> Anchors:
    """Return the anchors that the options give, with masks from them or else from the model."""
    table = np.reshape(options.anchors, (-1, 2)).astype(float)
    masks = [[int(row) for row in mask] for mask in options.masks]
    return given_anchors(table, masks, evidence)


def require_no_contradiction(options: HeadOptions, measured: Decoding) -> None:
    """Refuse options that differ from the decoding that the model is known to have."""
    if measured.bins or measured.linear_centres:
        reason = "the model has no anchors, and decodes its own boxes"
        inapplicable(
            reason, anchors=options.anchors, decode=options.decode, scale_xy=options.scale_xy
        )
    if options.softmax not in (None, measured.softmax):
        flag = "--softmax" if options.softmax else "--no-softmax"
        raise BadInput(
            f"{flag} contradicts the model, which computes its own class scores. Leave it out."
        )
    formula = "v5" if measured.v5 else "v3"
    if options.decode not in (None, formula):
        raise BadInput(
            f"--decode {options.decode} contradicts the model, which decodes its own boxes as "
            f"{formula}. Leave it out."
        )
    if options.scale_xy and abs(options.scale_xy - measured.scale) > SCALE_SLACK:
        raise BadInput(
            f"--scale-xy {options.scale_xy:g} contradicts the model, whose own boxes have "
            f"{measured.scale:g}. Leave it out."
        )
