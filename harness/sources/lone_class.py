"""The class output of a one-class model, which some code bases neither train nor use."""

import math

import numpy as np

from harness.causes import Cause, Difference
from harness.formats.ignored_class import SURE_LOGIT, always_sure, class_filters, is_always_sure
from harness.formats.layer import Layer
from harness.formats.params import Params
from harness.sources.code_bases import CodeBase, LoneClass, names
from harness.sources.head_habits import yolo_heads
from harness.sources.source import Source

# With one class every target is 1, so training can only raise the bias. The versions that ignore
# the output start it at −3.6 to −5, or near 0. Those that use it untrained start it above 4.
LOWERED_BIAS = -2.0
RAISED_BIAS = 2.0
_HALF_PRECISION = 1.001  # by which rounding may enlarge a weight


def settle_lone_class(source: Source, bases: list[CodeBase]) -> list[Difference]:
    """Fix an ignored class output at 1. With a module, which we cannot change, say to do so."""
    ignoring = [base for base in bases if base.lone_class is LoneClass.IGNORED]
    heads = [
        head
        for head in yolo_heads(source.net)
        if head["classes"] == 1 and source.net.layers[head.sources[0]].kind == "convolutional"
        if head.sources[0] in source.params
        and not is_always_sure(source.params[head.sources[0]], len(head["mask"]))
    ]
    if not ignoring or not heads or (source.binding and source.binding.decoder):
        return []
    untrained = all(_is_untrained(source.params[head.sources[0]], head) for head in heads)
    if len(ignoring) < len(bases) and not untrained:
        return []
    reason = (
        f"{names(ignoring)} scores the boxes of a one-class model by objectness alone, and darknet "
        "multiplies that by the class output, which was never trained."
    )
    if source.binding:
        fix = (
            "In each output convolution, set the weights of every sixth filter (5, 11, ...) to 0 "
            f"and its bias to {SURE_LOGIT:g}."
        )
        message = f"{heads[0].place()}: {reason}"
        return [Difference(Cause.CLASS_IGNORED, heads[0].index, message, fix)]
    source.require_finite(source.net.layers[head.sources[0]] for head in heads)
    for head in heads:
        feeder = head.sources[0]
        source.params[feeder] = always_sure(source.params[feeder], len(head["mask"]))
    source.notes.append(f"The class output is fixed at 1: {reason}")
    return []


def _is_untrained(params: Params, head: Layer) -> bool:
    """Whether the class filters are as a version that ignores them leaves them."""
    fused = params.fused().arrays
    chosen = class_filters(len(fused["kernel"]), len(head["mask"]))
    kernel = fused["kernel"][chosen]
    highest_bias = fused["bias"][chosen].max()
    # PyTorch draws a kernel from within this bound, and weight decay only shrinks it.
    bound = _HALF_PRECISION / math.sqrt(kernel[0].size)
    is_as_drawn = np.abs(kernel).max() <= bound
    return bool(highest_bias < LOWERED_BIAS or (highest_bias < RAISED_BIAS and is_as_drawn))
