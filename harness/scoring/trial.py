"""Score several ways of running one network, on the same labelled images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from harness.console import progress
from harness.datasets.labelled import DataSet
from harness.detection.detections import Candidates, ImageBoxes, joined
from harness.detection.heads import decode
from harness.detection.suppression import OVERLAP, survivors
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.images import Placement, to_input
from harness.images.fitting import fit_pixels
from harness.inference.detector import SCORING_BOXES, SCORING_THRESHOLD, in_image, pixels_of
from harness.reference.operations import OPERATIONS
from harness.scoring.alternatives import Body, Way
from harness.scoring.scorecard import Scorecard

_LEAST_CHANCE = 1e-7  # float32 rounds a sigmoid to 1 within this, and its inverse would overflow


@torch.no_grad()
def score_ways(
    net: Network, ways: Sequence[Way], data: DataSet, class_numbers: np.ndarray
) -> list[Scorecard]:
    """Return a scorecard for each way. `class_numbers` maps the model's classes to the labels'."""
    scored = set(data.used_classes) & set(class_numbers.tolist())
    cards = [Scorecard(class_numbers, scored) for _ in ways]
    bodies = dict.fromkeys(way.body for way in ways)
    with progress("Scoring the alternatives") as show:
        for number, image in enumerate(data.images, 1):
            show(f"{number} of {len(data.images)} images")
            name = str(image.path)
            pixels = pixels_of(image.path, name, net.shape[0])
            outputs = {body: _run(body, pixels, name) for body in bodies}
            for way, card in zip(ways, cards, strict=True):
                raw_heads, placement = outputs[way.body]
                card.add(image, _boxes(net, way, raw_heads, placement))
    return cards


def _boxes(net: Network, way: Way, raw_heads: list[Tensor], placement: Placement) -> ImageBoxes:
    """Decode and suppress with this way's heads, and return the boxes in the image's pixels."""
    heads = zip(net.heads, way.heads, raw_heads, strict=True)
    candidates = joined([_decoded(net, stated, head, raw) for stated, head, raw in heads])
    best = survivors(candidates.above(SCORING_THRESHOLD), OVERLAP, SCORING_BOXES)
    return in_image(best, placement)


def _run(body: Body, pixels: np.ndarray, name: str) -> tuple[list[Tensor], Placement]:
    """Return what the heads read for this image, and where the image lies in the input."""
    fitted, placement = fit_pixels(
        pixels, name, body.module.net.shape, body.fit, aligns_corners=False
    )
    image = body.prepare(torch.from_numpy(to_input(fitted)))
    return body.module(image), placement


def _decoded(net: Network, stated: Layer, head: Layer, raw: Tensor) -> Candidates:
    """Decode with `head` the tensor that the cfg's own head, `stated`, reads.

    Under new_coords a head reads the sigmoid of the logits, so that may have to be done or undone.
    """
    if head.options.get("new_coords") != stated.options.get("new_coords"):
        raw = raw.sigmoid() if head["new_coords"] else raw.logit(_LEAST_CHANCE)
    return decode(head, OPERATIONS[head.kind](head, raw).numpy(), net.shape)
