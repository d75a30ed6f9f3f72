"""The class output of a one-class model, which some code bases neither train nor use."""

import math

import numpy as np

from harness.errors import BadInput
from harness.formats.ignored_class import class_filters
from harness.formats.layer import Layer
from harness.formats.params import Params
from harness.sources.class_repair import fix_lone_class, lone_class_heads
from harness.sources.records.code_bases import CodeBase, LoneClass, names
from harness.sources.request import SourceRequest
from harness.sources.source import Source

# With one class every target is 1, so training can only raise the bias. Versions that ignore the
# output start it at −3.6 to −5, and those that use it untrained above 4. The archive's code for
# that fails on a newer PyTorch, and leaves it near 0 in every version.
LOWERED_BIAS = -2.0
RAISED_BIAS = 2.0
_HALF_PRECISION = 1.001  # by which rounding may enlarge a weight


def settle_lone_class(source: Source, bases: list[CodeBase], request: SourceRequest) -> None:
    """A module that multiplies its scores out has already shown what it does."""
    ignoring = [base for base in bases if base.lone_class is LoneClass.IGNORED]
    decoder = source.binding.decoder if source.binding else None
    if not ignoring or (decoder and not decoder.scores.are_apart):
        return
    heads = lone_class_heads(source)
    if heads and _was_ignored(source, heads, bases, request):
        fix_lone_class(source, names(ignoring))
        if decoder:
            decoder.scores = decoder.scores.without_class()


def _was_ignored(
    source: Source, heads: list[Layer], bases: list[CodeBase], request: SourceRequest
) -> bool:
    ignoring = [base for base in bases if base.lone_class is LoneClass.IGNORED]
    if ignoring == bases:
        return True
    filters = [_class_filters(source.params[head.sources[0]], head) for head in heads]
    highest_bias = max(bias.max() for _, bias in filters)
    if highest_bias < LOWERED_BIAS:
        return True
    if highest_bias >= RAISED_BIAS or not all(_is_as_drawn(kernel) for kernel, _ in filters):
        return False
    # Untrained and near 0, so only the epsilon can still tell the versions apart.
    others = [base for base in bases if base.eps != ignoring[0].eps]
    if not others:
        return True
    if not (request.bn_eps or source.binding):
        raise BadInput(
            f"{heads[0].place()}: the class output was never trained. {ignoring[0]} ignores it, "
            f"and {others[0]} multiplies by it, which halves every score. Say which trained the "
            f"model, with --bn-eps {ignoring[0].eps:g} or with --bn-eps {others[0].eps:g}."
        )
    return any(p.normalised and p.eps == ignoring[0].eps for p in source.params.values())


def _class_filters(params: Params, head: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Their kernels and biases."""
    fused = params.fused().arrays
    chosen = class_filters(len(fused["kernel"]), len(head["mask"]))
    return fused["kernel"][chosen], fused["bias"][chosen]


def _is_as_drawn(kernel: np.ndarray) -> bool:
    """PyTorch draws a kernel from within this bound, and weight decay only shrinks it."""
    return bool(np.abs(kernel).max() <= _HALF_PRECISION / math.sqrt(kernel[0].size))
