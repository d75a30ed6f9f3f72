"""An exported cfg at another size computes what the model would, or is refused."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness import BadInput
from harness.formats.network import at_small_size, read_network
from tests.support.common import ASTRONAUT, passed
from tests.support.seeded import photos, resized, seeded

SIZE = (24, 24)
LARGER = (40, 40)
ODD = (25, 25)
RUN = {"images": ASTRONAUT, "engine": "opencv"}
ADVICE = "[Ee]xport the model again"


class Around(nn.Module):
    """One step between two convolutions."""

    def __init__(self, step):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, padding=1)
        self.step = step
        self.last = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.last(self.step(self.first(x)))


class SamePadding(nn.Conv2d):
    """As in ports from TensorFlow: an even side gets one zero, and an odd side gets two."""

    def forward(self, x):
        return super().forward(F.pad(x, [x.shape[3] % 2, 1, x.shape[2] % 2, 1]))


# Each step, with a size at which its layers compute something else.
BOUND = {
    "transposed convolution": (nn.ConvTranspose2d(4, 4, 2, 2), LARGER),
    "global max pool": (nn.AdaptiveMaxPool2d(1), LARGER),
    "sum": (lambda x: x.sum((2, 3), keepdim=True), LARGER),
    "adaptive pool": (nn.AdaptiveMaxPool2d(4), LARGER),
    "adaptive pool that does nothing": (nn.AdaptiveAvgPool2d(24), (48, 48)),
    "window that just covers the map": (nn.AvgPool2d(24), LARGER),
    "upsampling to a fixed size": (nn.Upsample(size=(48, 48)), (16, 16)),
    "division by the width": (lambda x: x / x.shape[3], LARGER),
    "pool that rounds up": (nn.MaxPool2d(2, 2, ceil_mode=True), ODD),
    "mirrored border": (nn.Conv2d(4, 4, 3, 2, 1, padding_mode="reflect"), ODD),
    "same padding": (SamePadding(4, 4, 3, 2), ODD),
}
FREE = {
    "global average": nn.AdaptiveAvgPool2d(1),
    "window that follows the map": lambda x: F.avg_pool2d(x, x.shape[2:]),
    "upsampling by a factor": nn.Upsample(scale_factor=2),
    "pool that rounds up": BOUND["pool that rounds up"][0],
    "mirrored border": BOUND["mirrored border"][0],
    "same padding": BOUND["same padding"][0],
}


def exported(step, size=SIZE, **options):
    model = seeded(lambda: Around(step), (3, *size))
    done = harness.export(model=model, size=size, output="net", **RUN, **options)
    passed(done)
    return model, done


def checked_alone(done, size):
    return harness.check(cfg=done.cfg, weights=done.weights, size=size, **RUN)


@pytest.mark.parametrize(("step", "size"), BOUND.values(), ids=BOUND)
def test_another_size_is_refused_and_a_new_export_has_it(here, step, size):
    _, done = exported(step)
    with pytest.raises(BadInput, match=ADVICE):
        checked_alone(done, size)
    exported(step, size)


@pytest.mark.parametrize("step", FREE.values(), ids=FREE)
def test_layers_that_hold_at_another_size_take_it(here, step):
    model, done = exported(step)
    passed(checked_alone(done, LARGER))
    x = photos((3, *LARGER), 1)
    found = harness.load(done.cfg, done.weights)(x)
    torch.testing.assert_close(found.flatten(), model(x).flatten(), atol=1e-4, rtol=1e-4)


def test_an_edited_size_is_refused(here):
    _, done = exported(BOUND["sum"][0])
    with pytest.raises(BadInput, match=f"24×24.*40×40.*{ADVICE}"):
        harness.load(resized(done.cfg, Path(), 40), done.weights)


def test_the_loaded_module_and_its_export_keep_the_limit(here):
    _, done = exported(BOUND["sum"][0])
    with pytest.raises(BadInput, match=ADVICE):
        harness.load(done.cfg, done.weights)(photos((3, *LARGER), 1))
    again = harness.export(done.weights, cfg=done.cfg, output="again", **RUN)
    with pytest.raises(BadInput, match=ADVICE):
        checked_alone(again, LARGER)


def test_a_cfg_without_the_comment_still_opens(here):
    _, done = exported(BOUND["sum"][0])
    text, count = re.subn("; only for .*", "", done.cfg.read_text())
    done.cfg.write_text(text)
    assert count
    passed(checked_alone(done, SIZE))


def test_our_own_small_runs_keep_the_size(here):
    _, done = exported(BOUND["sum"][0], (256, 256))
    net = read_network(done.cfg)
    assert at_small_size(net) is net


def test_training_at_random_sizes_is_advised_against_and_refused(here):
    model, done = exported(BOUND["sum"][0], for_training=True)
    assert any("random=" in note for note in done.notes)
    text = done.cfg.read_text()
    options = {"cfg": "mine.cfg", "output": "mine.weights", "for_training": True}
    Path("mine.cfg").write_text(text.replace("[net]", "[net]\nrandom=1"))
    with pytest.raises(BadInput, match="Set random=0"):
        harness.convert(model, **options)
    Path("mine.cfg").write_text(text.replace("[net]", "[net]\nrandom=0"))
    assert harness.convert(model, **options)
