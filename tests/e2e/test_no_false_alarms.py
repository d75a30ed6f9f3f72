"""Correct conversions pass, however awkward their boxes are."""

import cv2
import numpy as np
import pytest

import harness
from harness.sample.model import ShapesYolo
from tests.support.common import CFG, CHECKPOINT, PHOTOS, SCENE, SCENES, passed, saved, state
from tests.support.seeded import seeded


@pytest.mark.parametrize("threads", ["1", "2", "4", "8"])
def test_many_seeds(monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    for seed in range(22):
        model = seeded(ShapesYolo, (3, 192, 192), 100 * int(threads) + seed, entries=8)
        images, threshold = (PHOTOS, SCENES)[seed % 2], (0.5, 0.25, 0.1)[seed % 3]
        passed(harness.check(model=model, cfg=CFG, images=images, threshold=threshold))


def test_a_box_on_the_threshold():
    boxes = [box for image in harness.demo().images for box in image.darknet]
    for box in boxes[:10]:
        passed(harness.demo(threshold=box.score))


def test_ties_everywhere(here):
    """Every cell gives the same score, and neighbouring boxes overlap."""
    tensors = state()
    for head in ("coarse", "fine"):
        tensors[f"{head}.1.weight"].zero_()
        tensors[f"{head}.1.bias"].fill_(1.0)
    result = passed(harness.check(saved(tensors), cfg=CFG, images=SCENE))
    assert result.images[0].candidates_matched == 3 * 2 * (12 * 12 + 24 * 24)


def test_thousands_of_boxes(shared, here):
    page = np.full((608, 608, 3), 255, np.uint8)
    for y in range(20, 608, 22):
        cv2.putText(page, "the quick brown fox jumps over the lazy dog", (5, y), 0, 0.8, 0, 2)
    cv2.imwrite("page.png", page)
    stem = shared / "models/erik-style-text/yolo-fastest-xl-3yolo"
    options = {"images": ["page.png", PHOTOS], "threshold": 0.005}
    result = passed(harness.check(f"{stem}.pth", cfg=f"{stem}.cfg", **options))
    assert result.images[0].candidates_matched > 1000


def test_nothing_found_is_judged_on_the_strongest_candidates(here):
    cv2.imwrite("blank.png", np.full((50, 50), 90, np.uint8))
    result = passed(harness.check(CHECKPOINT, cfg=CFG, images="blank.png"))
    assert result.boxes_matched == 0
    assert "strongest candidates" in result.evidence


def test_no_evidence_is_no_pass(here):
    tensors = state()
    for head in ("coarse", "fine"):
        tensors[f"{head}.1.bias"].view(2, 8)[:, 4:] = -500
    result = harness.check(saved(tensors), cfg=CFG, images=SCENE)
    assert (result.verdict, result.cause) == ("fail", "no-evidence")
