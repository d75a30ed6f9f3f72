"""ONNX files against the original darknet, and in OpenCV's reader for them."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings

import harness
from harness.engines.onnx_runtime import OnnxModel
from harness.sample.model import ShapesYolo
from tests.support.common import CFG, CHECKPOINT, NAMES, SCENE, cfg_file, cli, edited_cfg, passed
from tests.support.networks import START, conv, fixed, random_network
from tests.support.onnx_files import assert_batch_is_dynamic, seeded_weights, to_onnx
from tests.support.seeded import photos, resized

pytestmark = pytest.mark.usefixtures("here")
NETWORKS = fixed("pjreddie") | {"two outputs": START + conv(2) + "[route] layers=0 " + conv(3)}


@pytest.fixture
def weights(here):
    return harness.convert(CHECKPOINT, cfg=CFG, output="shapes.weights").output


@pytest.mark.slow
def test_the_command_writes_a_file_that_darknet_agrees_with(weights):
    options = "-o", "model.onnx", "--images", SCENE, "--json", "result.json", "--html", "page.html"
    done = cli("convert", weights, "--cfg", CFG, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "agrees with the ONNX file" in done.stdout
    report = json.loads(Path("result.json").read_text())
    assert report["boxes_matched"] > 0
    assert report["files"]["onnx"]["path"] == "model.onnx"
    assert_batch_is_dynamic("model.onnx")


@pytest.mark.parametrize("name", NETWORKS)
def test_each_of_the_originals_layers(name):
    cfg = cfg_file(NETWORKS[name], 64, 32)
    passed(to_onnx(seeded_weights(cfg), cfg))
    assert_batch_is_dynamic("model.onnx")


@pytest.mark.slow
@settings(max_examples=25)
@given(random_network())
def test_random_networks(network):
    cfg = cfg_file(*network)
    result = to_onnx(seeded_weights(cfg), cfg, trust_cfg=True).result
    assert result.passed or result.cause == "no-evidence", result.message  # a constant output


def test_raw_heads_at_another_size_are_checked_at_that_size(weights):
    passed(to_onnx(weights, CFG, images=SCENE, raw_heads=True, size=(96, 64)))
    assert OnnxModel("model.onnx").shape == (3, 64, 96)
    passed(harness.check(weights, cfg=CFG, weights="model.onnx", images=SCENE))


@pytest.mark.slow
def test_a_file_made_with_other_anchors_fails_against_weights_and_model_alike(weights):
    line = next(line for line in CFG.read_text().splitlines() if line.startswith("anchors"))
    other_sizes = line.partition(",")[2] + ",7"
    wrong = edited_cfg(line, f"anchors={other_sizes}", count=-1)
    to_onnx(weights, wrong, "wrong.onnx", validate=False)
    to_onnx(weights, CFG, "right.onnx", validate=False)
    for source, model in ((weights, None), (CHECKPOINT, ShapesYolo)):
        options = {"cfg": CFG, "model": model, "images": SCENE}
        result = harness.check(source, weights="wrong.onnx", **options)
        assert (result.verdict, result.cause) == ("fail", "anchors")
        passed(harness.check(source, weights="right.onnx", **options))


def test_names_in_another_order_fail(weights):
    Path("reversed.names").write_text("\n".join(reversed(NAMES.read_text().split())))
    to_onnx(weights, CFG, names="reversed.names", validate=False)
    result = harness.check(weights, cfg=CFG, weights="model.onnx", images=SCENE)
    assert (result.verdict, result.cause) == ("fail", "names")


def test_a_mismatch_writes_nothing(weights):
    done = to_onnx(weights, CFG, images=SCENE, tolerance=1e-12)
    assert not done
    assert not Path("model.onnx").exists()


def test_a_network_that_no_engine_at_hand_runs_is_written_unvalidated(monkeypatch):
    cfg = cfg_file(fixed("alexeyab")["gaussian"], 64, 32)
    weights = seeded_weights(cfg)
    with pytest.raises(harness.BadInput, match='darknet="PATH"'):
        to_onnx(weights, cfg, engine="native")
    monkeypatch.delenv("DARKNET_HARNESS_ENGINE")
    done = to_onnx(weights, cfg)
    assert done.result.verdict == "unvalidated"
    assert any("UNVALIDATED" in note and "--darknet PATH" in note for note in done.notes)
    assert done.output.exists()


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov7-tiny"])
def test_opencv_reads_the_file(shared, here, name):
    cfg = resized(shared / f"cfg/{name}.cfg", here, 96)
    path = to_onnx(seeded_weights(cfg), cfg, validate=False).output
    model = OnnxModel(path)
    batch = photos(model.shape, 3).numpy()
    reader = cv2.dnn.readNetFromONNX(str(path))
    reader.setInput(batch)
    expected = model.run(batch)
    for found, output in zip(reader.forward(list(expected)), expected.values(), strict=True):
        np.testing.assert_allclose(found, output, rtol=1e-3, atol=1e-4)
