"""Check the order in which a reorg stacks its pixels, which a checkpoint does not record.

The next batch norms can tell `pixel_unshuffle` from the others, since it puts each channel in
another place. Darknet's [reorg], [reorg3d] and the usual PyTorch ports put the channels in the same
places and differ only in which pixels meet there, which leaves the statistics much the same.
"""

import numpy as np
from torch.nn import functional as F

from harness.causes import Cause, Difference
from harness.checkpoint.misfit import SIGNIFICANT, significance
from harness.checkpoint.statistics import AuditRun, Change
from harness.checkpoint.twins import clearly_worse
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.reference.module import KEYS
from harness.sources.records.code_bases import CONVERTED, recognise
from harness.sources.request import SourceRequest
from harness.sources.source import Source

_EXPORT = "`export --model` writes a cfg that computes what your model does"


def reorgs(net: Network) -> list[Layer]:
    """Return the [reorg] and [reorg3d] layers that move any value."""
    found = [layer for layer in net.layers if layer.kind in ("reorg", "reorg3d")]
    return [layer for layer in found if layer["stride"] > 1 and not layer.options.get("extra")]


def check_reorgs(source: Source, request: SourceRequest, run: AuditRun | None) -> list[Difference]:
    """Return a difference for each reorg that was PyTorch's own shuffle in training.

    Where the statistics leave the order open, add a question. --trust-cfg overrides both.
    """
    differences = []
    for layer in reorgs(source.net):
        with_the_cfg, with_shuffle = _next_norms_errors(run, layer)
        shuffle_is_refuted = significance(with_shuffle, with_the_cfg) > SIGNIFICANT
        is_confirmed = shuffle_is_refuted and not _has_look_alike(layer)
        if len(with_shuffle) and clearly_worse(with_the_cfg, than=with_shuffle):
            differences.append(_shuffle_difference(layer))
        elif not (is_confirmed or request.trust_cfg) and _code_is_unknown(source):
            source.questions.append(_order_question(layer))
    if request.trust_cfg:
        source.notes += [f"--trust-cfg overrode this: {found.message}" for found in differences]
        return []
    return differences


def _next_norms_errors(run: AuditRun | None, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Return their filters' errors with the cfg's layer, and with PyTorch's shuffle in its place.

    Both are empty if no batch norm measures the layer's output.
    """
    effects = []
    if run and layer.index in run.outputs:
        shuffle = F.pixel_shuffle if layer["reverse"] else F.pixel_unshuffle
        output = shuffle(run.outputs[layer.input_indices[0]], layer["stride"])
        effects = run.norm_effects(Change(outputs={layer.index: output}))
    with_the_cfg = np.hstack([np.zeros(0), *(effect.before for effect in effects)])
    with_shuffle = np.hstack([np.zeros(0), *(effect.after for effect in effects)])
    return with_the_cfg, with_shuffle


def _has_look_alike(layer: Layer) -> bool:
    """Say whether PyTorch code commonly has another order that the statistics cannot tell from it.

    For [reorg], that is the view and transpose of YOLOv2's ports, which equals [reorg3d]. On the
    image, it is the slicing of YOLOv5's Focus and YOLOv7's ReOrg, which go down before across.
    """
    if layer["reverse"]:
        return False
    return layer.kind == "reorg" or layer.input_indices == (IMAGE,)


def _code_is_unknown(source: Source) -> bool:
    """Say whether the tensors come from PyTorch code that we have not seen."""
    if source.binding or not source.checkpoint:
        return False
    return not _has_our_keys(source) and recognise(source) != [CONVERTED]


def _has_our_keys(source: Source) -> bool:
    """Say whether the keys are those of `harness.load`, whose layers are darknet's own.

    A trainer may have added a prefix.
    """
    return all(
        f".{key}".endswith(f".layers.{index}.{KEYS[name]}")
        for index, params in source.params.items()
        for name, key in params.keys.items()
    )


def _shuffle_difference(layer: Layer) -> Difference:
    function = "pixel_shuffle" if layer["reverse"] else "pixel_unshuffle"
    message = (
        f"{layer.place()}: the batch-norm statistics show that in training this was PyTorch's "
        f"{function}, which orders its channels in another way."
    )
    fix = f"{_EXPORT}. If the statistics mislead, --trust-cfg overrides them."
    return Difference(Cause.OPERATION, layer.index, message, fix)


def _order_question(layer: Layer) -> str:
    """Ask the user whether the training code reorders values as this layer does."""
    sentences = [
        f"{layer.place()}: cannot tell whether the training code moved the values as darknet does "
        "here. Most PyTorch code does not, and the boxes would differ.",
        f"Pass --model to have it checked; {_EXPORT}.",
    ]
    if layer.kind == "reorg" and not layer["reverse"]:
        sentences.append(
            "If it has the view and transpose of marvis/pytorch-yolo2, write [reorg3d] at line "
            f"{layer.line()}, which AlexeyAB's and hank-ai's darknet have."
        )
    sentences.append("If darknet trained it, or the code matches this layer, pass --trust-cfg.")
    return " ".join(sentences)
