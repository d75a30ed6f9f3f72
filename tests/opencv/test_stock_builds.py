"""Exports avoid the default builds' faults. DARKNET_HARNESS_DARKNET runs these in such a build."""

import copy

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.formats.network import read_network
from harness.tracing.writing.workarounds import SWISH_FLOOR, swish_layers
from tests.support.common import ASTRONAUT, NEWER_ENGINE, converted, passed, saved
from tests.support.seeded import photos, seeded

SHAPE = (3, 64, 64)
NEWER_FORKS = {"alexeyab", "hank", "opencv"}


def detector(*middle):
    def build():
        stem = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16)]
        return nn.Sequential(*stem, *middle, nn.Conv2d(16, 7, 3, 2, 1))

    return seeded(build, SHAPE, entries=7)


def exported(model, **options):
    head = {"anchors": [20, 20], "decode": "v3"}
    return harness.export(
        model=model, size=(64, 64), output="net", images=ASTRONAUT, **head | options
    )


def assert_converts_again(model, export):
    """With the exported cfg, from the model and from its checkpoint alone, and back to both."""
    assert passed(
        harness.check(model=model, cfg=export.cfg, weights=export.weights, **NEWER_ENGINE)
    )
    checkpoint = saved(model.state_dict())
    assert converted(checkpoint, export.cfg) == export.weights.read_bytes()
    for keys in ({"template": checkpoint}, {"model": model}):
        harness.convert(export.weights, cfg=export.cfg, output="back.pth", **keys)
        back = copy.deepcopy(model)
        back.load_state_dict(torch.load("back.pth"))
        torch.testing.assert_close(back(photos(SHAPE)), model(photos(SHAPE)), atol=1e-3, rtol=1e-4)


def with_low_inputs(lowest):
    """The first swish gets down to about `lowest` on photographs, and the second stays near 0."""
    model = detector(nn.SiLU(), nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.SiLU())
    with torch.no_grad():
        model[1].bias[0] = lowest
        model[4].weight *= 0.1
    return model


@pytest.mark.parametrize("lowest", [-30, -200])
def test_only_a_swish_that_comes_near_the_overflow_gets_a_floor(here, lowest):
    model = with_low_inputs(lowest)
    done = exported(model, **NEWER_ENGINE)
    assert passed(done.result)
    assert set(done.runs_on) == NEWER_FORKS

    inputs = {}
    loaded = harness.load(done.cfg, done.weights)
    list(loaded.outputs(photos(SHAPE), lambda layer, x: inputs.update({layer.index: x})))
    floored, plain = swish_layers(read_network(done.cfg))
    assert inputs[floored.index].min() == SWISH_FLOOR
    assert plain["batch_normalize"]
    assert_converts_again(model, done)


@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(5, 1, 2), nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(2, 2, 1)],
    ids=["size 5", "size 3", "stride 2"],
)
def test_a_pool_is_padded_beforehand_even_if_its_input_is_far_below_zero(here, pool):
    model = detector(pool)
    with torch.no_grad():
        model[1].bias[:8] = -500
        model[3].weight[:, :8] /= 500
    done = exported(model, **NEWER_ENGINE)
    assert passed(done.result)
    assert set(done.runs_on) == {"pjreddie", *NEWER_FORKS}
    pools = [layer for layer in read_network(done.cfg).layers if layer.kind == "maxpool"]
    assert [layer["padding"] for layer in pools] == [0]
    assert_converts_again(model, done)


def test_for_opencv_alone_neither_is_written_around(here):
    model = with_low_inputs(-200)
    model.insert(3, nn.MaxPool2d(3, 1, 1))
    done = exported(model, target="opencv", engine="opencv", trust_cfg=True)
    assert done.runs_on == ["opencv"]
    assert len(read_network(done.cfg).layers) == 5


@pytest.mark.parametrize(
    "lacking",
    [nn.LeakyReLU(0.01), nn.Hardtanh(), nn.Conv2d(16, 16, 3, padding=2, dilation=2)],
    ids=["a slope of 0.01", "hardtanh", "dilation"],
)
def test_what_opencv_lacks_is_rewritten_for_it(here, lacking):
    model = nn.Sequential(*detector(lacking), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    done = harness.export(
        model=model, size=(64, 64), output="net", target="opencv", engine="opencv"
    )
    assert passed(done.result).engine == "opencv"
    net = cv2.dnn.readNetFromDarknet(str(done.cfg), str(done.weights))
    image = photos(SHAPE, 1)
    net.setInput(image.numpy())
    assert np.allclose(net.forward().ravel(), model(image).detach().ravel(), atol=1e-4)


def test_a_slope_that_the_original_has_stays_one_layer_by_default(here):
    done = exported(detector(nn.LeakyReLU(0.01)), validate=False)
    assert "activation=relie" in done.cfg.read_text()


class TwoMaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.depth = nn.Conv2d(8, 1, 1)
        self.mask = nn.Conv2d(8, 2, 3, 2, 1)

    def forward(self, x):
        features = self.body(x)
        return {"depth": self.depth(features), "mask": self.mask(features).sigmoid(), "x": features}


def test_several_outputs_are_each_compared_and_each_returned_by_opencv(here):
    model = seeded(TwoMaps, SHAPE)
    done = harness.export(model=model, size=(64, 64), output="net", **NEWER_ENGINE)
    assert passed(done.result)
    net = cv2.dnn.readNetFromDarknet(str(done.cfg), str(done.weights))
    image = photos(SHAPE, 1)
    net.setInput(image.numpy())
    features, depth, mask = net.forward(net.getUnconnectedOutLayersNames())
    again = harness.export(done.weights, cfg=done.cfg, output="again", **NEWER_ENGINE)
    assert len(read_network(again.cfg).outputs) == 3
    with torch.no_grad():
        assert np.allclose(features, model(image)["x"], atol=1e-5)
        assert np.allclose(depth, model(image)["depth"], atol=1e-5)
        assert np.allclose(mask, model(image)["mask"], atol=1e-5)
        model.depth.weight *= -1
    wrong = harness.check(model=model, cfg=done.cfg, weights=done.weights, **NEWER_ENGINE)
    assert (wrong.verdict, wrong.first_bad_layer) == ("fail", 3)
