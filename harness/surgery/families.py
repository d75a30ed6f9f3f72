"""Detectors whose heads are known by their classes, since data flow cannot find them.

Their box and class branches look alike, and their training code needs targets to run.
No library is imported here.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from harness.errors import BadInput
from harness.formats.head_layout import BOX_ENTRIES, layout_of
from harness.reference.module import Darknet
from harness.reference.read_back import kernel_of, matching_network
from harness.surgery.class_channels import require_no_other_reader
from harness.surgery.heads import Head, Heads, width_of
from harness.surgery.network import require_changeable_head


def is_a(part: nn.Module, package: str, *names: str) -> bool:
    """Whether it is of one of these classes of that package, or of a subclass."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == package
        for kind in type(part).__mro__
    )


def is_torchvision_detector(part: nn.Module) -> bool:
    return is_a(part, "torchvision", "GeneralizedRCNN", "RetinaNet", "FCOS", "SSD")


def known_heads(module: nn.Module) -> Heads | None:
    """Return the heads of the one known detector in the model, or None if it has none."""
    paths = {part: path for path, part in module.named_modules()}
    found = []
    for part in paths:
        for read in (_torchvision_heads, _ultralytics_heads, _darknet_heads):
            if heads := read(part, paths):
                found.append(heads)
    if len(found) > 1:
        raise BadInput(f"Expected one detector in the model, found {len(found)}. Pass each alone.")
    return found[0] if found else None


def _last_layer(branch: nn.Module) -> nn.Module:
    return [part for part in branch.modules() if width_of(part)][-1]


def _torchvision_heads(part: Any, paths: dict[nn.Module, str]) -> Heads | None:
    """Return the layers to change, if `part` is the head of one of torchvision's detectors."""
    if is_a(part, "torchvision", "RoIHeads"):
        return _rcnn_heads(part, paths)
    if is_a(part, "torchvision", "RetinaNetClassificationHead", "FCOSClassificationHead"):
        head = Head(paths[part.cls_logits], part.num_anchors, scores_boxes=True)
        return Heads(width_of(part.cls_logits) // part.num_anchors, [head], is_detector=True)
    if is_a(part, "torchvision", "SSDClassificationHead", "SSDLiteClassificationHead"):
        heads = [
            Head(paths[layer], width_of(layer) // part.num_columns, scores_boxes=True)
            for layer in map(_last_layer, part.module_list)
        ]
        return Heads(part.num_columns, heads, is_detector=True, has_background=True)
    return None


def _rcnn_heads(part: Any, paths: dict[nn.Module, str]) -> Heads:
    """Return an R-CNN's layers to change. It has a score, a box and any mask for each class."""
    predictor = part.box_predictor
    if not is_a(predictor, "torchvision", "FastRCNNPredictor"):
        raise BadInput(
            f"{paths[predictor]}: expected torchvision's FastRCNNPredictor, found "
            f"{type(predictor).__name__}. Build a new one of that class for the new classes."
        )
    heads = [
        Head(paths[predictor.cls_score], scores_boxes=True),
        Head(paths[predictor.bbox_pred], per_class=BOX_ENTRIES),
    ]
    if part.mask_predictor is not None:
        heads.append(Head(paths[_last_layer(part.mask_predictor)]))
    return Heads(width_of(predictor.cls_score), heads, is_detector=True, has_background=True)


def _ultralytics_heads(part: Any, paths: dict[nn.Module, str]) -> Heads | None:
    """Return the layers to change, if `part` is the head of one of ultralytics' detectors."""
    if is_a(part, "ultralytics", "WorldDetect", "YOLOEDetect"):
        raise BadInput(
            f"{paths[part]}: this model takes its classes from text, and has no filters for them. "
            "Call its own set_classes with their names."
        )
    if is_a(part, "ultralytics", "Detect"):
        heads = [
            Head(paths[_last_layer(branch)], scores_boxes=True) for branch in _class_branches(part)
        ]
        semantic = getattr(getattr(part, "proto", None), "semseg", None)  # YOLO26 trains with it
        if semantic is not None:
            heads.append(Head(paths[_last_layer(semantic)]))
        return Heads(part.nc, heads, is_detector=True)
    if is_a(part, "ultralytics", "RTDETRDecoder"):
        scores = [part.enc_score_head, *part.dec_score_head]
        heads = [Head(paths[layer], scores_boxes=True) for layer in scores]
        return Heads(part.nc, [*heads, Head(paths[part.denoising_class_embed])], is_detector=True)
    return None


def _class_branches(detect: nn.Module) -> Iterator[nn.Module]:
    """Yield the branches that score classes, from both sets of a head that trains with two.

    A fused model has lost one of the sets, and older ones have only the first.
    """
    for name in ("cv3", "one2one_cv3"):
        yield from getattr(detect, name, None) or ()


def _darknet_heads(part: Any, paths: dict[nn.Module, str]) -> Heads | None:
    """Return the layers to change, if `part` is a detector from `load`."""
    if not isinstance(part, Darknet) or not part.net.heads:
        return None
    net = matching_network(part)
    heads = []
    for head in net.heads:
        feeder = part.layers[head.input_indices[0]]
        kernel = kernel_of(feeder)
        is_plain = kernel is not None and getattr(feeder, "bn", None) is None
        require_changeable_head(net, head, is_plain)
        assert kernel is not None
        box_entries = layout_of(head).first_class
        heads.append(Head(paths[kernel], len(head["mask"]), box_entries, scores_boxes=True))
    feeders = [net.layers[head.input_indices[0]] for head in net.heads]
    require_no_other_reader(net, [*feeders, *net.heads], "Keep the classes as they are.")
    return Heads(net.classes, heads, is_detector=True)
