"""Labels as the judge of what both sides assume, other sizes, and scores from real darknet."""

import re
import shutil
from pathlib import Path

import pytest

import harness
from harness.files import sha256
from harness.formats.network import read_network
from tests.support.common import CFG, CHECKPOINT, SCENE, passed, saved
from tests.support.labelled import write_scenes


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("labelled") / "set", 16)


def bases(result):
    return {claim.fact: claim.basis for claim in result.facts}


def follow(fix, cfg):
    """Set the masks that the advice names."""
    lines = Path(cfg).read_text().split("\n")
    for mask, line in re.findall(r"(mask=[\d,]+) at line (\d+)", fix):
        lines[int(line) - 1] = mask
    Path(cfg).write_text("\n".join(lines))


def test_swapped_masks_pass_until_labels_are_given(here, scenes):
    cfg = Path("swapped.cfg")
    swap = {"mask=2,3": "mask=0,1", "mask=0,1": "mask=2,3"}
    cfg.write_text(re.sub(r"mask=\d,\d", lambda found: swap[found[0]], CFG.read_text()))
    assert bases(passed(harness.check(CHECKPOINT, cfg=cfg, images=SCENE)))["masks"] == "given"
    options = {"cfg": cfg, "labels": scenes / "labels", "output": "out.weights"}
    result = harness.check(CHECKPOINT, **options)
    assert (result.cause, result.runs_on) == ("anchors", [])
    assert not Path("out.weights").exists()
    follow(result.fix, cfg)
    found = bases(passed(harness.check(CHECKPOINT, **options)))
    assert found["masks"] == "labels"
    assert found["input-scaling"] == "guessed"  # the shapes come in every colour


def test_labels_of_other_images_are_no_pass(here, scenes):
    shutil.copytree(scenes, "set")
    for file in Path("set/labels").iterdir():
        file.write_text("0 0.01 0.01 0.01 0.01\n")
    assert harness.check(CHECKPOINT, cfg=CFG, labels="set/labels").cause == "no-evidence"


def test_another_size_is_checked_and_kept_without_touching_the_cfg(here):
    cfg = Path(shutil.copy(CFG, "model.cfg"))
    result = passed(harness.check(CHECKPOINT, cfg=cfg, size=(256, 128), images=SCENE))
    assert result.images[0].fit.startswith("letterbox to 128×128 at (64, 0)")
    assert result.files["cfg"]["path"] == "model.cfg (with width=256, height=128)"
    for width in (256, 224):
        options = {"size": (width, 128), "images": SCENE, "output": "model.weights"}
        kept = passed(harness.check(CHECKPOINT, cfg=cfg, **options)).files["cfg"]
        assert kept == {"path": "model.deploy.cfg", "sha256": sha256("model.deploy.cfg")}
        assert read_network("model.deploy.cfg").shape == (3, 128, width)
    assert cfg.read_bytes() == CFG.read_bytes()


def test_darknet_scores_as_the_checkpoint_does_over_several_jobs(here, scenes, monkeypatch):
    monkeypatch.setattr("harness.inference.in_darknet._VALUES_A_JOB", 6 * 3 * 192 * 192)
    harness.convert(CHECKPOINT, cfg=CFG, output="out.weights")
    result = harness.evaluate("out.weights", cfg=CFG, against=CHECKPOINT, images=scenes)
    assert "the original darknet" in result.method.computed_by
    assert result.map50 > 0.9
    assert result.map == pytest.approx(result.against.map, abs=1e-4)


@pytest.mark.slow
def test_yolo_fastest_passes_and_fails_with_swapped_masks(here, golden, shared):
    labels = shared / "coco64/labels"
    found = bases(passed(harness.check(golden.weights, cfg=golden.cfg, labels=labels)))
    assert (found["input-scaling"], found["masks"]) == ("labels", "labels")

    swap = {"3,4,5": "0,1,2", "0,1,2": "3,4,5"}
    text = re.sub(r"(?<=mask = )[\d,]+", lambda found: swap[found[0]], golden.cfg.read_text())
    Path("swapped.cfg").write_text(text)
    assert harness.check(golden.weights, cfg="swapped.cfg", labels=labels).cause == "anchors"


@pytest.mark.slow
def test_yolo_fastest_for_bgr_fails_until_it_is_converted_as_such(here, golden, shared):
    labels = shared / "coco64/labels"
    tensors = harness.load(golden.cfg, golden.weights).state_dict()
    tensors["layers.0.conv.weight"] = tensors["layers.0.conv.weight"].flip(1)
    harness.convert(saved(tensors), cfg=golden.cfg, output="bgr.weights", trust_cfg=True)
    result = harness.check("bgr.weights", cfg=golden.cfg, labels=labels)
    assert (result.cause, result.message[:10]) == ("rgb-bgr", "The labels")
    harness.convert("bgr.weights", cfg=golden.cfg, output="back.pth")
    passed(harness.check("back.pth", cfg=golden.cfg, labels=labels, bgr=True))
