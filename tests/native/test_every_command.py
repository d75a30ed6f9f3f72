"""`convert` and `adapt` know what `check` knows, and no claim goes beyond what a fork does."""

import json
import re
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.engines.choice import choose_engine
from harness.engines.settings import Settings
from harness.errors import BadInput
from harness.formats.network import read_network
from harness.formats.params import Params
from harness.formats.weights import WeightsFile, write_weights
from harness.report.text import text
from harness.sample.model import ShapesYolo
from harness.verify.own_build import fails, trial_for
from tests.support import detectors
from tests.support.common import (
    CFG,
    CHECKPOINT,
    SCENE,
    cfg_file,
    cli,
    converted,
    passed,
    sample,
    saved,
    state,
)
from tests.support.seeded import seeded_checkpoint

SHAPES = ["circle", "square", "triangle"]


def converting(source=CHECKPOINT, cfg=CFG, **options):
    return harness.convert(source, cfg=cfg, output="out.weights", **options)


def overflowing(activation, bias):
    """A cfg and weights in which one filter's activation gets `bias`."""
    head = "[convolutional] filters=6 size=3 stride=32 pad=1 activation=linear "
    head += "[yolo] mask=0 num=1 classes=1 anchors=8,8"
    cfg = cfg_file(
        f"[convolutional] filters=2 size=1 stride=1 activation={activation} {head}", 32, 32
    )
    layers = read_network(cfg).weighted
    params = {
        layer.index: Params(
            {"bias": np.array(own), "kernel": np.full(layer.arrays["kernel"], 1e-4)}
        )
        for layer, own in zip(layers, ([bias, 1], [0, 0, 0, 0, 2, 2]), strict=True)
    }
    with open("net.weights", "wb") as file:
        write_weights(file, layers, params)
    return cfg, "net.weights"


@pytest.mark.parametrize(("activation", "bias"), [("swish", -100), ("elu", 100), ("selu", 100)])
def test_adapt_predicts_an_overflow(here, activation, bias):
    cfg, weights = overflowing(activation, bias)
    notes = harness.adapt(weights, cfg=cfg, classes=2, output="new").notes
    assert sum("gives NaN" in note for note in notes) == 2
    cfg, weights = overflowing(activation, -bias)
    notes = harness.adapt(weights, cfg=cfg, classes=2, output="new").notes
    assert not any("gives NaN" in note for note in notes)


def test_a_build_is_tried_for_an_overflow(here):
    cfg, _ = overflowing("elu", 100)
    net = read_network(cfg)
    engine = choose_engine(Settings(engine="native"), net)
    assert not fails(engine, trial_for(net.layers[0]), 60)
    swish = read_network(overflowing("swish", -100)[0]).layers[0]
    assert fails(engine, trial_for(swish), 60)  # the original has none, so it must not pass


def test_a_partial_file_is_not_claimed_for_hank(here):
    notes = harness.adapt(CHECKPOINT, cfg=CFG, cutoff=5, output="part").notes
    assert any("hank-ai's darknet stops at a partial file" in note for note in notes)


def test_a_version_from_1000_is_for_the_original_alone(here):
    Path("old.weights").write_bytes(struct.pack("<iiii", 0, 1001, 0, 0) + converted()[20:])
    assert passed(harness.check("old.weights", cfg=CFG, images=SCENE)).runs_on == ["pjreddie"]
    assert harness.check("old.weights", cfg=CFG, target="opencv").cause == "header"


def test_a_head_that_was_never_filled_fails_alone(here):
    data = bytearray(converted())
    net = read_network(CFG)
    feeder = net.layers[net.heads[0].input_indices[0]]
    start = WeightsFile("out.weights").offset(feeder)
    np.frombuffer(data, "<f4", feeder.floats, start)[:] = 1e-4
    Path("bad.weights").write_bytes(data)
    result = harness.check("bad.weights", cfg=CFG, images=SCENE)
    assert (result.verdict, result.first_bad_layer) == ("fail", feeder.index)
    passed(harness.check("bad.weights", cfg=CFG, images=SCENE, trust_cfg=True))


def test_other_channels_are_claimed_for_libraries_only(here):
    grey = harness.adapt(CHECKPOINT, cfg=CFG, channels=1, output="grey")
    result = passed(harness.check(grey.weights, cfg=grey.cfg, images=SCENE))
    assert result.library_only == ["pjreddie"]
    assert "but only through its library" in text(result)
    assert "Runs on the original darknet (library only), OpenCV 4." in grey.notes


def test_a_real_model_summed_to_grey_is_no_false_alarm(here, golden):
    grey = harness.adapt(golden.weights, cfg=golden.cfg, channels=1, output="grey")
    passed(harness.check(grey.weights, cfg=grey.cfg))


@pytest.mark.parametrize(
    "extra",
    [{"names": SHAPES}, {"class_names": SHAPES}, {"hyper_parameters": {"names": SHAPES}}],
    ids=lambda extra: next(iter(extra)),
)
def test_convert_holds_the_names_against_the_checkpoints(here, extra):
    checkpoint = saved({"model": state(), **extra})
    Path("other.names").write_text("triangle\nsquare\ncircle\n")
    with pytest.raises(BadInput, match="Put the names in the model's order"):
        converting(checkpoint, names="other.names")
    assert converting(checkpoint).runs_on


def test_convert_claims_no_fork_for_names_that_none_reads(here):
    Path("shifted.names").write_text("\ncircle\nsquare\ntriangle\n")
    assert converting(names="shifted.names").runs_on == []


def test_anchors_among_a_trainers_settings_count(here):
    settings = {"anchors": [[(104, 104), (144, 144)], [(48, 48), (72, 72)]]}
    with pytest.raises(BadInput, match="gives this head 104,104,144,144"):
        converting(saved({"state_dict": state(), "hyper_parameters": settings}))


def test_a_letterboxed_model_gets_a_cfg_that_says_so(here, shared):
    folder = shared / "models/erik-style-text"
    (checkpoint,), (cfg,) = folder.glob("*.pth"), folder.glob("*.cfg")
    done = converting(checkpoint, cfg)
    assert read_network(done.cfg).letter_box
    assert "alexeyab" in done.runs_on
    assert read_network(harness.adapt(checkpoint, cfg=cfg, classes=3, output="new").cfg).letter_box
    result = passed(harness.check(checkpoint, cfg=cfg, images=SCENE))
    assert {x.fork: x.cause for x in result.not_on}["alexeyab"] == "fit"


def test_adapt_predicts_what_the_originals_batch_norm_does(here, shared):
    stem = shared / "models/mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc"
    lines = stem.with_suffix(".cfg").read_text().splitlines(keepends=True)
    Path("plain.cfg").write_text("".join(line for line in lines if "scale_x_y" not in line))
    done = harness.adapt(stem.with_suffix(".weights"), cfg="plain.cfg", classes=2, output="new")
    assert any("the original darknet divides by" in note for note in done.notes)


def test_names_that_belong_to_another_cfg_are_not_stray(here):
    Path("old.cfg").write_text(CFG.read_text())
    checkpoint = saved({"model": state(), "names": SHAPES})
    harness.adapt(checkpoint, cfg="old.cfg", keep_classes=[2, 0, 1], output="mine")
    passed(harness.check(checkpoint, cfg="old.cfg", images=SCENE))


def test_masks_and_the_centres_scale_among_a_trainers_settings_count(here):
    for settings, found in ({"masks": [[2, 3], [1, 2]]}, "1,2"), ({"scale_x_y": 1.2}, "1.2"):
        with pytest.raises(BadInput, match=found):
            converting(saved({"state_dict": state(), "hyper_parameters": settings}))
    assert converting(saved({"state_dict": state(), "masks": [[2, 3], [0, 1]]})).runs_on


@pytest.mark.slow
def test_an_spp_block_in_another_order_or_size_is_refused(here, shared):
    file = shared / "models/yolov5n/yolov5n.pt"
    options = {"model": detectors.yolov5n, "size": (224, 224), "validate": False}
    options["target"] = "opencv"  # whose pools keep their own padding
    right = harness.export(file, output="v5", **options).cfg.read_text()
    rotated = re.sub(r"layers=(\d+),(\d+,\d+,\d+)", r"layers=\2,\1", right)
    smaller = right.replace("size=5", "size=3").replace("padding=4", "padding=2")
    for wrong, found in (rotated, "fit clearly better with other inputs"), (smaller, "size=3"):
        Path("wrong.cfg").write_text(wrong)
        with pytest.raises(BadInput, match=found):
            converting(file, "wrong.cfg")


def test_a_concatenation_before_a_head_is_not_called_audited(here):
    body = "[convolutional] batch_normalize=1 filters=8 size=3 stride=1 pad=1 activation=leaky " * 2
    cfg = cfg_file(f"{body}[route] layers=0,1 [convolutional] filters=4 size=1 activation=linear")
    claims = {claim.fact: claim for claim in converting(seeded_checkpoint(cfg, here), cfg).assumed}
    assert claims["wiring"].basis == "given"
    assert "unproven: the order of the inputs of layer 2 [route]" in claims["wiring"].detail


def test_edited_names_are_not_replaced(here):
    options = {"cfg": CFG, "output": "mine"}
    harness.adapt(CHECKPOINT, keep_classes=[0, 1], **options)
    harness.adapt(CHECKPOINT, keep_classes=[1, 2], **options)
    Path("mine.names").write_text("crate\nroof\n")
    with pytest.raises(BadInput, match=r"mine\.names"):
        harness.adapt(CHECKPOINT, keep_classes=[1, 2], **options)
    assert Path("mine.names").read_text() == "crate\nroof\n"


@pytest.mark.parametrize("mistake", ["--target nope", "--nope", "--html nowhere/r.html"])
def test_a_mistyped_option_leaves_no_older_pass(here, mistake):
    Path("r.json").write_text('{"verdict": "pass"}')
    assert (
        cli("check", CHECKPOINT, "--cfg", CFG, *mistake.split(), "--json", "r.json").returncode == 2
    )
    assert json.loads(Path("r.json").read_text())["verdict"] == "fail"


def test_pictures_that_darknet_would_read_otherwise_are_named(here):
    scene = cv2.imread(str(SCENE))
    jpeg = cv2.imencode(".jpg", scene)[1].tobytes()
    for name, orientation in (("turned.jpg", 3), ("upright.jpg", 1)):
        exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIHHI", 8, 1, 0x112, 3, 1, orientation, 0, 0)
        segment = b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif
        Path(name).write_bytes(jpeg[:2] + segment + jpeg[2:])
    cv2.imwrite("scene.webp", scene)
    notes = " ".join(passed(harness.check(CHECKPOINT, cfg=CFG, images=".")).notes)
    assert "turned.jpg turned upright" in notes
    assert "scene.webp decoded by us" in notes
    assert "upright.jpg" not in notes


def test_a_threshold_below_opencvs_own_is_named(here):
    result = passed(harness.check(CHECKPOINT, cfg=CFG, images=SCENE, threshold=0.05))
    assert any("OpenCV 4 reports no score below thresh=0.2" in note for note in result.notes)


def test_the_way_back_fills_a_module_that_is_registered_twice(here):
    def twice():
        model = ShapesYolo()
        model.backbone = nn.ModuleList([model.stem, model.residual])
        return model

    converting()
    harness.convert("out.weights", cfg=CFG, model=twice, output="back.pth")
    model = twice().eval()
    model.load_state_dict(torch.load("back.pth"))
    x = torch.rand(1, 3, 192, 192)
    assert torch.allclose(model(x)[0], sample()(x)[0], atol=1e-3)
