"""A checkpoint in its own code or as its cfg says, and a .weights file without an engine."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from harness.detection.detections import Candidates, joined
from harness.detection.heads import decode
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.images.resizing import Size
from harness.sources.drafted import Draft, draft_source
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.verify.sides import Side, side_of


def open_source(request: SourceRequest, net: Network | None, size: Size | None) -> Source:
    """Read a checkpoint or a module.

    Without a cfg, the model is traced as for an export, which finds its boxes or its heads.
    """
    if net:
        source = read_source(replace(request, may_add_layers=True), net)
    else:
        source = draft_source(request, Draft(Path(request.checkpoint or "model").name, size))
    if has_own_boxes(source):  # so the cfg's faults cannot reach them
        source.notes += [difference.message for difference in source.differences]
    else:
        source.require_agreement()
    return source


def has_own_boxes(source: Source) -> bool:
    """Whether the model's own code gives boxes, and not only raw heads."""
    return bool(source.binding and source.binding.decoder)


def computed_by(source: Source) -> str:
    """Say what computes the boxes, for the report."""
    if has_own_boxes(source):
        how = "the model's own code, boxes included"
    elif source.binding:
        how = "the model's own code, and our decoding of its raw heads"
    else:
        how = "our reference module, built from the cfg"
    return f"PyTorch {torch.__version__}, with {how}"


def pytorch_predictor(source: Source) -> Callable[[np.ndarray], Candidates]:
    """Return a function that runs PyTorch's side on one image."""
    side = side_of(source, source.net)
    return lambda image: _candidates(side, image)


def _candidates(side: Side, image: np.ndarray) -> Candidates:
    """Return the model's own boxes or, if it gives none, our decoding of its heads."""
    heads = []

    def keep_heads(layer: Layer, output: torch.Tensor) -> None:
        if layer.is_head:
            heads.append(decode(layer, output.numpy(), side.net.shape))

    return side.run(torch.from_numpy(image), keep_heads) or joined(heads)
