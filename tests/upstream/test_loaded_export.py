"""A module from `load` exports as it is, and the new files find what the old ones found."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness import BadInput
from harness.formats.network import read_network
from tests.support.common import ASTRONAUT, CFG, cfg_file, converted, edited_cfg, passed
from tests.support.seeded import resized, seeded_darknet

TRAINED = [
    "yolo-fastest-1.0/yolo-fastest",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc-v2",
    "yoloface/yoloface-50k",
    "yoloface/yoloface-500k-SE",
]
HEAD_KEYS = ("anchors", "mask", "classes", "scale_x_y", "new_coords", "nms_kind", "beta_nms")


def head_settings(cfg):
    return [[head[key] for key in HEAD_KEYS] for head in read_network(cfg).heads]


def exported(module, **options):
    _, height, width = module.net.shape
    options = {"size": (width, height), "output": "new", "images": ASTRONAUT} | options
    return harness.export(model=module, **options)


def opencvs_boxes(cfg, weights):
    import cv2

    _, height, width = read_network(cfg).shape
    net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    image = cv2.imread(str(ASTRONAUT))
    net.setInput(cv2.dnn.blobFromImage(image, 1 / 255, (width, height), swapRB=True))
    return np.vstack(net.forward(net.getUnconnectedOutLayersNames()))[:, :5]


def seeded_files(cfg):
    saved = harness.save(seeded_darknet(read_network(cfg)), "seeded")
    return saved.cfg, saved.weights


@pytest.mark.parametrize("stem", TRAINED)
def test_a_trained_pair_keeps_its_heads(here, shared, stem):
    cfg = shared / f"models/{stem}.cfg"
    done = exported(harness.load(cfg, cfg.with_suffix(".weights")))
    assert passed(done).images[0].darknet
    assert head_settings(done.cfg) == head_settings(cfg)


@pytest.mark.parametrize("name", ["yolov4-tiny.cfg", "yolov7-tiny.cfg", "yolov3-tiny-prn.cfg"])
def test_shared_masks_each_decoding_and_partial_sums_give_the_same_boxes(here, shared, name):
    cfg, weights = seeded_files(resized(shared / "cfg" / name, here, 96))
    done = exported(harness.load(cfg, weights))
    passed(done)
    assert head_settings(done.cfg) == head_settings(cfg)
    np.testing.assert_allclose(
        opencvs_boxes(done.cfg, done.weights), opencvs_boxes(cfg, weights), rtol=1e-3, atol=1e-4
    )


def test_names_and_letter_box_survive_surgery_and_export(here):
    converted()
    cfg = edited_cfg("[net]", "[net]\nletter_box=1")
    module = harness.load(cfg, "out.weights", names=CFG.with_suffix(".names"))
    done = exported(harness.set_classes(module, 3, keep=[2, 0]))
    passed(done)
    assert read_network(done.cfg).letter_box
    assert Path("new.names").read_text().splitlines() == ["triangle", "circle", "class 2"]


def test_a_loaded_module_inside_another_keeps_its_anchors(here):
    converted()
    module = harness.load(CFG, "out.weights")
    with pytest.raises(BadInput, match="resizes the image"):
        harness.export(model=nn.Sequential(nn.MaxPool2d(2), module), size=(384, 384), output="new")
    done = harness.export(model=nn.Sequential(module), size=(128, 96), output="new")
    passed(done)
    assert head_settings(done.cfg) == head_settings(CFG)


def test_options_that_contradict_the_cfg_are_refused(here):
    converted()
    module = harness.load(CFG, "out.weights")
    with pytest.raises(BadInput, match="contradicts"):
        exported(module, decode="v5")
    anchors = np.array(module.net.heads[0]["anchors"])
    masks = [head["mask"] for head in module.net.heads]
    assert not exported(module, anchors=2 * anchors, masks=masks)
    passed(exported(module, anchors=anchors, images=()))


def test_layers_that_outgrow_the_cfg_are_exported(here):
    converted()
    module = harness.load(CFG, "out.weights")
    module.layers[0] = nn.Sequential(module.layers[0], nn.MaxPool2d(3, 1, 1))
    with pytest.raises(BadInput, match=r"harness\.export"):
        harness.save(module, "new")
    done = exported(module, images=())
    passed(done)
    kinds = [layer.kind for layer in read_network(done.cfg).layers]
    assert kinds.count("maxpool") == 1 + CFG.read_text().count("[maxpool]")


def test_a_region_head_is_refused_and_can_be_saved(here, shared):
    cfg = shared / "models/yolo-lite/tiny-yolov2-trial3.cfg"
    module = harness.set_classes(harness.load(cfg, cfg.with_suffix(".weights")), keep=[14, 7])
    with pytest.raises(BadInput, match=r"\[region\].*harness.save"):
        exported(module)
    saved = harness.save(module, "new", for_training=True)  # since its softmax has lost classes
    assert read_network(saved.cfg).classes == 2
    passed(harness.check(cfg=saved.cfg, weights=saved.weights, model=module, images=ASTRONAUT))


def test_an_activation_before_a_head_is_not_lost(here):
    body = "[convolutional] filters=6 size=1 stride=4 activation=leaky"
    module = harness.load(cfg_file(f"{body} [yolo] mask=0 anchors=9,9 num=1 classes=1"))
    with pytest.raises(BadInput, match="found leaky_relu"):
        exported(module)


def test_a_loaded_classifier_changes_its_classes_and_exports(here, source):
    module = harness.load(*seeded_files(resized(source / "cfg/darknet.cfg", here, 64)))
    harness.set_classes(module, 6)
    assert module(torch.rand(1, 3, 64, 64)).sum().item() == pytest.approx(1)
    passed(exported(module))
    assert read_network(harness.save(module, "saved").cfg).classes == 6
