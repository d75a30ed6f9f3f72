"""Models that ultralytics, torchvision and timm pickled are rebuilt as their own loaders do it."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision

import harness
from harness.checkpoint.load import load_checkpoint
from harness.formats.network import read_network
from harness.sources.input_shape import input_shape
from harness.sources.rebuilt import rebuilt_module
from harness.sources.records.code_bases import fitting
from tests.support.common import ROOT, passed, saved
from tests.support.seeded import photos, seeded

pytestmark = pytest.mark.usefixtures("here")
SHAPE = 3, 64, 64


@pytest.fixture
def tasks(here, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(here))
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    from ultralytics.nn import tasks

    return tasks


def saved_by_ultralytics(tasks, name, fused=False):
    """With the cell centres of a validation run, and other weights under `model`."""
    model = seeded(lambda: tasks.DetectionModel(f"{name}.yaml", nc=2, verbose=False), SHAPE)
    model.names = {0: "cat", 1: "dog"}
    model.args = tasks.DEFAULT_CFG_DICT
    with torch.no_grad():
        model(photos(SHAPE, 1))
    stale = copy.deepcopy(model)
    torch.nn.init.zeros_(stale.model[0].conv.weight)
    if fused:
        model.fuse(verbose=False)
    return saved({"model": stale.half(), "ema": model.half(), "train_args": {"imgsz": 90}}, "a.pt")


@pytest.mark.parametrize(
    ("name", "fused"),
    [("yolov8n", False), ("yolov8n", True), ("yolov9t", False), ("yolov5n", False)],
)
def test_a_yolo_gives_the_output_of_ultralytics_own_loader(tasks, name, fused):
    path = saved_by_ultralytics(tasks, name, fused)
    checkpoint = load_checkpoint(path)
    ours, _ = rebuilt_module(checkpoint, None)
    theirs, _ = tasks.load_checkpoint(path)
    for shape in (SHAPE, (3, 96, 128)):
        x = photos(shape, 1)
        with torch.no_grad():
            assert torch.equal(ours(x)[0], theirs(x)[0])
    assert input_shape(ours, checkpoint, None, None)[0] == (3, 96, 96)
    assert checkpoint.names == ["cat", "dog"]
    assert [base.letterboxes for base in fitting(checkpoint.tensors, checkpoint.top)] == [True]
    assert input_shape(ours, None, None, None)[0] == (3, 640, 640)


def test_ultralytics_wrapper_that_trains_and_downloads_is_refused(tasks):
    from ultralytics import YOLO

    wrapper = object.__new__(YOLO)
    torch.nn.Module.__init__(wrapper)
    wrapper.model = torch.nn.Conv2d(3, 4, 1)
    with pytest.raises(harness.BadInput, match="not among that library's layers"):
        harness.export(saved(wrapper), output="net", size=(8, 8), validate=False)


UNCHANGED = """
import os, sys, cv2, numpy, torch, PIL.Image, harness

def process():
    return (
        dict(os.environ), cv2.getNumThreads(), torch.get_num_threads(), numpy.get_printoptions(),
        torch.save, torch.load, PIL.Image.open, list(sys.path), "ultralytics" in sys.modules,
    )

sys.addaudithook(lambda event, _: event == "socket.getaddrinfo" and os._exit(9))
export = harness.export
before = process()
for _ in range(2):
    assert export("model.pth", output="net", size=(16, 16), validate=False)
    assert process() == before
"""


def test_importing_ultralytics_leaves_no_trace_and_stays_offline(tasks, here):
    saved(seeded(lambda: tasks.Conv(3, 16, 3), SHAPE))
    Path("home").mkdir()
    unset = ("YOLO_", "OMP_", "XDG_CONFIG")
    env = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    env |= {"HOME": str(here / "home"), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", UNCHANGED], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert not done.stdout
    assert not list(Path("home").rglob("Ultralytics"))


@pytest.mark.parametrize(
    "factory",
    [
        torchvision.models.mobilenet_v3_small,
        torchvision.models.shufflenet_v2_x0_5,
        lambda: timm.create_model("tf_efficientnet_lite0"),
        lambda: timm.create_model("regnety_002", features_only=True),
    ],
)
def test_a_classifier_gives_the_output_of_torch_load(factory):
    path = saved(seeded(factory, SHAPE))
    ours, _ = rebuilt_module(load_checkpoint(path), None)
    theirs = torch.load(path, weights_only=False)
    x = photos(SHAPE, 1)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)


def test_torchvision_records_no_size_and_exports_with_one():
    path = saved(seeded(torchvision.models.squeezenet1_1, SHAPE))
    with pytest.raises(harness.BadInput, match="size="):
        harness.export(path, output="net")
    passed(harness.export(path, output="net", size=(64, 64), std=[1]))


def test_a_trained_timm_model_exports_and_checks_with_no_option(pretrained):
    weights = pretrained("timm/resnet18.a1_in1k")
    path = saved(timm.create_model("resnet18", checkpoint_path=weights))
    done = harness.export(path, output="net")
    scaling = next(claim for claim in passed(done).assumed if claim.fact == "input-scaling")
    assert "0.485,0.456,0.406" in scaling.detail
    assert read_network(done.cfg).shape == (3, 224, 224)
    passed(harness.check(path, cfg=done.cfg, weights=done.weights))
    by_factory = harness.export(
        weights,
        model='timm:create_model("resnet18", num_classes=1000)',
        output="other",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        validate=False,
    )
    assert by_factory.weights.read_bytes() == done.weights.read_bytes()


def test_a_part_that_other_code_added_is_not_dropped(here):
    model = seeded(lambda: torchvision.models.resnet18(num_classes=3), SHAPE)
    options = {"size": (64, 64), "output": "net", "validate": False}
    with pytest.raises(harness.BadInput, match="none of the model's classes is from this folder"):
        harness.export(saved(model), code=here, **options)
    model.layer1[0].gate = torch.nn.Conv2d(64, 64, 1)
    with pytest.raises(harness.BadInput, match=r"neither makes nor uses layer1\.0\.gate"):
        harness.export(saved(model), **options)


def test_a_head_that_only_training_uses_is_no_such_part():
    model = seeded(lambda: torchvision.models.googlenet(num_classes=3, init_weights=False), SHAPE)
    assert harness.export(saved(model), size=(64, 64), output="net", validate=False)


def test_a_torchvision_model_without_batch_norms_needs_its_scaling_stated():
    path = saved(seeded(lambda: torchvision.models.squeezenet1_1(num_classes=3), SHAPE))
    options = {"size": (64, 64), "output": "net", "validate": False}
    with pytest.raises(harness.BadInput, match=r"mean=\(0\.485.*std=1"):
        harness.export(path, **options)
    assert harness.export(path, std=[1], **options)
