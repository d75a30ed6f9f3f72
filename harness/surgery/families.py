"""Detectors whose heads are known by their classes, since data flow cannot find them.

Their box and class branches look alike, and their training code needs targets to run.
No library is imported here.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from harness.errors import BadInput
from harness.formats import shapes
from harness.reference.module import Darknet
from harness.reference.read_back import fitted_network, kernel_of
from harness.surgery.heads import Head, Heads, width_of

_BOX = 4  # Faster R-CNN regresses a box for each class


def is_a(part: nn.Module, package: str, *names: str) -> bool:
    """Whether it is of one of these classes of that package, or of a subclass."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == package
        for kind in type(part).__mro__
    )


def is_torchvision_detector(part: nn.Module) -> bool:
    return is_a(part, "torchvision", "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD")


def known_heads(module: nn.Module) -> Heads | None:
    paths = {part: path for path, part in module.named_modules()}
    found = [
        heads
        for part in paths
        for read in (_torchvision, _ultralytics, _loaded)
        if (heads := read(part, paths))
    ]
    if len(found) > 1:
        raise BadInput(f"Expected one detector in the model, found {len(found)}. Pass each alone.")
    return found[0] if found else None


def _last_layer(branch: nn.Module) -> nn.Module:
    return [part for part in branch.modules() if width_of(part)][-1]


def _torchvision(part: Any, paths: dict[nn.Module, str]) -> Heads | None:
    if is_a(part, "torchvision", "RoIHeads"):
        return _region_heads(part, paths)
    if is_a(part, "torchvision", "RetinaNetClassificationHead", "FCOSClassificationHead"):
        head = Head(paths[part.cls_logits], part.num_anchors, is_quiet=True)
        return Heads(width_of(part.cls_logits) // part.num_anchors, [head], is_detector=True)
    if is_a(part, "torchvision", "SSDClassificationHead", "SSDLiteClassificationHead"):
        heads = [
            Head(paths[layer], width_of(layer) // part.num_columns, is_quiet=True)
            for layer in map(_last_layer, part.module_list)
        ]
        return Heads(part.num_columns, heads, is_detector=True, has_background=True)
    return None


def _region_heads(part: Any, paths: dict[nn.Module, str]) -> Heads:
    predictor = part.box_predictor
    if not is_a(predictor, "torchvision", "FastRCNNPredictor"):
        raise BadInput(
            f"{paths[predictor]}: expected torchvision's FastRCNNPredictor, found "
            f"{type(predictor).__name__}. Build a new one of that class for the new classes."
        )
    heads = [
        Head(paths[predictor.cls_score], is_quiet=True),
        Head(paths[predictor.bbox_pred], per_class=_BOX),
    ]
    if part.mask_predictor is not None:
        heads.append(Head(paths[_last_layer(part.mask_predictor)]))
    return Heads(width_of(predictor.cls_score), heads, is_detector=True, has_background=True)


def _ultralytics(part: Any, paths: dict[nn.Module, str]) -> Heads | None:
    if is_a(part, "ultralytics", "WorldDetect", "YOLOEDetect"):
        raise BadInput(
            f"{paths[part]}: this model takes its classes from text, and has no filters for them. "
            "Call its own set_classes with their names."
        )
    if is_a(part, "ultralytics", "Detect"):
        heads = [
            Head(paths[_last_layer(branch)], is_quiet=True) for branch in _class_branches(part)
        ]
        semantic = getattr(getattr(part, "proto", None), "semseg", None)  # YOLO26 trains with it
        if semantic is not None:
            heads.append(Head(paths[_last_layer(semantic)]))
        return Heads(part.nc, heads, is_detector=True)
    if is_a(part, "ultralytics", "RTDETRDecoder"):
        scores = [part.enc_score_head, *part.dec_score_head]
        heads = [Head(paths[layer], is_quiet=True) for layer in scores]
        return Heads(part.nc, [*heads, Head(paths[part.denoising_class_embed])], is_detector=True)
    return None


def _class_branches(detect: nn.Module) -> Iterator[nn.Module]:
    """A fused model has lost one of the two sets, and older ones have only the first."""
    for name in ("cv3", "one2one_cv3"):
        yield from getattr(detect, name, None) or ()


def _loaded(part: Any, paths: dict[nn.Module, str]) -> Heads | None:
    if not isinstance(part, Darknet) or not part.net.heads:
        return None
    net = fitted_network(part)
    heads = []
    for head in net.heads:
        feeder = part.layers[head.sources[0]]
        kernel = kernel_of(feeder)
        head.require(
            "mask" in head.options and kernel is not None and getattr(feeder, "bn", None) is None,
            "",
            "classes can change only in an anchor head after a plain convolution.",
        )
        head.require(head["classes"] == net.classes, "classes", f"expected classes={net.classes}.")
        assert kernel is not None
        box_entries = shapes.entries(head) - net.classes
        heads.append(Head(paths[kernel], len(head["mask"]), box_entries, is_quiet=True))
    return Heads(net.classes, heads, is_detector=True)
