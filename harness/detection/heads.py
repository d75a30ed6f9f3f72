"""Head outputs as boxes. Mirrors get_yolo_detections and its relatives.

The formulas use only what NumPy and torch write alike, so that an ONNX file is traced from them.
"""

from types import ModuleType
from typing import Any

import numpy as np

from harness.detection.detections import Candidates
from harness.formats.decoding import anchors
from harness.formats.head_layout import BOX_ENTRIES, CENTRE, WIDTH, layout_of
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
    layout = layout_of(head)
    box = y[:, :, layout.box]
    scores = y[:, :, layout.objectness] * y[:, :, layout.classes]
    if layout.uncertainties:
        certainty = 1 - y[:, :, layout.uncertainties].mean(2)[:, :, None]
        scores = scores * certainty
    if head.options.get("new_coords"):
        growth = 4 * box[:, :, WIDTH:] * box[:, :, WIDTH:]
    else:
        growth = library.exp(box[:, :, WIDTH:])
    unit = (width, height) if head.kind == "region" else image[:0:-1]
    row_anchors = np.repeat(anchors(head) / unit, height * width, axis=0)
    row_cells = np.tile(cells(height, width).reshape(-1, 2), (count, 1))
    centres_in_cells = box[:, :, CENTRE] + _constant(row_cells, library)
    centres = centres_in_cells / _constant((width, height), library)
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
    flat = output.reshape(-1, boxes_start + BOX_ENTRIES * rows)
    classes = flat[:, :classes_end].reshape(-1, side**2, 1, count)
    confidence = flat[:, classes_end:boxes_start].reshape(-1, side**2, head["num"], 1)
    box = flat[:, boxes_start:].reshape(-1, rows, BOX_ENTRIES)
    row_cells = np.repeat(cells(side, side).reshape(-1, 2), head["num"], axis=0)
    centres = (box[:, :, CENTRE] + _constant(row_cells, library)) / side
    sizes = box[:, :, WIDTH:] * box[:, :, WIDTH:] if head["sqrt"] else box[:, :, WIDTH:]
    return centres, sizes, (confidence * classes).reshape(-1, rows, count)
