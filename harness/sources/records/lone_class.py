"""Tell whether a one-class model ignored its class output, as some code bases do."""

import math

import numpy as np

from harness.errors import BadInput
from harness.formats.ignored_class import class_filters
from harness.formats.layer import Layer
from harness.formats.params import Params
from harness.sources.class_repair import fix_lone_class, lone_class_heads
from harness.sources.records.code_bases import CodeBase, LoneClass, joined_names
from harness.sources.records.lone_class_evidence import was_yolov7
from harness.sources.request import SourceRequest
from harness.sources.source import Source

# With one class every target is 1, so training can only raise the bias. Versions that ignore the
# output start it at −3.6 to −5, and those that use it untrained above 4. The archive's code for
# that fails on a newer PyTorch, and leaves it near 0 in every version.
LOWERED_BIAS = -2.0
RAISED_BIAS = 2.0
_HALF_PRECISION = 1.001  # by which rounding may enlarge a weight


def repair_lone_class(source: Source, bases: list[CodeBase], request: SourceRequest) -> None:
    """Fix a lone class score at 1, if the code base that trained the model ignores it.

    A module that combines objectness and class itself has already shown what it does.
    """
    ignoring = [base for base in bases if base.lone_class is LoneClass.IGNORED]
    decoder = source.binding.decoder if source.binding else None
    if not ignoring or (decoder and not decoder.scores.are_apart):
        return
    heads = lone_class_heads(source)
    if heads and _was_ignored(source, heads, bases, ignoring, request):
        fix_lone_class(source, joined_names(ignoring))
        if decoder:
            decoder.scores = decoder.scores.without_class()


def _was_ignored(
    source: Source,
    heads: list[Layer],
    bases: list[CodeBase],
    ignoring: list[CodeBase],
    request: SourceRequest,
) -> bool:
    """Whether one of `ignoring`, and no other of `bases`, trained the model.

    Raises BadInput where only the user can tell.
    """
    if ignoring == bases:
        return True
    if all(base.v5 for base in ignoring):
        return was_yolov7(source, heads, request)
    filters = [_class_filters(source.params[head.input_indices[0]], head) for head in heads]
    highest_bias = max(bias.max() for _, bias in filters)
    if highest_bias < LOWERED_BIAS:
        return True
    if highest_bias >= RAISED_BIAS or not all(_looks_untrained(kernel) for kernel, _ in filters):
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
    epsilons = [params.eps for params in source.params.values() if params.normalised]
    return ignoring[0].eps in epsilons


def _class_filters(params: Params, head: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernels and the biases of the filters that give this head's class scores."""
    fused = params.fused().arrays
    chosen = class_filters(len(fused["kernel"]), len(head["mask"]))
    return fused["kernel"][chosen], fused["bias"][chosen]


def _looks_untrained(kernel: np.ndarray) -> bool:
    """Whether a kernel is within the bound that PyTorch draws it from. Decay only shrinks it."""
    return bool(np.abs(kernel).max() <= _HALF_PRECISION / math.sqrt(kernel[0].size))
