"""On the demo's detector, whose scenes have known boxes. Nothing here may need a compiler."""

import json
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import harness
from harness.errors import BadInput
from harness.images import decode
from harness.report import boxes, scores
from tests.support.common import CFG, CHECKPOINT, SCENE, cli, edited_cfg
from tests.support.labelled import SHAPES, write_coco, write_scenes

HOSTILE = ["<script>alert(1)</script>", "\x1b[2J", "{{ 7 * 7 }}"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_scenes(tmp_path_factory.mktemp("files") / "set", 8)
    for file in (CFG, CFG.with_suffix(".names")):
        shutil.copy(file, folder)
    harness.convert(CHECKPOINT, cfg=CFG, output=folder / "shapes.weights")
    harness.convert(CHECKPOINT, cfg=CFG, output=folder / "shapes.onnx", validate=False)
    return folder


@pytest.fixture
def weights(files, here, monkeypatch):
    monkeypatch.delenv("DARKNET_HARNESS_ENGINE", raising=False)
    monkeypatch.delenv("DARKNET_HARNESS_DARKNET", raising=False)
    monkeypatch.setenv("PATH", "")
    return files / "shapes.weights"


def rows(image):
    return np.array([[box.label, box.score, *box.box] for box in image.boxes])


def test_every_kind_of_file_gets_the_same_high_score(weights, files, monkeypatch):
    result = harness.evaluate(weights, images=files)
    assert result.map50 > 0.9
    assert [each.name for each in result.classes] == SHAPES
    others = [
        harness.evaluate(files / "shapes.onnx", images=files),
        harness.evaluate(CHECKPOINT, images=files),
        harness.evaluate(
            CHECKPOINT, cfg=CFG, model="harness.sample.model:ShapesYolo", images=files
        ),
    ]
    monkeypatch.setattr("harness.api.evaluate.LONG_RUN", 8)
    others.append(harness.evaluate(weights, images=files))
    assert len({other.method.computed_by for other in others}) == 4
    for other in others:
        assert (other.map50, other.map) == pytest.approx((result.map50, result.map), abs=1e-4)
    compared = harness.evaluate(weights, against=files / "shapes.onnx", images=files)
    assert "ONNX" not in compared.method.computed_by


def test_coco_ids_in_another_order_than_the_models_classes_score_the_same(weights, files):
    write_coco(files, "coco.json")
    result = harness.evaluate(weights, images=files / "images", labels="coco.json")
    assert [each.name for each in result.classes] == ["square", "triangle", "circle"]
    assert result.map == pytest.approx(harness.evaluate(weights, images=files).map)


def test_a_drop_against_the_baseline_fails_and_a_rise_does_not(weights, files):
    wrong = edited_cfg("mask=2,3", "mask=0,1")
    arguments = ["--images", *sorted((files / "images").iterdir()), "--against", weights]
    done = cli("evaluate", weights, "--cfg", wrong, *arguments, "--json", "r.json")
    report = json.loads(Path("r.json").read_text())
    assert (done.returncode, report["verdict"], report["images"]) == (1, "fail", 8)
    assert report["map50"] < report["against"]["map50"] - 0.1
    gaps = [each["against_ap"] - each["ap"] for each in report["differences"]]
    assert gaps == sorted(gaps, reverse=True)
    assert report["differences"][0]["path"] in done.stdout
    assert harness.evaluate(weights, against=weights, against_cfg=wrong, images=files)
    assert harness.evaluate(weights, cfg=wrong, against=weights, images=files, margin=0.99)


def test_a_drop_that_rounds_to_zero_has_no_minus(weights, files):
    result = harness.evaluate(weights, against=weights, images=files)
    slightly_worse = replace(result, map50=result.map50 - 1e-6, map=result.map - 1e-6)
    assert "+0.0000 and +0.0000" in scores.text(slightly_worse)


def test_a_stopped_run_leaves_no_older_pass(weights, files):
    assert harness.evaluate(weights, against=CHECKPOINT, images=files, json="r.json")
    with pytest.raises(BadInput, match="no label file"):
        harness.evaluate(weights, against=CHECKPOINT, images=SCENE, json="r.json")
    assert json.loads(Path("r.json").read_text())["verdict"] == "fail"


def test_class_names_stay_text(weights, files):
    Path("odd.names").write_text("\n".join(HOSTILE))
    wrong = edited_cfg("mask=2,3", "mask=0,1")
    options = {"names": "odd.names", "images": files}
    result = harness.evaluate(weights, cfg=wrong, against=weights, html="r.html", **options)
    page = Path("r.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page
    assert page.count("<polyline") == 2 * (1 + len(SHAPES))
    for text in (page, scores.text(result), boxes.text(harness.detect(weights, **options))):
        assert "\x1b" not in text and r"\x1b[2J" in text


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
def test_saved_labels_of_a_turned_wide_picture_lie_on_its_shapes(weights, files, fit):
    upright = np.pad(cv2.imread(str(files / "images/0.png")), ((0, 0), (0, 32), (0, 0)), "edge")
    jpeg = cv2.imencode(".jpg", np.rot90(upright), [cv2.IMWRITE_JPEG_QUALITY, 98])[1].tobytes()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, 6, 0)
    segment = b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif
    Path("turned.JPG").write_bytes(jpeg[:2] + segment + jpeg[2:])
    result = harness.detect(weights, images="turned.JPG", fit=fit, save_labels="labels")
    assert result.images[0].size == (224, 192)
    expected = np.loadtxt(files / "labels/0.txt") * (1, 192 / 224, 1, 192 / 224, 1)
    written = np.loadtxt("labels/turned.txt")
    by_x = np.argsort(written[:, 1]), np.argsort(expected[:, 1])
    np.testing.assert_allclose(written[by_x[0]], expected[by_x[1]], atol=0.05)
    assert harness.evaluate(weights, images="turned.JPG", fit=fit).map == pytest.approx(1)


def test_arrays_give_the_boxes_of_their_files(weights):
    pixels = decode(SCENE)
    planes = pixels.transpose(2, 0, 1)[None] / 255
    result = harness.detect(weights, images=[SCENE, pixels, planes, np.zeros_like(pixels)])
    from_file, *from_arrays, blank = result.images
    assert from_file.boxes and not blank.boxes
    for image in from_arrays:
        assert image.path is None
        np.testing.assert_allclose(rows(image), rows(from_file), atol=1e-3)
    for wrong in (pixels.astype(float), pixels.astype(int)):
        with pytest.raises(BadInput, match="Image 1: expected uint8"):
            harness.detect(weights, images=wrong)


def test_detect_replaces_its_own_pictures_and_nothing_of_the_users(weights, files):
    shutil.copytree(files, "set")
    before = {path: path.read_bytes() for path in Path("set").glob("*/*")}
    write_coco("set", "coco.json")
    for output in (
        {"save_labels": "set/labels"},
        {"save_pictures": "set/images"},
        {"picture": "set/images/0.png"},
        {"picture": "set/images/1.png"},
        {"json": "coco.json"},
    ):
        with pytest.raises(BadInput, match=r"already|also an input"):
            harness.detect(weights, images="set/images/0.png", **output)
    assert before == {path: path.read_bytes() for path in Path("set").glob("*/*")}
    for _ in range(2):
        harness.detect(weights, images="set", picture="all.png", save_pictures="out", json="r.json")
    assert all(decode(Path(path)).std() > 10 for path in ("all.png", "out/7.png"))
    assert len(json.loads(Path("r.json").read_text())["images"]) == 8


def test_options_and_files_that_do_not_fit_are_refused(weights, files):
    Path("short.weights").write_bytes(weights.read_bytes()[:-400])
    for file, options, message in [
        ("short.weights", {}, "`cfg`"),
        ("short.weights", {"cfg": CFG}, "It ends inside"),
        (weights, {"bgr": True}, "Leave out bgr=True"),
        (weights, {"threshold": 25}, "`threshold`"),
        (CHECKPOINT, {"engine": "native"}, "Leave out `engine`"),
        (files / "shapes.onnx", {"size": (96, 96)}, "only 192×192"),
    ]:
        with pytest.raises(BadInput, match=message):
            harness.detect(file, images=SCENE, **options)


def test_names_that_contradict_an_onnx_files_own_are_refused(weights, files):
    onnx = files / "shapes.onnx"

    def found(**options):
        (image,) = harness.detect(onnx, images=SCENE, **options).images
        return {box.label: box.name for box in image.boxes}

    Path("a.names").write_text("square\ncircle\ntriangle\n")
    conflict = r"a\.names, line 1: this makes class 0 'square'\. The model calls it 'circle'"
    with pytest.raises(BadInput, match=conflict):
        found(names="a.names")
    with pytest.raises(BadInput, match=conflict):
        harness.evaluate(onnx, images=files, names="a.names")
    with pytest.raises(BadInput, match=conflict):
        harness.evaluate(weights, against=onnx, images=files, names="a.names")
    assert found(names="a.names", trust_cfg=True) == {0: "square", 1: "circle", 2: "triangle"}
    Path("a.names").write_text("Kreis\nSquare\nDreieck\n")  # a translation contradicts nothing
    assert found(names="a.names") == {0: "Kreis", 1: "Square", 2: "Dreieck"}
    with pytest.raises(BadInput, match="it is for a checkpoint"):
        found(trust_cfg=True)
