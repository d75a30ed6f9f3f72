"""What the detection heads compute before their boxes are decoded. Mirrors forward_*_layer.

Each applies a sigmoid or softmax to some of its entries, and keeps its input's layout. ONNX files
are traced from these, so the rules of `operations` hold here too.
"""

import torch
from torch import Tensor

from harness.formats.head_layout import CENTRE, GAUSSIAN_LAYOUT, OBJECTNESS, PLAIN_LAYOUT, SIZE
from harness.formats.layer import Layer
from harness.reference.sizes import sizes_of


def _by_anchor(x: Tensor, anchor_count: int) -> Tensor:
    """Return a head's input as [batch, anchor, entry, cell]."""
    channels, height, width = sizes_of(x)
    return x.reshape(-1, anchor_count, channels // anchor_count, height * width)


def _joined(entries: list[Tensor], like: Tensor) -> Tensor:
    """Join runs of entries from `_by_anchor`, and return them in the shape of `like`."""
    return torch.cat(entries, 2).reshape(-1, *sizes_of(like))


def _scaled(layer: Layer, centre: Tensor) -> Tensor:
    """Apply scale_x_y, which stretches a position about the middle of its cell."""
    scale = float(layer["scale_x_y"])
    return centre if scale == 1 else centre * scale - (scale - 1) / 2


def yolo(layer: Layer, x: Tensor) -> Tensor:
    """Sizes stay raw. With new_coords=1, the layer before has applied the sigmoid to everything."""
    raw = _by_anchor(x, len(layer["mask"]))
    chances = raw if layer["new_coords"] else raw.sigmoid()
    centre = _scaled(layer, chances[:, :, CENTRE])
    size = raw[:, :, SIZE]
    objectness_and_classes = chances[:, :, OBJECTNESS:]
    return _joined([centre, size, objectness_and_classes], x)


def gaussian_yolo(layer: Layer, x: Tensor) -> Tensor:
    """As `yolo`, but each of x, y, width and height is followed by its uncertainty."""
    raw = _by_anchor(x, len(layer["mask"]))
    chances = raw.sigmoid()
    objectness = GAUSSIAN_LAYOUT.objectness.start
    box_entries = range(objectness)[GAUSSIAN_LAYOUT.box]
    entries = []
    for entry in range(objectness):
        only = slice(entry, entry + 1)
        if entry in box_entries[CENTRE]:
            entries.append(_scaled(layer, chances[:, :, only]))
        elif entry in box_entries[SIZE]:
            entries.append(raw[:, :, only])
        else:
            entries.append(chances[:, :, only])
    return _joined([*entries, chances[:, :, objectness:]], x)


def region(layer: Layer, x: Tensor) -> Tensor:
    raw = _by_anchor(x, layer["num"])
    logits = raw[:, :, PLAIN_LAYOUT.classes]
    classes = logits.softmax(2) if layer["softmax"] else logits.sigmoid()
    centre = raw[:, :, CENTRE].sigmoid()
    size = raw[:, :, SIZE]
    objectness = raw[:, :, PLAIN_LAYOUT.objectness].sigmoid()
    return _joined([centre, size, objectness, classes], x)


def detection(layer: Layer, x: Tensor) -> Tensor:
    """YOLOv1's vector starts with every cell's classes, and only those may get a softmax."""
    x = x.flatten(1)
    class_values = layer["side"] ** 2 * layer["classes"]
    if layer["softmax"]:
        classes = x[:, :class_values].reshape(-1, layer["classes"]).softmax(1)
        x = torch.cat([classes.reshape(-1, class_values), x[:, class_values:]], 1)
    return x[:, :, None, None]
