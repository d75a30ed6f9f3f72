"""Our way of calling the libraries gives what they give when they are called as usual."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from harness.datasets.labelled import Truth
from harness.detection.detections import Detections, ImageBoxes
from harness.detection.suppression import KEPT, suppress, survivors
from harness.scoring.precision import curves_by_class, match, mean_precisions
from harness.scoring.significance import FALSE_ALARMS, is_clearly_better

CLASSES = 5


def random_image(rng):
    count = rng.integers(0, 6)
    truth = Truth(
        rng.uniform(10, 100, (count, 4)),
        rng.integers(0, CLASSES - 1, count),
        rng.random(count) < 0.2,
    )
    near = rng.integers(0, count, rng.integers(0, 12)) if count else np.zeros(0, int)
    strays = rng.integers(0, 4)
    boxes = truth.boxes[near] * rng.uniform(0.85, 1.15, (len(near), 4))
    boxes = np.vstack([boxes, rng.uniform(10, 100, (strays, 4))])
    labels = np.concatenate([truth.labels[near], rng.integers(0, CLASSES, strays)])
    return ImageBoxes(boxes, labels, rng.random(len(labels)).round(2), (200, 200)), truth


def as_records(images, key):
    return [
        {"image_id": number, "category_id": int(label), "bbox": box.tolist(), key: value.item()}
        for number, image in enumerate(images)
        for box, label, value in zip(
            image.boxes, image.labels, image.scores if key == "score" else image.crowds, strict=True
        )
    ]


@pytest.mark.parametrize("seed", range(3))
def test_image_by_image_equals_pycocotools_on_the_whole_set_with_crowds_and_ties(seed):
    rng = np.random.default_rng(seed)
    found, truths = zip(*(random_image(rng) for _ in range(40)), strict=True)
    annotations = as_records(truths, "iscrowd")
    labels = COCO()
    labels.dataset = {
        "images": [{"id": number} for number in range(len(truths))],
        "categories": [{"id": number} for number in range(CLASSES)],
        "annotations": [each | {"id": n, "area": 1} for n, each in enumerate(annotations, 1)],
    }
    labels.createIndex()
    whole = COCOeval(labels, labels.loadRes(as_records(found, "score")), "bbox")
    whole.evaluate()
    whole.accumulate()
    whole.summarize()

    map50, overall = mean_precisions(curves_by_class(list(map(match, found, truths))))
    assert 0.1 < map50 < 0.9
    assert (overall, map50) == pytest.approx(whole.stats[:2].tolist(), abs=1e-12)


@pytest.mark.parametrize("most", [1, 20, 1000])
def test_the_quick_suppression_keeps_the_best_of_what_darknets_keeps(most):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(-0.1, 0.3, (600, 2)), rng.uniform(0.3, 0.6, (600, 2))])
    candidates = Detections(boxes, rng.integers(0, 3, 600), rng.random(600))
    kept = candidates.scores[suppress(candidates, 0) == KEPT]
    assert survivors(candidates, 0.45, most).scores.tolist() == sorted(kept, reverse=True)[:most]


def test_noise_is_seldom_clearly_better_and_a_real_gain_is():
    rng = np.random.default_rng(0)
    trials = [rng.random((2, 60)) for _ in range(150)]
    assert np.mean([is_clearly_better(a, b, 1) for a, b in trials]) <= 2 * FALSE_ALARMS
    scores = trials[0][0]
    assert is_clearly_better(scores * 1.2, scores, 8)
    assert not is_clearly_better(scores * 1.01, scores, 8)
    assert not is_clearly_better(scores[:8] * 2, scores[:8], 8)
