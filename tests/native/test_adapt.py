"""Adapted models in real darknet."""

import math
import re
import shutil
import subprocess

import numpy as np
import pytest

import harness
from harness.engines import recipe
from harness.engines.settings import read_settings
from tests.support import classifiers
from tests.support.common import (
    ASTRONAUT,
    CFG,
    CHECKPOINT,
    SCENE,
    converted,
    finds_the_three,
    passed,
)
from tests.support.seeded import resized, seeded


def darknet(*arguments):
    command = [recipe.build_native(read_settings({})), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout


def test_three_classes_keep_their_boxes(here, golden):
    keep = ["person", "cat", "cup"]
    names = golden.cfg.with_name("coco.names")
    done = harness.adapt(
        golden.weights, cfg=golden.cfg, names=names, keep_classes=keep, output="three"
    )
    before, after = (passed(harness.check(m.weights, cfg=m.cfg)) for m in (golden, done))
    assert finds_the_three(after)
    for old, new in zip(before.images, after.images, strict=True):
        kept = [box for box in old.darknet if box.name in keep]
        assert [box.name for box in new.darknet] == [box.name for box in kept]
        for a, b in zip(new.darknet, kept, strict=True):
            assert (a.score, *a.box) == pytest.approx((b.score, *b.box), 1e-5, 0.011)


@pytest.mark.parametrize("fill", ["zeros", "normal", "repeat"])
def test_nine_channels(here, golden, fill):
    done = harness.adapt(
        golden.weights,
        cfg=golden.cfg,
        channels=9,
        fill=fill,
        output="nine",
        names=golden.cfg.with_name("coco.names"),
    )
    result = passed(harness.check(done.weights, cfg=done.cfg))
    assert any("always loads three channels" in note for note in result.notes)
    assert fill == "repeat" or finds_the_three(result)


def test_darknet_is_really_fed_the_fourth_channel(here):
    done = harness.adapt(CHECKPOINT, cfg=CFG, channels=4, fill="mean", output="four")
    bands, scores = np.random.default_rng(0).random((4, 192, 192), np.float32), set()
    for gain in (0, 1):
        np.save("x.npy", bands * np.float32([1, 1, 1, gain])[:, None, None])
        result = passed(harness.check(done.weights, cfg=done.cfg, images="x.npy", threshold=1e-6))
        scores.add(result.images[0].darknet[0].score)
    assert len(scores) == 2


def test_a_model_adapted_to_one_channel_still_finds_boxes(here):
    done = harness.adapt(CHECKPOINT, cfg=CFG, channels=1, output="grey")
    assert passed(harness.check(done.weights, cfg=done.cfg, images=SCENE)).boxes_matched


def test_alexnet_as_a_four_channel_feature_extractor(here):
    model = harness.set_input_channels(seeded(classifiers.alexnet), 4, fill="normal")
    harness.drop_classifier(model)
    done = harness.export(model=model, size=(224, 224), channels=4, output="a", images=ASTRONAUT)
    assert passed(done).layers[-1].key == "classifier.4.weight"


@pytest.mark.parametrize("cutoff", [1, 7, 15])
def test_a_backbone_equals_darknet_partial(here, cutoff):
    converted()
    darknet("partial", CFG, "out.weights", "theirs", cutoff)
    ours = harness.adapt("out.weights", cfg=CFG, cutoff=cutoff, output="ours").weights
    assert ours.read_bytes() == (here / "theirs").read_bytes()


@pytest.mark.parametrize("change", [{"keep_classes": [2, 0], "classes": 4}, {"layers": [1, 2, 7]}])
def test_an_adapted_file_trains(here, change):
    cfg = resized(CFG, here, 96)
    cfg.write_text(cfg.read_text().replace("batch=1\n", "batch=4\nmax_batches=3\n", 1))
    done = harness.adapt(CHECKPOINT, cfg=cfg, output="new", **change)
    shutil.copy(SCENE, "a.png")
    (here / "a.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    (here / "train.list").write_text("a.png\n")
    (here / "a.data").write_text("train=train.list\nbackup=.\n")
    log = darknet("detector", "train", "a.data", done.cfg, done.weights)
    losses = [float(loss) for loss in re.findall(r"^\d+: (\S+), ", log, re.MULTILINE)]
    assert len(losses) == 3
    assert all(map(math.isfinite, losses))
