"""The order in which a reorg stacks its pixels, which a checkpoint does not record.

The next batch norms can tell `pixel_unshuffle` from the others, since it puts each channel in
another place. Darknet's [reorg], [reorg3d] and the usual PyTorch ports put the channels in the same
places and differ only in which pixels meet there, which leaves the statistics much the same.
"""

import numpy as np
from torch.nn import functional as F

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import SIGNIFICANT, Bench, Change, significance
from harness.checkpoint.twins import clearly_worse
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.reference.module import KEYS
from harness.sources.records.code_bases import CONVERTED, recognise
from harness.sources.request import SourceRequest
from harness.sources.source import Source

_EXPORT = "`export --model` writes a cfg that computes what your model does"


def reorgs(net: Network) -> list[Layer]:
    """Those that move any value."""
    found = [layer for layer in net.layers if layer.kind in ("reorg", "reorg3d")]
    return [layer for layer in found if layer["stride"] > 1 and not layer.options.get("extra")]


def weigh_reorgs(source: Source, request: SourceRequest, bench: Bench | None) -> list[Difference]:
    """Returns where PyTorch's order fits better, and asks where the statistics leave it open."""
    misfits = []
    for layer in reorgs(source.net):
        as_the_cfg, as_pytorch = _errors(bench, layer)
        is_refuted = significance(as_pytorch, as_the_cfg) > SIGNIFICANT
        is_settled = is_refuted and not _has_look_alike(layer)
        if len(as_pytorch) and clearly_worse(as_the_cfg, as_pytorch):
            misfits.append(_misfit(layer))
        elif not (is_settled or request.trust_cfg) and _code_is_unknown(source):
            source.questions.append(_which_order(layer))
    if request.trust_cfg:
        source.notes += [f"--trust-cfg overrode this: {misfit.message}" for misfit in misfits]
        return []
    return misfits


def _errors(bench: Bench | None, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Of each filter of the next batch norms: with the cfg's layer, and with PyTorch's own."""
    as_the_cfg = [np.zeros(0)]
    as_pytorch = [np.zeros(0)]
    if bench and layer.index in bench.outputs:
        shuffle = F.pixel_shuffle if layer["reverse"] else F.pixel_unshuffle
        output = shuffle(bench.outputs[layer.sources[0]], layer["stride"])
        change = Change(outputs={layer.index: output})
        for params, before, after in bench.paired(change, bench.attempt(change)):
            if params.normalised:
                as_the_cfg.append(before.errors)
                as_pytorch.append(after.errors)
    return np.hstack(as_the_cfg), np.hstack(as_pytorch)


def _has_look_alike(layer: Layer) -> bool:
    """Whether PyTorch code commonly has another order that the statistics cannot tell from it.

    For [reorg], that is the view and transpose of YOLOv2's ports, which equals [reorg3d]. On the
    image, it is the slicing of YOLOv5's Focus and YOLOv7's ReOrg, which go down before across.
    """
    if layer["reverse"]:
        return False
    return layer.kind == "reorg" or layer.sources == (IMAGE,)


def _code_is_unknown(source: Source) -> bool:
    """Whether the tensors come from PyTorch code that we have not seen."""
    if source.binding or not source.checkpoint:
        return False
    return not _has_our_keys(source) and recognise(source) != [CONVERTED]


def _has_our_keys(source: Source) -> bool:
    """Those of `harness.load`, whose layers are darknet's. A trainer may have added a prefix."""
    return all(
        f".{key}".endswith(f".layers.{index}.{KEYS[name]}")
        for index, params in source.params.items()
        for name, key in params.keys.items()
    )


def _misfit(layer: Layer) -> Difference:
    function = "pixel_shuffle" if layer["reverse"] else "pixel_unshuffle"
    message = (
        f"{layer.place()}: the batch-norm statistics show that in training this was PyTorch's "
        f"{function}, which orders its channels in another way."
    )
    fix = f"{_EXPORT}. If the statistics mislead, --trust-cfg overrides them."
    return Difference(Cause.OPERATION, layer.index, message, fix)


def _which_order(layer: Layer) -> str:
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
