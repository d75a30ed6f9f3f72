"""Other values that an assumed fact could have, each as a way of running the same weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import torch
from torch import Tensor

from harness.causes import Cause
from harness.facts import Fact
from harness.formats.cfg import spell
from harness.formats.decoding import is_assembled
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, Params
from harness.images import LETTERBOX, STRETCH
from harness.reference.module import Darknet

_COLOUR = 3
_ULTRALYTICS_EPS = 1e-3  # TensorFlow's too
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_MOST_HEADS_TO_PERMUTE = 3
_V5_SCALE = 2.0  # YOLOv5's scale_x_y
_CONVERT_AGAIN = "Convert the checkpoint with {}. `convert` makes one of a .weights file."


@dataclass(frozen=True)
class Body:
    """All that comes before the heads. Ways that share one are run once."""

    module: Darknet
    fit: str
    prepare: Callable[[Tensor], Tensor] = lambda image: image


@dataclass(frozen=True)
class Way:
    body: Body
    heads: Sequence[Layer]


@dataclass(frozen=True)
class Alternative:
    fact: Fact
    cause: Cause
    layer: int | None
    title: str  # follows "with"
    fix: str
    way: Way


def alternatives(net: Network, params: Mapping[int, Params], stated: Way) -> Iterator[Alternative]:
    if net.shape[0] == _COLOUR:
        yield from _inputs(stated)
    if any(each.normalised for each in params.values()):
        yield _epsilon(net, params, stated)
    yield _fit(stated)
    if all(head.kind == "yolo" and not is_assembled(net, head) for head in net.heads):
        yield from _masks(stated)
        yield from _decodings(net, stated)


def _inputs(stated: Way) -> Iterator[Alternative]:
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
    mean = torch.tensor(_IMAGENET_MEAN).view(-1, 1, 1)
    std = torch.tensor(_IMAGENET_STD).view(-1, 1, 1)
    yield Alternative(
        Fact.INPUT_SCALING,
        Cause.NORMALISATION,
        0,
        "ImageNet's normalisation",
        _CONVERT_AGAIN.format(f"--mean {spell(_IMAGENET_MEAN)} --std {spell(_IMAGENET_STD)}"),
        prepared(lambda image: (image - mean) / std),
    )


def _epsilon(net: Network, params: Mapping[int, Params], stated: Way) -> Alternative:
    first = min(index for index, each in params.items() if each.normalised)
    eps = DARKNET_EPS if params[first].eps >= _ULTRALYTICS_EPS / 2 else _ULTRALYTICS_EPS
    module = Darknet(net, {index: replace(each, eps=eps) for index, each in params.items()})
    way = replace(stated, body=replace(stated.body, module=module))
    fix = _CONVERT_AGAIN.format(f"--bn-eps {eps:g}")
    return Alternative(Fact.EPSILON, Cause.BN_EPS, first, f"an epsilon of {eps:g}", fix, way)


def _fit(stated: Way) -> Alternative:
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


def _masks(stated: Way) -> Iterator[Alternative]:
    heads = stated.heads
    masks = tuple(tuple(head["mask"]) for head in heads)
    orders = list(permutations(masks)) if len(heads) <= _MOST_HEADS_TO_PERMUTE else [masks[::-1]]
    for order in dict.fromkeys(orders):
        changed = [
            (head, new) for head, new in zip(heads, order, strict=True) if _is_new(head, new)
        ]
        if not changed or not all(_can_take(head, new) for head, new in changed):
            continue
        others = [_with(head, mask=new) for head, new in zip(heads, order, strict=True)]
        edits = [f"mask={spell(new)} at line {head.line('mask')}" for head, new in changed]
        yield Alternative(
            Fact.MASKS,
            Cause.ANCHORS,
            changed[0][0].index,
            f"the masks {'/'.join(map(spell, order))}",
            f"Set {', '.join(edits)} of the cfg. The weights are not at fault.",
            replace(stated, heads=others),
        )


def _is_new(head: Layer, mask: tuple[int, ...]) -> bool:
    return mask != tuple(head["mask"])


def _can_take(head: Layer, mask: tuple[int, ...]) -> bool:
    return len(mask) == len(head["mask"]) and max(mask) < len(head["anchors"]) // 2


def _decodings(net: Network, stated: Way) -> Iterator[Alternative]:
    """YOLOv3's formulas, YOLOv5's, and each with the other's centres."""
    first = stated.heads[0]
    own = bool(first["new_coords"]), first["scale_x_y"]
    for new_coords, scale in ((False, 1.0), (True, _V5_SCALE), (False, _V5_SCALE), (True, 1.0)):
        # A scale such as YOLOv4's 1.05 is too close to 1 for labels to tell.
        if new_coords == own[0] and round(own[1]) == scale:
            continue
        title = f"new_coords={int(new_coords)} and scale_x_y={scale:g}"
        fix = f"Set {title} in each [yolo]"
        if new_coords != own[0]:
            activation = "logistic" if new_coords else "linear"
            fix += f", and activation={activation} in the layer before each"
        heads = [_with(head, new_coords=int(new_coords), scale_x_y=scale) for head in net.heads]
        way = replace(stated, heads=heads)
        yield Alternative(Fact.DECODING, Cause.BOX_DECODING, first.index, title, f"{fix}.", way)


def _with(head: Layer, **options: object) -> Layer:
    return replace(head, options=head.options | options)
