"""List the other values that an assumed fact could have, so that labels can score each one.

Each alternative is another way of running the same weights, such as with red and blue swapped.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import torch
from torch import Tensor

from harness.causes import Cause
from harness.facts import Fact
from harness.formats.cfg import format_value
from harness.formats.decoding import V5_SCALE, is_assembled
from harness.formats.layer import COLOUR_CHANNELS, Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, Params
from harness.images import LETTERBOX, STRETCH
from harness.reference.module import Darknet
from harness.sources.statistics.common_scalings import IMAGENET_MEAN, IMAGENET_STD

_ULTRALYTICS_EPS = 1e-3  # TensorFlow's too
_MOST_HEADS_TO_PERMUTE = 3  # four have 23 other orders, so there only the reverse is tried
# As new_coords and scale_x_y: YOLOv3's formulas, YOLOv5's, and each with the other's centres.
_DECODINGS = ((False, 1.0), (True, V5_SCALE), (False, V5_SCALE), (True, 1.0))
_CONVERT_AGAIN = "Convert the checkpoint with {}. `convert` makes one of a .weights file."


@dataclass(frozen=True)
class Body:
    """All that comes before the heads. Ways that share one are run once."""

    module: Darknet
    fit: str
    prepare: Callable[[Tensor], Tensor] = lambda image: image


@dataclass(frozen=True)
class Way:
    """One way of running the weights: the layers up to the heads, and the heads that decode."""

    body: Body
    heads: Sequence[Layer]


@dataclass(frozen=True)
class Alternative:
    """Another value for one fact, and what to tell the user if it scores clearly better."""

    fact: Fact
    cause: Cause
    layer: int | None
    title: str  # follows "with"
    fix: str
    way: Way


def alternatives(net: Network, params: Mapping[int, Params], stated: Way) -> Iterator[Alternative]:
    """Yield each way that differs in one fact from the `stated` one, and suits this network."""
    if net.shape[0] == COLOUR_CHANNELS:
        yield from _other_inputs(stated)
    if any(each.normalised for each in params.values()):
        yield _other_epsilon(net, params, stated)
    yield _other_fit(stated)
    if all(head.kind == "yolo" and not is_assembled(net, head) for head in net.heads):
        yield from _other_masks(stated)
        yield from _other_decodings(net, stated)


def _other_inputs(stated: Way) -> Iterator[Alternative]:
    """Yield the usual other inputs of a colour model: BGR, and ImageNet's normalisation."""

    def prepared(prepare: Callable[[Tensor], Tensor]) -> Way:
        return replace(stated, body=replace(stated.body, prepare=prepare))

    yield Alternative(
        Fact.INPUT_SCALING,
        Cause.RGB_BGR,
        0,
        "red and blue swapped",
        _CONVERT_AGAIN.format("--bgr, or without it if you passed it"),
        prepared(lambda image: image.flip(1)),
    )
    mean = torch.tensor(IMAGENET_MEAN).view(-1, 1, 1)
    std = torch.tensor(IMAGENET_STD).view(-1, 1, 1)
    yield Alternative(
        Fact.INPUT_SCALING,
        Cause.NORMALISATION,
        0,
        "ImageNet's normalisation",
        _CONVERT_AGAIN.format(
            f"--mean {format_value(IMAGENET_MEAN)} --std {format_value(IMAGENET_STD)}"
        ),
        prepared(lambda image: (image - mean) / std),
    )


def _other_epsilon(net: Network, params: Mapping[int, Params], stated: Way) -> Alternative:
    """Return ultralytics' epsilon as the alternative, or darknet's if the model has about that."""
    first = min(index for index, each in params.items() if each.normalised)
    has_large_eps = params[first].eps >= _ULTRALYTICS_EPS / 2
    eps = DARKNET_EPS if has_large_eps else _ULTRALYTICS_EPS
    module = Darknet(net, {index: replace(each, eps=eps) for index, each in params.items()})
    way = replace(stated, body=replace(stated.body, module=module))
    fix = _CONVERT_AGAIN.format(f"--bn-eps {eps:g}")
    return Alternative(Fact.EPSILON, Cause.BN_EPS, first, f"an epsilon of {eps:g}", fix, way)


def _other_fit(stated: Way) -> Alternative:
    """Return stretching as the alternative to letterboxing, and letterboxing to any other fit."""
    if stated.body.fit == LETTERBOX:
        fit = STRETCH
        title = "stretched images"
        fix = "Set letter_box=0 in [net], for a newer fork. "
    else:
        fit = LETTERBOX
        title = "letterboxed images"
        fix = "Set letter_box=1 in [net]. "
    fix += f"If your own code fits the images, make it {fit} them and pass --fit {fit}."
    way = replace(stated, body=replace(stated.body, fit=fit))
    return Alternative(Fact.FIT, Cause.FIT, None, title, fix, way)


def _other_masks(stated: Way) -> Iterator[Alternative]:
    """Yield each other way of handing the cfg's masks to its heads."""
    heads = stated.heads
    masks = tuple(tuple(head["mask"]) for head in heads)
    orders = list(permutations(masks)) if len(heads) <= _MOST_HEADS_TO_PERMUTE else [masks[::-1]]
    for order in dict.fromkeys(orders):
        assigned = list(zip(heads, order, strict=True))
        changed = [(head, new) for head, new in assigned if new != tuple(head["mask"])]
        if not changed or not all(_can_take(head, new) for head, new in changed):
            continue
        others = [head.with_options(mask=new) for head, new in assigned]
        edits = [f"mask={format_value(new)} at line {head.line('mask')}" for head, new in changed]
        first_changed, _ = changed[0]
        yield Alternative(
            Fact.MASKS,
            Cause.ANCHORS,
            first_changed.index,
            f"the masks {'/'.join(map(format_value, order))}",
            f"Set {', '.join(edits)} of the cfg. The weights are not at fault.",
            replace(stated, heads=others),
        )


def _can_take(head: Layer, mask: tuple[int, ...]) -> bool:
    """Whether the mask has the head's length, and picks only anchors that the head lists."""
    return len(mask) == len(head["mask"]) and max(mask) < len(head["anchors"]) // 2


def _other_decodings(net: Network, stated: Way) -> Iterator[Alternative]:
    """Yield the usual decodings that the cfg does not have."""
    first = stated.heads[0]
    stated_new_coords = bool(first["new_coords"])
    stated_scale = round(first["scale_x_y"])  # labels cannot tell YOLOv4's 1.05 from 1
    for new_coords, scale in _DECODINGS:
        if new_coords == stated_new_coords and scale == stated_scale:
            continue
        title = f"new_coords={int(new_coords)} and scale_x_y={scale:g}"
        fix = f"Set {title} in each [yolo]"
        if new_coords != stated_new_coords:
            activation = "logistic" if new_coords else "linear"
            fix += f", and activation={activation} in the layer before each"
        heads = [
            head.with_options(new_coords=int(new_coords), scale_x_y=scale) for head in net.heads
        ]
        way = replace(stated, heads=heads)
        yield Alternative(Fact.DECODING, Cause.BOX_DECODING, first.index, title, f"{fix}.", way)
