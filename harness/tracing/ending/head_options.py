"""What the user says about the heads of a model to export."""

from dataclasses import dataclass

import numpy as np

from harness.console import listed
from harness.errors import BadInput, inapplicable
from harness.formats.decoding import SCALE_SLACK, Decoding
from harness.tracing.ending.anchors import Anchors, given_anchors
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.readings import MOST_SHARE


@dataclass(frozen=True)
class HeadOptions:
    """What the user said about the heads."""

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
        if len(self.anchors) % 2 or not all(map(_is_positive, self.anchors)):
            raise BadInput(
                "Expected --anchors to be pairs of widths and heights above 0, in pixels, found "
                f"{listed(self.anchors, 20)}."
            )
        if self.anchors and max(self.anchors) <= MOST_SHARE:
            raise BadInput(
                f"Expected --anchors in pixels, found none above {max(self.anchors):g}. Multiply "
                "shares of the image by its width and height."
            )
        if self.masks and not self.anchors:
            raise BadInput("--masks picks from --anchors. Pass both, or neither.")
        for mask in self.masks:
            if not mask or not all(isinstance(n, int | np.integer) and n >= 0 for n in mask):
                raise BadInput(
                    f"Expected whole numbers from 0 in each of --masks, found {list(mask)}."
                )
        if self.scale_xy is not None and not _is_positive(self.scale_xy):
            raise BadInput(f"Expected --scale-xy above 0, such as 1.05, found {self.scale_xy}.")


def _is_positive(number: float) -> bool:
    return 0 < number <= float(np.finfo(np.float32).max)


def stated_anchors(options: HeadOptions, evidence: BoxEvidence) -> Anchors:
    table = np.reshape(options.anchors, (-1, 2)).astype(float)
    masks = [[int(row) for row in mask] for mask in options.masks]
    return given_anchors(table, masks, evidence)


def require_no_contradiction(options: HeadOptions, measured: Decoding) -> None:
    if measured.bins or measured.linear_centres:
        reason = "the model has no anchors, and decodes its own boxes"
        inapplicable(
            reason, anchors=options.anchors, decode=options.decode, scale_xy=options.scale_xy
        )
    if options.softmax not in (None, measured.softmax):
        raise BadInput(
            f"--{'' if options.softmax else 'no-'}softmax contradicts the model, which computes "
            "its own class scores. Leave it out."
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
