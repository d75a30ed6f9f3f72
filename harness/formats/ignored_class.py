"""A one-class detector that scores a box by objectness alone never trains its class output.

Darknet multiplies every score by that output. So it is made a constant whose sigmoid is 1.
"""

from dataclasses import replace

import numpy as np

from harness.formats.head_layout import FIRST_CLASS
from harness.formats.params import Params

SURE_LOGIT = 20.0  # its sigmoid is exactly 1 in float32
_LEAST_SURE_LOGIT = 15.0  # its sigmoid is within 4e-7 of 1


def class_filters(filters: int, anchors_count: int) -> np.ndarray:
    """Return the indices of the filters that give class scores, in a head's convolution."""
    by_anchor = np.arange(filters).reshape(anchors_count, -1)
    return by_anchor[:, FIRST_CLASS:].ravel()


def always_sure(params: Params, anchors_count: int) -> Params:
    """Return a copy of the convolution before a head, with every class score fixed at 1."""
    arrays = {name: array.copy() for name, array in params.arrays.items()}
    filters = len(arrays["kernel"])
    chosen = class_filters(filters, anchors_count)
    if params.normalised:
        arrays["gamma"][chosen] = 0
        arrays["beta"][chosen] = SURE_LOGIT
    else:
        arrays["kernel"][chosen] = 0
        arrays.setdefault("bias", np.zeros(filters, np.float32))[chosen] = SURE_LOGIT
    return replace(params, arrays=arrays)


def is_always_sure(params: Params, anchors_count: int) -> bool:
    """Whether the class scores are already 1 on any image."""
    fused = params.fused().arrays
    chosen = class_filters(len(fused["kernel"]), anchors_count)
    is_constant = not fused["kernel"][chosen].any()
    return is_constant and bool(fused["bias"][chosen].min() > _LEAST_SURE_LOGIT)
