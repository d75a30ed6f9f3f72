"""Head outputs as boxes. Mirrors get_yolo_detections and its relatives.

The formulas use only what NumPy and torch write alike, so that an ONNX file is traced from them.
"""

from types import ModuleType
from typing import Any

import numpy as np

from harness.detection.detections import Candidates
from harness.formats.decoding import anchors
from harness.formats.layer import Layer, Shape

Array = Any  # NumPy's or torch's
Rows = tuple[Array, Array, Array]  # centres, sizes and scores, each as [batch, rows, columns]


@np.errstate(over="ignore", invalid="ignore")
def decode(head: Layer, output: np.ndarray, image: Shape) -> Candidates:
    """Return the candidates in a head's output for one image, whose shape is `image`."""
    centres, sizes, scores = decode_batch(head, output, image, np)
    return Candidates(np.hstack([centres[0], sizes[0]]), scores[0])


def decode_batch(head: Layer, output: Array, image: Shape, library: ModuleType) -> Rows:
    """Decode a head's output for a batch. `library` is numpy or torch, whichever made it."""
    if head.kind == "detection":
        return _decode_grid(head, output, library)
    _, height, width = head.shape
    count = len(head["mask"])
    columns = head.shape[0] // count
    planes = output.reshape(-1, count, columns, height * width)
    y = library.swapaxes(planes, 2, 3).reshape(-1, count * height * width, columns)
    if head.kind == "Gaussian_yolo":  # each of the box's four numbers is followed by its doubt
        box = y[:, :, 0:8:2]
        certainty = 1 - y[:, :, 1:8:2].mean(2)[:, :, None]
        scores = y[:, :, 8:9] * y[:, :, 9:] * certainty
    else:
        box = y[:, :, :4]
        scores = y[:, :, 4:5] * y[:, :, 5:]
    if head.options.get("new_coords"):
        growth = 4 * box[:, :, 2:] * box[:, :, 2:]
    else:
        growth = library.exp(box[:, :, 2:])
    unit = (width, height) if head.kind == "region" else image[:0:-1]
    row_anchors = np.repeat(anchors(head) / unit, height * width, axis=0)
    row_cells = np.tile(cells(height, width).reshape(-1, 2), (count, 1))
    centres = (box[:, :, :2] + _constant(row_cells, library)) / _constant((width, height), library)
    return centres, growth * _constant(row_anchors, library), scores


def cells(height: int, width: int) -> np.ndarray:
    """Return each cell's column and row, as height × width × 2."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)


def _constant(values: Any, library: ModuleType) -> Array:
    return library.asarray(np.array(values, np.float32))


def _decode_grid(head: Layer, output: Array, library: ModuleType) -> Rows:
    """YOLOv1 has every cell's classes, then every box's confidence, and then every box."""
    side = head["side"]
    count = head["classes"]
    rows = side**2 * head["num"]
    classes_end = side**2 * count
    boxes_start = classes_end + rows
    flat = output.reshape(-1, boxes_start + 4 * rows)
    classes = flat[:, :classes_end].reshape(-1, side**2, 1, count)
    confidence = flat[:, classes_end:boxes_start].reshape(-1, side**2, head["num"], 1)
    box = flat[:, boxes_start:].reshape(-1, rows, 4)
    row_cells = np.repeat(cells(side, side).reshape(-1, 2), head["num"], axis=0)
    centres = (box[:, :, :2] + _constant(row_cells, library)) / side
    sizes = box[:, :, 2:] * box[:, :, 2:] if head["sqrt"] else box[:, :, 2:]
    return centres, sizes, (confidence * classes).reshape(-1, rows, count)
