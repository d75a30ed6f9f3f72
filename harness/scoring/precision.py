"""Average precision, by pycocotools.

It is called one image at a time, and only a few bytes a box are kept of its answer. Given a whole
data set at once, it holds several dicts for every box.
"""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from harness.datasets.labelled import Truth
from harness.detection.detections import ImageBoxes

OVERLAPS = 10  # COCO's thresholds of IoU, from 0.5 to 0.95
RECALLS = 101  # the points at which it reads a precision-recall curve
_LEAST_OVERLAP = 0.5
_ANY_AREA = [0, float("inf")]
_NO_LIMIT = 2**31  # on an image's boxes, which suppression has already cut
_IMAGE_ID = 1


@dataclass(frozen=True, slots=True)
class Matches:
    """Detections, and at each threshold of IoU whether they found a labelled box."""

    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray  # OVERLAPS × detections
    ignored: np.ndarray  # likewise: those that lie in a crowd
    wanted: np.ndarray  # the class of each labelled box that is not a crowd


def match(found: ImageBoxes, truth: Truth) -> Matches:
    """Match one image's detections to its labelled boxes, in the same pixels and class numbers."""
    hits = np.zeros((OVERLAPS, len(found)), bool)
    ignored = np.zeros_like(hits)
    possible = _possible_hits(found, truth)
    near = truth[np.isin(truth.labels, found.labels[possible])]
    outcomes = _coco_outcomes(found[possible], near) if len(possible) else []
    for outcome in outcomes:
        columns = possible[np.array(outcome["dtIds"], int) - 1]  # its ids count from 1
        hits[:, columns] = outcome["dtMatches"] > 0
        ignored[:, columns] = outcome["dtIgnore"]
    labels = found.labels.astype(np.int32)
    wanted = truth.labels[~truth.crowds]
    return Matches(labels, found.scores.astype(np.float32), hits, ignored, wanted)


def _possible_hits(found: ImageBoxes, truth: Truth) -> np.ndarray:
    """Return the indices of the detections that overlap a labelled box of their class.

    Most do not. They are misses, and leaving them out saves pycocotools the work.
    """
    if not len(found) or not len(truth):
        return np.zeros(0, int)
    overlaps = mask.iou(found.boxes, truth.boxes, truth.crowds.astype(np.uint8))
    is_same_class = found.labels[:, None] == truth.labels
    return np.flatnonzero((is_same_class & (overlaps >= _LEAST_OVERLAP)).any(1))


def _coco_outcomes(found: ImageBoxes, truth: Truth) -> list[dict[str, Any]]:
    """Return pycocotools' record of matches for each class of `truth`."""
    with redirect_stdout(io.StringIO()):  # it prints its progress
        evaluator = _coco_evaluator(
            _annotations(truth.boxes, truth.labels, "iscrowd", truth.crowds),
            _annotations(found.boxes, found.labels, "score", found.scores),
        )
        evaluator.evaluate()
    return evaluator.evalImgs


def _annotations(boxes: np.ndarray, labels: np.ndarray, key: str, values: np.ndarray) -> COCO:
    """Make a COCO data set of one image, in which each box has one of `values` under `key`."""
    rows = zip(boxes.tolist(), labels.tolist(), values.tolist(), strict=True)
    annotations = COCO()
    annotations.dataset = {
        "images": [{"id": _IMAGE_ID}],
        "categories": [{"id": label} for label in set(labels.tolist())],
        "annotations": [
            {
                "id": number,  # from 1, since it takes 0 for "no match"
                "image_id": _IMAGE_ID,
                "category_id": label,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": False,
                key: value,
            }
            for number, (box, label, value) in enumerate(rows, 1)
        ],
    }
    annotations.createIndex()
    return annotations


def _coco_evaluator(truth: COCO | None = None, found: COCO | None = None) -> COCOeval:
    evaluator = COCOeval(truth, found, "bbox")
    evaluator.params.imgIds = [_IMAGE_ID]
    evaluator.params.areaRng = [_ANY_AREA]
    evaluator.params.maxDets = [_NO_LIMIT]
    return evaluator


def _curves(matches: Matches) -> np.ndarray:
    """Return the precision at each threshold of IoU and each recall, with all classes as one."""
    evaluator = _coco_evaluator()
    evaluator.params.iouThrs = evaluator.params.iouThrs[: len(matches.hits)]  # only counted here
    evaluator.params.catIds = [0]
    evaluator._paramsEval = evaluator.params  # which `evaluate` would have left
    evaluator.evalImgs = [
        {
            "dtScores": matches.scores,
            "dtMatches": matches.hits,
            "dtIgnore": matches.ignored,
            "gtIgnore": np.zeros(len(matches.wanted)),
        }
    ]
    with redirect_stdout(io.StringIO()):
        evaluator.accumulate()
    return evaluator.eval["precision"].reshape(-1, RECALLS)


def curves_by_class(images: Sequence[Matches]) -> dict[int, np.ndarray]:
    """Return the precision, as OVERLAPS × RECALLS, of each class that has a labelled box."""
    labels = np.concatenate([image.labels for image in images])
    scores = np.concatenate([image.scores for image in images])
    hits = np.hstack([image.hits for image in images])
    ignored = np.hstack([image.ignored for image in images])
    wanted = np.concatenate([image.wanted for image in images])
    curves = {}
    for label in np.unique(wanted).tolist():
        own = np.flatnonzero(labels == label)
        to_find = wanted[wanted == label]
        # One threshold at a time, since pycocotools makes several arrays of float64 from each.
        by_threshold = []
        for row in range(OVERLAPS):
            own_hits = hits[None, row, own]
            own_ignored = ignored[None, row, own]
            matches = Matches(labels[own], scores[own], own_hits, own_ignored, to_find)
            by_threshold.append(_curves(matches))
        curves[label] = np.vstack(by_threshold)
    return curves


def mean_precisions(curves: dict[int, np.ndarray]) -> tuple[float, float]:
    """Return the mAP at an IoU of 0.5, and its mean over all thresholds."""
    precision = np.array(list(curves.values()))
    return float(precision[:, 0].mean()), float(precision.mean())


def image_precision(image: Matches) -> float | None:
    """Return one image's AP over all thresholds with its classes pooled, or None for background."""
    return float(_curves(image).mean()) if len(image.wanted) else None
