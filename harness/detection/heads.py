"""Head outputs as boxes. Mirrors get_yolo_detections and its relatives."""

import numpy as np

from harness.detection.detections import Candidates
from harness.formats.decoding import anchors
from harness.formats.layer import Layer, Shape


@np.errstate(over="ignore", invalid="ignore")
def decode(head: Layer, output: np.ndarray, image: Shape) -> Candidates:
    if head.kind == "detection":
        return _decode_grid(head, output.ravel())
    _, h, w = head.shape
    y = output.reshape(len(head["mask"]), -1, h, w).transpose(0, 2, 3, 1)
    if head.kind == "Gaussian_yolo":
        certainty = 1 - y[..., 1:8:2].mean(-1, keepdims=True)
        box, scores = y[..., 0:8:2], y[..., 8:9] * y[..., 9:] * certainty
    else:
        box, scores = y[..., :4], y[..., 4:5] * y[..., 5:]
    growth = 4 * box[..., 2:] ** 2 if head.options.get("new_coords") else np.exp(box[..., 2:])
    unit = (w, h) if head.kind == "region" else image[:0:-1]
    size = growth * anchors(head)[:, None, None] / unit
    boxes = np.concatenate([(cells(h, w) + box[..., :2]) / (w, h), size], -1)
    return Candidates(boxes.reshape(-1, 4), scores.reshape(-1, head["classes"]))


def cells(h: int, w: int) -> np.ndarray:
    return np.stack(np.meshgrid(np.arange(w), np.arange(h)), -1)


def _decode_grid(head: Layer, flat: np.ndarray) -> Candidates:
    side, num, count = head["side"], head["num"], head["classes"]
    classes, confidence, box = np.split(flat, [side**2 * count, side**2 * (count + num)])
    box = box.reshape(side, side, num, 4)
    centre = (cells(side, side)[:, :, None] + box[..., :2]) / side
    boxes = np.concatenate([centre, box[..., 2:] ** (2 if head["sqrt"] else 1)], -1)
    scores = confidence.reshape(-1, num, 1) * classes.reshape(-1, 1, count)
    return Candidates(boxes.reshape(-1, 4), scores.reshape(-1, count))
