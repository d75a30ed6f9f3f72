"""Why a check can fail. The table of causes in the docs is generated from this file."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self


class Described(StrEnum):
    """A name as the reports spell it, with a sentence for the docs."""

    meaning: str

    def __new__(cls, value: str, meaning: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        return member


class Cause(Described):
    """Why a check did not pass, as a name that a program can test for."""

    # In the .weights file.
    NOT_WEIGHTS = "not-weights", "The file is something else, such as a web page."
    HEADER = "header", "The header's size and version disagree."
    SHORT_FILE = "short-file", "The file ends early. The message says where, or what would fit."
    LONG_FILE = "long-file", "The file is too long. The message says what would fit."
    PARTIAL_FILE = "partial-file", "The file ends after some layer, as a backbone's does."
    BN_ORDER = "bn-order", "A layer's arrays are in another order."
    KERNEL_LAYOUT = "kernel-layout", "A kernel is in HWIO order, transposed or flipped."
    CONNECTED_TRANSPOSED = "connected-transposed", "A matrix is stored as inputs × outputs."
    LAYERS_SWAPPED = "layers-swapped", "Another layer's arrays are here."
    LAYER_SKIPPED = "layer-skipped", "A layer's arrays are left out."
    HALF_PRECISION = "half-precision", "Values have two bytes, or are rounded to 16 bits."
    WRONG_FILTER = "wrong-filter", "A few filters differ from the checkpoint."
    BN_EPS = "bn-eps", "The layout is right, and the batch-norm epsilon is not."
    # Between the cfg and the model.
    REVERSED_CONCAT = "reversed-concat", "A route joins its inputs in another order."
    WIRING = "wiring", "The audit finds a layer that is fed the wrong input."
    RGB_BGR = "rgb-bgr", "The model expects its colour channels in the other order."
    NORMALISATION = "normalisation", "The model expects its input scaled otherwise than to 0..1."
    ACTIVATION = "activation", "The model has another activation or slope."
    STRIDE = "stride", "The model has another stride."
    PADDING = "padding", "The model pads a convolution differently."
    POOL_SIZE = "pool-size", "The model has a pool of another size."
    POOL_PADDING = "pool-padding", "The model pads a pool differently."
    OPERATION = "operation", "The model has another operation at this layer."
    ANCHORS = "anchors", "The weights are right, and the anchors or masks are not."
    BOX_DECODING = "box-decoding", "The weights are right, and boxes are made in another way."
    CLASS_IGNORED = "class-ignored", "The model never trained the class output that darknet uses."
    NAMES = "names", "The names file would put other labels on the boxes."
    FIT = "fit", "The fork would stretch images that the model needs letterboxed, or the reverse."
    # In a fork.
    CFG_TEXT = "cfg-text", "A fork's parser stops at a line of the cfg, or misreads it."
    UNSUPPORTED = "unsupported", "A fork lacks a layer, key or activation."
    STRIDED_1X1 = "strided-1x1", "The original darknet ignores the stride of a 1×1 kernel."
    ENGINE = "engine", "The files are right, and the engine departs from darknet's definition."
    # Nothing was proven.
    NOT_FINITE = "not-finite", "A value is NaN or infinite."
    NO_EVIDENCE = "no-evidence", "There was no box and no varying output to compare."
    UNKNOWN = "unknown", "No hypothesis fits. The evidence is shown."
    BAD_INPUT = "bad-input", "Only in a report: the run stopped with exit code 2."
    ENGINE_ERROR = "engine-error", "Only in a report: the run stopped with exit code 3."


@dataclass(frozen=True)
class Difference:
    """A known way in which darknet's side departs from PyTorch's."""

    cause: Cause
    layer: int | None
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()
