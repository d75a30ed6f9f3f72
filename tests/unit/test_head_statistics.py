"""What a trained head gives shows the order of its entries, its class scores and its sizes."""

import re
from pathlib import Path

import pytest
import torch

import harness
from harness import BadInput
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.sources.weights import from_weights
from tests.support import detectors
from tests.support.code_bases import followed

ENTRIES = torch.arange(255).view(3, 85)
BOXES, OBJECTNESS, CLASSES = ENTRIES.split([4, 1, 80], 1)
LAYOUTS = {
    "all objectness, all classes, all boxes": torch.cat(
        [OBJECTNESS.flatten(), CLASSES.flatten(), BOXES.flatten()]
    ),
    "objectness last": torch.cat([BOXES, CLASSES, OBJECTNESS], 1).flatten(),
}


@pytest.fixture
def lite(shared):
    stem = shared / "models/yolo-lite/tiny-yolov2-trial3"
    return stem.with_suffix(".cfg"), stem.with_suffix(".weights")


def differences(cfg, weights):
    return from_weights(WeightsFile(weights), read_network(cfg), []).differences


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_layout_is_refused(here, golden, name):
    tensors = harness.load(golden.cfg, golden.weights).state_dict()
    for key, tensor in tensors.items():
        if tensor.shape[:1] == (255,):
            tensors[key] = tensor[LAYOUTS[name]]
    torch.save(tensors, "model.pth")
    with pytest.raises(BadInput, match="darknet reads x, y, width, height, objectness"):
        harness.convert("model.pth", cfg=golden.cfg, output="out.weights")


@pytest.mark.parametrize("keep", [range(1, 80), [2, 4, 7]])
def test_dropped_classes_are_no_other_layout(here, golden, keep):
    done = harness.adapt(golden.weights, cfg=golden.cfg, keep_classes=list(keep), output="few")
    assert not differences(done.cfg, done.weights)


def test_softmax_classes_under_a_yolo_head_fail_until_it_is_a_region(here, lite):
    cfg, weights = lite
    body = cfg.read_text().partition("[region]")[0]
    anchors = ",".join(f"{32 * size:g}" for size in read_network(cfg).heads[0]["anchors"])
    Path("yolo.cfg").write_text(f"{body}[yolo]\nanchors={anchors}\nnum=5\nclasses=20\n")
    (found,) = differences("yolo.cfg", weights)
    assert found.cause == "box-decoding"
    keys = re.search(r"with (anchors=.*softmax=1)", found.fix)[1].split()
    Path("region.cfg").write_text(f"{body}[region]\n" + "\n".join(keys))
    assert not differences("region.cfg", weights)
    assert read_network("region.cfg").heads[0]["anchors"] == read_network(cfg).heads[0]["anchors"]


def test_sigmoid_classes_under_a_softmax_fail(here, golden):
    body = golden.cfg.read_text().rpartition("[yolo]")[0]
    head = "[region]\nanchors=1,1,2,3,3,8\nnum=3\nclasses=80\ncoords=4\nsoftmax=1\n"
    Path("region.cfg").write_text(body + head)
    (found,) = differences("region.cfg", golden.weights)
    assert "trained with a sigmoid each" in found.message
    assert not differences(followed(found.fix, "region.cfg"), golden.weights)


def test_yolov5s_sizes_under_yolov3s_formula_fail(here, shared):
    file = shared / "models/yolov5n/yolov5n.pt"
    options = {"model": detectors.yolov5n, "size": (224, 224), "validate": False}
    done = harness.export(file, output="v5", bn_eps=1e-3, **options)
    text = done.cfg.read_text().replace("=logistic", "=linear")
    Path("v3.cfg").write_text(text.replace("new_coords=1", "new_coords=0"))
    (found,) = differences("v3.cfg", done.weights)
    assert "decode as in YOLOv5" in found.message
    assert not differences(followed(found.fix, "v3.cfg"), done.weights)


def test_a_softmax_head_loses_classes_only_for_training(here, lite):
    cfg, weights = lite
    options = {"cfg": cfg, "output": "person"}
    with pytest.raises(BadInput, match=r"reported as kept ones.*for_training=True"):
        harness.adapt(weights, keep_classes=[14], **options)
    assert not list(here.iterdir())
    done = harness.adapt(weights, keep_classes=[14], for_training=True, **options)
    assert read_network(done.cfg).classes == 1
    assert any(note.startswith("Train this before you use it") for note in done.notes)
    reordered = harness.adapt(weights, keep_classes=list(range(20))[::-1], cfg=cfg, output="all")
    assert not any("softmax" in note for note in reordered.notes)
