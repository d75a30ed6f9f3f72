"""Scores from OpenCV 4, and the decodings that only the newer forks have."""

import pytest

import harness
from tests.support.common import CFG, CHECKPOINT, NEWER_ENGINE, edited_cfg
from tests.support.labelled import write_scenes


@pytest.fixture
def scenes(here):
    harness.convert(CHECKPOINT, cfg=CFG, output="out.weights")
    return write_scenes("set", 16)


def test_opencv_is_the_default_and_scores_as_the_checkpoint_does(scenes, monkeypatch):
    monkeypatch.delenv("DARKNET_HARNESS_ENGINE", raising=False)
    monkeypatch.delenv("DARKNET_HARNESS_DARKNET", raising=False)
    result = harness.evaluate("out.weights", cfg=CFG, against=CHECKPOINT, images=scenes)
    assert result.method.computed_by.startswith("OpenCV 4")
    assert result.map50 > 0.9
    assert result.map == pytest.approx(result.against.map, abs=1e-4)


def test_labels_name_the_formulas_that_the_model_was_trained_with(scenes):
    cfg = edited_cfg("num=4", "num=4\nscale_x_y=2", count=2)
    result = harness.check("out.weights", cfg=cfg, labels="set/labels", **NEWER_ENGINE)
    assert result.cause == "box-decoding"
    assert "new_coords=0 and scale_x_y=1" in result.fix
    cfg = edited_cfg("num=4", "num=4\nnew_coords=0\nscale_x_y=1", count=2)
    assert harness.check("out.weights", cfg=cfg, labels="set/labels", **NEWER_ENGINE)
