"""What a checkpoint's settings and timm's `pretrained_cfg` record of the input and the classes."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness import BadInput
from tests.support.common import saved
from tests.support.retrained import advised_input, preprocessed
from tests.support.seeded import photos

pytestmark = pytest.mark.usefixtures("here")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET = {"mean": MEAN, "std": STD}
BYTES = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
CAFFE = {"mean": BYTES["mean"][::-1], "std": [1, 1, 1], "to_rgb": False}
CONFIG = "norm = dict(\n  mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)"
RECORDS = [
    ({"hyper_parameters": IMAGENET}, IMAGENET),
    ({"args": Namespace(norm_mean=[0.5], norm_std=[0.5])}, {"mean": (0.5,), "std": (0.5,)}),
    ({"config": {"image_mean": MEAN, "image_std": STD}}, IMAGENET),
    ({"cfg": {"MODEL": {"PIXEL_MEAN": BYTES["mean"], "PIXEL_STD": BYTES["std"]}}}, IMAGENET),
    ({"cfg": {"img_norm_cfg": CAFFE}}, {"mean": MEAN, "std": (1 / 255,), "bgr": True}),
    ({"meta": {"config": CONFIG}}, IMAGENET),
    ({"normalization_mean": MEAN, "normalization_std": STD}, IMAGENET),
    ({"train_mean": torch.tensor(MEAN), "train_std": torch.tensor(STD)}, IMAGENET),
    ({"mean_rgb": MEAN, "std_rgb": STD}, IMAGENET),
    ({"stats": IMAGENET}, IMAGENET),
    ({"input.mean": MEAN, "input.std": STD}, IMAGENET),
    ({"other_mean": STD, "other_std": MEAN, "args": IMAGENET}, IMAGENET),
]


class Net(nn.Module):
    """It has no batch norm, so only a record shows its input."""

    def __init__(self, **inner):
        super().__init__()
        torch.manual_seed(0)
        self.inner = inner
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.conv(preprocessed(x, **self.inner) if self.inner else x)


def export(model, settings, **options):
    path = saved({"state_dict": model.state_dict()} | settings)
    return harness.export(path, model=model, size=(16, 16), output="net", validate=False, **options)


@torch.no_grad()
def assert_computes(model, weights="net.weights", **scaling):
    images = photos((3, 16, 16), 2)
    wanted = model(preprocessed(images, **scaling))
    torch.testing.assert_close(harness.load("net.cfg", weights)(images), wanted, rtol=0, atol=2e-3)


@pytest.mark.parametrize(("settings", "scaling"), RECORDS)
def test_a_recorded_scaling_is_asked_for_with_a_module(settings, scaling):
    with pytest.raises(BadInput, match=r"the checkpoint's `.*` has other input") as refusal:
        export(Net(), settings)
    export(Net(), settings, **advised_input(refusal.value))
    assert_computes(Net(), **scaling)
    export(Net(), settings, trust_cfg=True)
    assert_computes(Net())


@pytest.mark.parametrize(("settings", "scaling"), RECORDS)
def test_a_recorded_scaling_is_asked_for_with_a_cfg(settings, scaling):
    export(Net(), {})
    path = saved({"state_dict": Net().state_dict()} | settings)
    options = {"cfg": "net.cfg", "output": "out.weights"}
    with pytest.raises(BadInput, match="has other input") as refusal:
        harness.convert(path, **options)
    harness.convert(path, **options, **advised_input(refusal.value))
    assert_computes(Net(), "out.weights", **scaling)


@pytest.mark.parametrize(
    "settings",
    [
        {"args": Namespace(mean=None, std=None)},
        {"args": IMAGENET | {"normalize": False}},
        {"cfg": {"init_cfg": {"mean": 0, "std": 0.01}, "noise": {"mean": 0.1, "std": 0.1}}},
        {"cfg": {"mean": [0, 0, 0], "std": [255, 255, 255], "bgr_to_rgb": True}},
        {"metrics": {"mean": 0.9, "std": 0.1}},
        {"stats": {"mean": 0.9, "std": 0.1}, "train_mean": 0.9, "train_std": 0.1},
        {"metrics": IMAGENET, "bbox": IMAGENET, "noise": IMAGENET},
        {"running_mean": MEAN, "running_std": STD, "target_means": MEAN, "target_stds": STD},
        {"val_acc_mean": MEAN, "val_acc_std": STD},
    ],
)
def test_settings_that_call_for_no_scaling_raise_no_alarm(settings):
    export(Net(), settings)
    assert_computes(Net())


def test_a_scaling_that_the_model_applies_itself_is_not_applied_twice():
    model = Net(**IMAGENET)
    with pytest.raises(BadInput, match="has other input"):
        export(model, {"args": IMAGENET}, **IMAGENET)
    export(model, {"args": IMAGENET})
    assert_computes(model)


def test_a_model_that_normalises_bytes_itself_is_given_bytes():
    model = Net(**BYTES)
    with pytest.raises(BadInput, match="has other input") as refusal:
        export(model, {"cfg": BYTES})
    export(model, {"cfg": BYTES}, **advised_input(refusal.value))
    assert_computes(model, std=(1 / 255,))


def test_the_settings_outrank_a_pickled_models_pretraining():
    model = nn.Conv2d(3, 4, 3, bias=False)
    model.pretrained_cfg = IMAGENET
    path = saved({"model": model, "args": {"mean": 0.5, "std": 0.5}})
    options = {"size": (16, 16), "output": "net", "validate": False}
    with pytest.raises(BadInput, match=r"`args\.mean` has other input") as refusal:
        harness.export(path, **options)
    harness.export(path, **options, **advised_input(refusal.value))
    assert_computes(model, mean=(0.5,), std=(0.5,))


def test_timms_labels_count_if_there_is_one_for_each_class():
    model = nn.Sequential(nn.Conv2d(3, 2, 3, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.pretrained_cfg = {"label_names": ["cat", "dog"]}
    Path("given.txt").write_text("dog\ncat\n")
    with pytest.raises(BadInput, match="cat"):
        export(model, {}, names="given.txt")
    export(model, {})
    assert Path("net.names").read_text().split() == ["cat", "dog"]
    model.pretrained_cfg = {"label_names": ["cat", "dog", "bird"]}
    export(model, {}, names="given.txt")
