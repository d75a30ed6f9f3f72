"""A checkpoint with its model's exported cfg gives the exported weights, or asks for the model."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

import harness
from harness import BadInput
from tests.support.classifiers import IMAGENET
from tests.support.common import saved
from tests.support.retrained import preprocessed, recalibrated
from tests.support.seeded import photos

SHAPE = (3, 64, 64)


class Standardised(nn.Conv2d):
    def forward(self, x):
        kernel = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return F.conv2d(x, kernel / kernel.std((1, 2, 3), keepdim=True))


class Net(nn.Module):
    def __init__(self, before=lambda x: x, second=nn.Conv2d, padding=1):
        super().__init__()
        self.before = before
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, 2, padding), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Sequential(second(8, 12, 3, bias=False), nn.BatchNorm2d(12), nn.ReLU())
        self.last = nn.Conv2d(12, 4, 1)

    def forward(self, x):
        return self.last(self.second(self.first(self.before(x))))


def exported(changes, scaling):
    torch.manual_seed(0)
    model = recalibrated(Net(**changes), preprocessed(photos(SHAPE), **scaling))
    options = {"size": SHAPE[1:], "output": "net", "validate": False, "trust_cfg": True}
    return model, harness.export(model=model, **options, **scaling)


def assert_same_function(done, weights):
    images = photos(SHAPE, 1)
    with torch.no_grad():
        found, wanted = (harness.load(done.cfg, file)(images) for file in (weights, done.weights))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)


HIDDEN = {
    "flipped image": ({"before": lambda x: x.flip(1)}, IMAGENET),
    "flipped image, no padding": ({"before": lambda x: x.flip(1), "padding": 0}, IMAGENET),
    "rescaled image": ({"before": lambda x: x * 0.9 + 0.1}, IMAGENET),
    "standardised kernel": ({"second": Standardised}, {}),
    "weight norm": ({"second": lambda *a, **k: weight_norm(nn.Conv2d(*a, **k))}, {}),
}


@pytest.mark.parametrize(("changes", "scaling"), HIDDEN.values(), ids=HIDDEN)
def test_what_forward_changes_needs_the_model(here, changes, scaling):
    model, done = exported(changes, scaling)
    file = saved(model.state_dict())
    options = {"cfg": done.cfg, "output": "later.weights", "trust_cfg": True} | scaling
    with pytest.raises(BadInput):
        harness.convert(file, **options)
    harness.convert(file, model=model, **options)
    assert_same_function(done, "later.weights")


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    "scaling", [{}, IMAGENET, {"std": (0.5,)}, {"bgr": True}, IMAGENET | {"bgr": True}], ids=str
)
def test_the_input_options_alone_need_no_model(here, padding, scaling):
    model, done = exported({"padding": padding}, scaling)
    harness.convert(saved(model.state_dict()), cfg=done.cfg, output="later.weights", **scaling)
    assert_same_function(done, "later.weights")


def test_a_computed_kernel_cannot_go_back_into_its_model(here):
    model, done = exported({"second": Standardised}, {})
    with pytest.raises(BadInput, match="cannot be taken apart again"):
        harness.convert(done.weights, cfg=done.cfg, model=model, output="back.pth")
    harness.convert(done.weights, cfg=done.cfg, output="back.pth")
    harness.convert("back.pth", cfg=done.cfg, output="later.weights")
    assert_same_function(done, "later.weights")


def test_the_exported_cfg_remembers_the_epsilon(here):
    torch.manual_seed(0)
    model = Net()
    model.second[0].weight.data *= 0.05  # so that the epsilon matters
    model.second[1].eps = 1e-3
    recalibrated(model, photos(SHAPE))
    done = harness.export(model=model, size=SHAPE[1:], output="net", validate=False)
    harness.convert(saved(model.state_dict()), cfg=done.cfg, output="later.weights")
    assert_same_function(done, "later.weights")


def test_exported_weights_do_not_get_the_input_options_twice(here):
    _, done = exported({}, {"bgr": True})
    rewrite = {"cfg": done.cfg, "output": "again", "validate": False}
    with pytest.raises(BadInput, match="already"):
        harness.export(done.weights, **rewrite, bgr=True)
    assert_same_function(done, harness.export(done.weights, **rewrite).weights)

    harness.convert(done.weights, cfg=done.cfg, output="back.pth")
    with pytest.raises(BadInput, match="already"):
        harness.convert("back.pth", cfg=done.cfg, output="later.weights", bgr=True)
    harness.convert("back.pth", cfg=done.cfg, output="later.weights")
    assert_same_function(done, "later.weights")


def test_bgr_leaves_a_fourth_channel_in_place(here):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))
    colours = photos(SHAPE)
    rgba = torch.cat([colours, 1 - colours[:, 1:2].flip(3)], 1)
    bgra = rgba[:, [2, 1, 0, 3]]
    recalibrated(model, bgra)
    options = {"model": model, "size": SHAPE[1:], "output": "net", "validate": False}
    with pytest.raises(BadInput, match="pass bgr=True"):
        harness.export(**options)
    done = harness.export(**options, bgr=True)
    with torch.no_grad():
        found = harness.load(done.cfg, done.weights)(rgba)
        torch.testing.assert_close(found, model(bgra), rtol=0, atol=1e-4)
    harness.convert(saved(model.state_dict()), cfg=done.cfg, output="later.weights", bgr=True)
    assert Path("later.weights").read_bytes() == done.weights.read_bytes()
