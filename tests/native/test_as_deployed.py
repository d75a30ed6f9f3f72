"""A verdict is about the user's own bytes. Darknet, run by hand on them, is the judge here."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest

import harness
from harness.facts import Fact
from harness.files import sha256
from harness.report.text import text
from tests.support.by_hand import detect_by_hand
from tests.support.common import (
    CFG,
    CHECKPOINT,
    SCENE,
    cfg_file,
    cli,
    converted,
    edited_cfg,
    passed,
    sample,
)
from tests.support.networks import ANCHORS, conv, head
from tests.support.seeded import resized, seeded_checkpoint

SHAPES = ["circle", "square", "square", "triangle"]  # in SCENE
ORIGINAL_STOPS = {
    "batch below subdivisions": ("subdivisions=1", "subdivisions=16", 1, 3),
    "comment after a section": ("[yolo]", "[yolo] # coarse head", 1, 102),
    "byte order mark": ("[net]", "\ufeff[net]", 1, 1),
    "CRLF": ("\n", "\r\n", -1, 1),
}


def checked(cfg, **options):
    return harness.check(CHECKPOINT, cfg=cfg, images=SCENE, **options)


def labels(cfg, weights, **options):
    return sorted(name for name, _ in detect_by_hand(cfg, weights, **options))


@pytest.fixture(params=ORIGINAL_STOPS.values(), ids=ORIGINAL_STOPS)
def untidy(request, here):
    """A cfg that the original cannot load, and the line at fault."""
    old, new, count, line = request.param
    return edited_cfg(old, new, count=count), line


def test_a_fork_that_cannot_load_the_cfg_is_not_claimed(untidy):
    cfg, _ = untidy
    converted()
    assert labels(cfg, "out.weights") == []
    result = checked(cfg)
    assert "pjreddie" not in result.runs_on
    assert result.files["cfg"] == {"path": str(cfg), "sha256": sha256(cfg)}
    assert not re.search("^PASS: ", text(result), re.MULTILINE)


def test_a_named_fork_that_cannot_load_the_cfg_fails_with_the_line(untidy):
    cfg, line = untidy
    result = checked(cfg, target="pjreddie", output="net.weights")
    assert (result.verdict, result.cause) == ("fail", "cfg-text")
    assert result.message.startswith(f"{cfg}, line {line}")
    assert result.fix
    assert not list(Path().glob("net.*"))


def test_a_clean_cfg_is_written_beside_the_weights(untidy):
    cfg, _ = untidy
    before = cfg.read_bytes()
    done = harness.convert(CHECKPOINT, cfg=cfg, output="net.weights")
    assert (done.cfg, cfg.read_bytes()) == (Path("net.deploy.cfg"), before)
    assert "pjreddie" in done.runs_on
    assert labels(done.cfg, done.output) == SHAPES
    passed(checked(done.cfg, weights=done.output, target="pjreddie"))


def test_check_says_which_files_passed(here):
    cfg = edited_cfg("\n", "\r\n", count=-1)
    done = cli("check", CHECKPOINT, "--cfg", cfg, "-o", "net.weights", "--json", "r.json")
    record = json.loads(Path("r.json").read_text())
    assert record["files"]["cfg"] == {"path": "net.deploy.cfg", "sha256": sha256("net.deploy.cfg")}
    assert "pjreddie" in record["runs_on"]
    assert "cfg net.deploy.cfg, weights net.weights" in done.stdout
    assert labels("net.deploy.cfg", "net.weights") == SHAPES
    passed(checked(CFG, output="net.weights"))
    assert not Path("net.deploy.cfg").exists()  # it belonged to the weights that are gone


def test_a_cfg_that_no_fork_loads_fails(here):
    cfg = edited_cfg("\n", "\r", count=-1)
    result = checked(cfg)
    assert (result.cause, result.runs_on) == ("cfg-text", [])
    assert "line 1" in result.message
    cfg.write_text(cfg.read_text())
    passed(checked(cfg))


@pytest.mark.parametrize("line", ["batch=1", "max_crop=448", "mosiac=1"])
def test_keys_that_stop_hanks_darknet(here, line):
    # Without the demo's centred pool, which its default build gets wrong. The statistics miss it.
    plain = CFG.read_text().replace("size=3\nstride=1\n\n", "size=1\nstride=1\n\n")
    Path("plain.cfg").write_text(plain)
    Path("a.cfg").write_text(plain.replace("width=", f"{line}\nwidth=", 1))
    converted()
    options = {"weights": "out.weights", "images": SCENE, "target": "hank", "trust_cfg": True}
    result = harness.check(cfg="a.cfg", **options)
    assert result.cause == "cfg-text"
    assert "a.cfg, line 4" in result.message
    done = harness.adapt("out.weights", cfg="a.cfg", target="hank", output="new")
    assert "hank" in passed(harness.check(cfg=done.cfg, **options)).runs_on


def test_adapt_writes_a_cfg_that_the_original_loads(here):
    cfg = edited_cfg("\n", "\r\n", count=-1)
    done = harness.adapt(CHECKPOINT, cfg=cfg, classes=3, output="new")
    assert labels(done.cfg, done.weights) == SHAPES


def test_a_names_file_with_an_empty_first_line(here):
    converted()
    Path("a.names").write_text("\ncircle\nsquare\ntriangle\n")
    assert labels(CFG, "out.weights", names="a.names") != SHAPES
    result = checked(CFG, names="a.names")
    assert result.cause == "names"
    assert result.message.startswith("a.names, line 1")
    Path("a.names").write_text("circle\nsquare\ntriangle\n")
    assert (
        sorted(box.name for box in passed(checked(CFG, names="a.names")).images[0].darknet)
        == SHAPES
    )


def test_an_export_runs_by_hand_as_it_is(here):
    names = CFG.with_suffix(".names")
    done = harness.export(model=sample(), size=(192, 192), output="net", names=names, images=SCENE)
    assert passed(done).files["cfg"]["sha256"] == sha256(done.cfg)
    assert labels(done.cfg, done.weights, names="net.names") == SHAPES


def test_a_fault_of_the_default_builds_is_not_claimed(here):
    """The demo has a centred stride-1 pool."""
    assert passed(checked(CFG)).runs_on == ["pjreddie", "opencv"]
    result = checked(CFG, target="hank")
    assert (result.cause, result.first_bad_layer) == ("engine", 9)


@pytest.mark.parametrize("size", [(700, 333), (101, 150)])
def test_scores_are_those_of_darknets_own_resize(here, size):
    pixels = cv2.resize(cv2.imread(str(SCENE)), size)
    cv2.imwrite("a.png", pixels)
    np.save("a.npy", pixels[..., ::-1] / 255)  # a picture would be rounded to bytes once fitted
    result = passed(
        harness.check(CHECKPOINT, cfg=CFG, images="a.npy", output="a.weights", threshold=0.05)
    )
    ours = sorted(100 * box.score for box in result.images[0].darknet)
    theirs = detect_by_hand(CFG, "a.weights", image="a.png", threshold=0.05)
    assert ours == pytest.approx(sorted(percent for _, percent in theirs), abs=0.51)
    assert any(10 < percent < 90 for percent in ours)


@pytest.mark.parametrize(
    ("target", "line", "fit"),
    [
        ("pjreddie", "", "letterbox"),
        ("pjreddie", "letter_box=0", "letterbox"),
        ("alexeyab", "", "stretch"),
        ("alexeyab", "letter_box=1", "letterbox"),
        ("hank", "", "stretch"),
    ],
)
def test_images_are_fitted_as_the_deployed_fork_would(here, target, line, fit):
    cfg = cfg_file(f"{line} {conv(4)} {head(21)} [yolo] {ANCHORS}", 32, 32)
    result = passed(harness.check(seeded_checkpoint(cfg, here), cfg=cfg, target=target))
    assert {image.fit.split()[0] for image in result.images} == {fit}
    (claim,) = (claim for claim in result.assumed if claim.fact == "fit")
    assert claim.basis == ("given" if line == "letter_box=1" else "guessed")


def test_every_report_lists_what_was_assumed(here):
    files = {"json": "r.json", "junit": "r.xml", "html": "r.html", "summary": "r.md"}
    result = passed(harness.demo(images=SCENE, **files))
    bases = {
        claim["fact"]: claim["basis"] for claim in json.loads(Path("r.json").read_text())["assumed"]
    }
    assert {"order", "wiring", "activations"}.isdisjoint(bases)
    assert (bases["box-decoding"], bases["class-names"]) == ("given", "given")
    assert "agrees with your model's raw heads" in text(result)
    for report in ("r.xml", "r.html", "r.md"):
        assert "fit (guessed): letterbox" in Path(report).read_text()
    assert {claim.fact for claim in passed(checked(CFG)).assumed} == set(Fact) - {Fact.SCORES}


def test_a_fork_that_would_stretch_what_was_trained_letterboxed(here, shared):
    stem = shared / "models/erik-style-text/yolo-fastest-xl-3yolo"
    cfg = resized(Path(f"{stem}.cfg"), here, 256)
    options = {"cfg": cfg, "images": SCENE, "target": "alexeyab"}
    result = harness.check(f"{stem}.pth", **options)
    assert (result.cause, result.fix[:16]) == ("fit", "Add letter_box=1")
    cfg.write_text(cfg.read_text().replace("[net]", "[net]\nletter_box=1"))
    assert passed(harness.check(f"{stem}.pth", **options)).images[0].fit.startswith("letterbox")
