"""What the original darknet lacks. These run in OpenCV 4, or in DARKNET_HARNESS_DARKNET if set."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given

import harness
from harness.engines.external import open_external
from harness.engines.local import Local
from harness.formats.network import read_network
from tests.support import classifiers, detectors, modules
from tests.support.common import (
    ASTRONAUT,
    CFG,
    CHECKPOINT,
    NEWER_ENGINE,
    OWN_DARKNET,
    cfg_file,
    finds_the_three,
    passed,
)
from tests.support.every_engine import golden_passes_and_a_fault_fails
from tests.support.networks import fixed, random_network
from tests.support.seeded import photos, resized, seeded, seeded_checkpoint


def exported(model, size, **options):
    return harness.export(
        model=model, size=size, output="net", images=ASTRONAUT, **NEWER_ENGINE | options
    )


def test_the_golden_pair_and_a_fault(here, golden):
    golden_passes_and_a_fault_fails(golden, **NEWER_ENGINE)


@pytest.mark.skipif(not OWN_DARKNET, reason="DARKNET_HARNESS_DARKNET names no newer fork")
def test_every_kind_in_your_own_darknet(here):
    fork = open_external(Local(), OWN_DARKNET).about.fork
    for name, body in fixed(fork.name).items():
        cfg = cfg_file(body, 64, 32)
        checkpoint = seeded_checkpoint(cfg, Path())
        result = passed(harness.check(checkpoint, cfg=cfg, images=ASTRONAUT, **NEWER_ENGINE))
        assert result.layers[0].error is not None, f"{name}: build it with its libdarknet.so"


def test_auto_picks_an_engine_that_can(shared):
    stem = shared / "models/mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc"
    result = passed(harness.check(f"{stem}.weights", cfg=f"{stem}.cfg", engine="auto"))
    assert result.engine == "opencv"
    assert any("ignores scale_x_y" in note for note in result.notes)


@pytest.mark.parametrize(
    "name",
    [
        "yoloface/yoloface-500k-SE",
        "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc-v2",
        "yolo-lite/tiny-yolov2-trial3",
    ],
)
def test_real_models(shared, name):
    """Always in OpenCV, since hank-ai's darknet cannot load two of these cfgs."""
    stem = shared / "models" / name
    assert passed(
        harness.check(f"{stem}.weights", cfg=f"{stem}.cfg", engine="opencv")
    ).boxes_matched


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov4", "yolov7-tiny"])
@pytest.mark.slow
def test_published_cfgs(here, shared, name):
    cfg = resized(shared / f"cfg/{name}.cfg", here, 224, 160)
    passed(harness.check(seeded_checkpoint(cfg, here), cfg=cfg, images=ASTRONAUT, **NEWER_ENGINE))


@pytest.mark.skipif(bool(OWN_DARKNET), reason="the networks are drawn for OpenCV")
@given(random_network("opencv"))
def test_random_networks(network):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cfg = cfg_file(*network)
        passed(
            harness.check(seeded_checkpoint(cfg, Path()), cfg=cfg, images=ASTRONAUT, **NEWER_ENGINE)
        )


OPERATIONS = modules.ORIGINAL | modules.NEWER | (modules.NOT_OPENCV if OWN_DARKNET else {})


@pytest.mark.parametrize(
    "name", [name for name in OPERATIONS if OWN_DARKNET or "elu and" not in name]
)
def test_each_operation(here, name):
    passed(exported(seeded(OPERATIONS[name], (3, 24, 32)), (32, 24)))


@pytest.mark.slow
def test_se_resnext_101(here):
    model = seeded(classifiers.se_resnext101)
    passed(exported(model, (224, 224)))
    harness.set_classes(harness.set_input_channels(model, 9, fill="normal"), 6)
    harness.make_pool_adaptive(model)
    assert model(photos((9, 256, 256), 1)).shape == (1, 6)
    passed(exported(model, (256, 256), channels=9))


def test_the_real_yolov5n(here, shared):
    file = shared / "models/yolov5n/yolov5n.pt"
    options = {"model": detectors.yolov5n, "size": (320, 320), "output": "v5"}
    assert finds_the_three(passed(harness.export(file, **options, **NEWER_ENGINE)))
    assert Path("v5.names").read_text().startswith("person\n")
    anchors = read_network("v5.cfg").heads[0]["anchors"]
    np.testing.assert_allclose(anchors, detectors.ANCHORS, 1e-3)


def test_yolov7_tiny_with_reversed_concatenations(here, shared):
    model, cfg = seeded(detectors.yolov7_tiny, entries=85), shared / "cfg/yolov7-tiny.cfg"
    # The newer forks rightly fail this cfg, for its fit or for their builds' maxpool fault.
    result = passed(harness.check(model=model, cfg=cfg, images=ASTRONAUT, engine="opencv"))
    assert any("layers 7, 15, 23, 31, 43, 55, 67, 76, 85." in note for note in result.notes)


def test_v5_decoding_uses_the_anchors_in_the_models_tensors(here):
    head = detectors.Detect([4], classes=1, strides=[32], anchors=[10, 12])
    head.anchors *= 2  # as training's anchor search would
    head.m[0].weight.data.zero_()
    head.m[0].bias.data = torch.tensor([0, 0, 1.0, 0, 5, 5])
    model = detectors.Wired([detectors.Conv(3, 4, 3, 32), ([0], head)])
    width, height = passed(exported(model, (64, 64), untrained=True)).images[0].darknet[0].box[2:]
    assert (width / 8, height / 8) == pytest.approx((2.14 * 20, 24), 2e-3)


@pytest.mark.slow
def test_a_pair_is_rewritten_without_grouped_routes_for_the_original(here, shared):
    cfg = resized(shared / "cfg/yolov4-tiny.cfg", here, 96)
    weights = harness.convert(seeded_checkpoint(cfg, here), cfg=cfg, output="old.weights").output
    options = {"cfg": cfg, "output": "net", "target": "pjreddie", "images": ASTRONAUT}
    with pytest.raises(harness.BadInput, match="ignores scale_x_y"):
        harness.export(weights, **options)
    cfg.write_text(cfg.read_text().replace("scale_x_y = 1.05", ""))
    done = harness.export(weights, **options)
    assert passed(done.result).fork == "pjreddie"
    assert all(layer.options.get("group_id", 0) == 0 for layer in read_network(done.cfg).layers)
    image = photos((3, 96, 96), 1)
    torch.testing.assert_close(
        harness.load(done.cfg, done.weights)(image),
        harness.load(cfg, weights)(image),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_pair_is_neither_replaced_nor_filled_up(here):
    harness.convert(CHECKPOINT, cfg=CFG, output="net.weights")
    before = Path("net.weights").read_bytes()
    with pytest.raises(harness.BadInput, match="input"):
        harness.export("net.weights", cfg=CFG, output="net")
    assert Path("net.weights").read_bytes() == before
    Path("part.weights").write_bytes(before[: 20 + 4 * read_network(CFG).weighted[2].start])
    with pytest.raises(harness.BadInput, match=r"part\.weights"):
        harness.export("part.weights", cfg=CFG, output="new")
