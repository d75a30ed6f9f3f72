"""Operations that darknet has no layer for, and that `export` builds from those it has."""

import contextlib
import math
import tempfile

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm import layers
from torch import nn
from torch.nn import functional as F

import harness
from harness.formats.network import read_network
from tests.support.common import ASTRONAUT, cfg_file, passed
from tests.support.families import assert_files_compute
from tests.support.modules import Net
from tests.support.seeded import photos, seeded

NEWER = {"alexeyab", "hank", "opencv"}


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(*parts, channels=12, size=(20, 14)):
    """The parts after a convolution, and checked twice: by the verdict and by OpenCV alone."""
    stem = nn.Conv2d(3, channels, 3, padding=1), nn.BatchNorm2d(channels)
    shape = 3, size[1], size[0]
    model = seeded(lambda: nn.Sequential(*stem, *parts), shape)
    done = harness.export(model=model, size=size, output="net", images=ASTRONAUT, engine="opencv")
    passed(done)
    assert set(done.runs_on) >= NEWER
    assert_files_compute(model, done, shape)
    return done, model


def exported_elsewhere(*parts, **options):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exported(*parts, **options)


def _spatial_gate(x):
    """As most copies of CBAM write it."""
    return x * (torch.max(x, 1, keepdim=True)[0] - x.mean(1).unsqueeze(1)).sigmoid()


def _two_branches(x):
    """As the first SK-Net code writes it."""
    both = torch.cat([x.unsqueeze(1), x.relu().unsqueeze(1)], 1)
    return (both * both.mean((3, 4), keepdim=True).softmax(1)).sum(1)


GATES = {
    "ECA": lambda: layers.EcaModule(12),
    "ECA with a bias and two layers": lambda: layers.EcaModule(12, use_mlp=True, rd_channels=8),
    "CBAM": lambda: layers.cbam.CbamModule(12, rd_channels=4),
    "light CBAM": lambda: layers.cbam.LightCbamModule(12, rd_channels=4),
    "spatial gate": lambda: Doing(_spatial_gate),
    "split attention": lambda: layers.SplitAttn(12, 12, norm_layer=nn.BatchNorm2d),
    "split attention in groups": lambda: layers.SplitAttn(12, 12, groups=2),
    "selective kernel": lambda: layers.SelectiveKernel(12, 12, [3, 5], keep_3x3=False),
    "two branches": lambda: Doing(_two_branches),
    "softmax of two channels": lambda: nn.Sequential(nn.Conv2d(12, 2, 1), nn.Softmax(1)),
    "sums": lambda: Doing(lambda x: x.sum(1, keepdim=True) * x * x.sum((2, 3), keepdim=True)),
}


@pytest.mark.parametrize("name", GATES)
def test_a_gate(here, name):
    exported(GATES[name]())


@pytest.mark.parametrize("channels", [1, 2, 7, 21, 64])
def test_the_largest_channel(here, channels):
    exported(Doing(lambda x: (x - 1).amax(1, keepdim=True)), channels=channels)


sides = st.tuples(st.integers(4, 20), st.integers(4, 20))


@settings(max_examples=15)
@given(st.sampled_from(["reflect", "replicate"]), st.integers(3, 4), st.integers(1, 3), sides)
def test_a_mirrored_or_repeated_border(mode, kernel, stride, size):
    exported_elsewhere(nn.Conv2d(12, 6, kernel, stride, 1, groups=2, padding_mode=mode), size=size)


@pytest.mark.parametrize(
    ("kernel", "stride", "options", "size"),
    [
        (2, 2, {}, (16, 16)),
        (2, 2, {"groups": 3}, (20, 12)),
        (3, 3, {}, (7, 10)),
        (4, 2, {"padding": 1}, (26, 13)),
        (3, 2, {"padding": 1, "output_padding": 1}, (8, 24)),
        (3, 1, {}, (9, 5)),
        (4, 4, {"bias": False}, (1, 1)),
    ],
)
def test_a_transposed_convolution(here, kernel, stride, options, size):
    layer = nn.ConvTranspose2d(12, 6, kernel, stride, **options)
    exported(layer, nn.BatchNorm2d(6), nn.ReLU(), size=size)


@settings(max_examples=10)
@given(st.integers(2, 8), st.tuples(st.integers(2, 9), st.integers(2, 9)))
def test_bilinear_upsampling(factor, size):
    exported_elsewhere(nn.Upsample(scale_factor=factor, mode="bilinear"), size=size)


@pytest.mark.parametrize("size", [(2, 2), (4, 4), (6, 10), (22, 18)])
def test_any_adaptive_average_before_a_linear_layer(here, size):
    pools = nn.MaxPool2d(2), nn.AdaptiveAvgPool2d((7, 4))
    exported(*pools, nn.Flatten(), nn.Linear(12 * 28, 9), size=size)


def test_a_map_flattened_channels_last_only_permutes_the_linear_layer(here):
    flatten = Doing(lambda x: x.permute(0, 2, 3, 1).flatten(1))
    done, _ = exported(flatten, nn.Linear(48 * 20 * 14, 5), channels=48)
    assert len(read_network(done.cfg).layers) == 2


def test_opencv_is_not_claimed_for_a_depthwise_kernel_on_one_row(here):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8))
    low = harness.export(model=model, size=(5, 1), output="low", validate=False)
    assert "opencv" not in low.runs_on
    net = cv2.dnn.readNetFromDarknet(str(low.cfg), str(low.weights))
    net.setInput(np.ones((1, 3, 1, 5), np.float32))
    assert not np.allclose(net.forward(), model(torch.ones(1, 3, 1, 5)).detach(), atol=1e-3)
    passed(harness.export(model=model, size=(5, 2), output="net", engine="opencv"))


def _shuffle(x, groups=2):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _focus(x):
    return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def _blocks_first(x):
    blocks = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


MOVES = {
    "shuffle": _shuffle,
    "shuffle of three": lambda x: _shuffle(x, 3),
    "half of a shuffle": lambda x: _shuffle(x).chunk(2, 1)[1],
    "every other channel": lambda x: x[:, 1::2],
    "two thirds": lambda x: x[:, x.shape[1] // 3 :],
    "focus": _focus,
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "space to depth": _blocks_first,
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_channels_costs_weights_in_proportion(here, name):
    channels = 480
    done, _ = exported(nn.SiLU(), Doing(MOVES[name]), channels=channels, size=(6, 4))
    _, *copies = read_network(done.cfg).weighted
    assert sum(math.prod(layer.arrays["kernel"]) for layer in copies) <= 16 * channels


@pytest.mark.parametrize("name", ["shuffle", "half of a shuffle"])
def test_a_convolution_absorbs_a_shuffle(here, name):
    width = MOVES[name](torch.zeros(1, 96, 1, 1)).shape[1]
    done, _ = exported(nn.SiLU(), Doing(MOVES[name]), nn.Conv2d(width, 5, 3), channels=96)
    assert len(read_network(done.cfg).weighted) == 2


@settings(max_examples=25)
@given(st.data())
def test_any_choice_of_channels(data):
    """Made of strided runs, so that the cheap forms are met as well as the plain one."""
    steps = st.tuples(st.sampled_from([0, 1, 24, 48, 72]), st.integers(1, 2))
    runs = [
        torch.arange(first, first + 24 * step, step) % 96
        for first, step in data.draw(st.lists(steps, min_size=1, max_size=4))
    ]
    channels = torch.stack(runs, data.draw(st.integers(0, 1))).flatten()
    after = data.draw(st.sampled_from([nn.Identity(), nn.Conv2d(len(channels), 4, 1)]))
    exported_elsewhere(nn.SiLU(), Doing(lambda x: x[:, channels]), after, channels=96, size=(3, 2))


def test_a_cfg_with_several_layers_or_one_for_a_gate_and_a_shuffle_converts(here):
    gate = Net(lambda self, x: x * self.gate(x).sigmoid(), gate=nn.Conv2d(4, 1, 1))
    gate.last = nn.Conv2d(4, 96, 1)
    model = seeded(lambda: nn.Sequential(gate, nn.SiLU(), Doing(_shuffle)), (3, 16, 16))
    several = harness.export(model=model, size=(16, 16), output="net", validate=False).cfg
    one = cfg_file(
        "[convolutional] batch_normalize=1 filters=4 size=3 pad=1 activation=linear "
        "[convolutional] filters=1 activation=logistic [scale_channels] from=0 scale_wh=1 "
        "[convolutional] filters=96 activation=swish [convolutional] filters=96 activation=linear",
        path="one.cfg",
    )
    images = photos((3, 16, 16))
    for cfg in (several, one):
        weights = harness.convert(None, model=model, cfg=cfg, output="again.weights").output
        torch.testing.assert_close(harness.load(cfg, weights)(images), model(images))
