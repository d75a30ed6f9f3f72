"""PyTorch code seldom orders a passthrough layer's values as darknet's [reorg] does."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness import BadInput
from harness.sample.model import block
from tests.support.common import ASTRONAUT, cfg_file, passed, saved
from tests.support.retrained import fused
from tests.support.seeded import photos, seeded

SHAPE = (3, 64, 64)


def as_darknet(x):
    n, c, h, w = x.shape
    return x.reshape(n, c // 4, h, 2, w, 2).permute(0, 3, 5, 1, 2, 4).reshape(n, -1, h // 2, w // 2)


def by_phase(x):
    """What the view and transpose of YOLOv2's ports amount to."""
    return torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)


def unshuffled(x):
    return F.pixel_unshuffle(x, 2)


class Passthrough(nn.Module):
    def __init__(self, reorg):
        super().__init__()
        self.reorg = reorg
        self.stem = nn.Sequential(block(3, 8, 3, 2), block(8, 16, 3, 2))
        self.head = nn.Sequential(block(64, 48, 3), nn.Conv2d(48, 4, 1))

    def forward(self, x):
        return self.head(self.reorg(self.stem(x)))


def trained(reorg):
    return seeded(lambda: Passthrough(reorg), SHAPE)


def passthrough_cfg(kind="reorg"):
    conv = "[convolutional] batch_normalize=1 size=3 pad=1 activation=leaky"
    body = f"{conv} filters=8 stride=2 {conv} filters=16 stride=2 [{kind}] stride=2 "
    body += f"{conv} filters=48 stride=1 [convolutional] filters=4 size=1 activation=linear"
    return cfg_file(body, *SHAPE[1:])


@torch.no_grad()
def assert_same_function(model, cfg, weights):
    images = photos(SHAPE, 2)
    torch.testing.assert_close(harness.load(cfg, weights)(images), model(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["reorg", "reorg3d"])
def test_pixel_unshuffle_is_found_and_can_be_exported(here, kind):
    model = trained(unshuffled)
    file = saved(model.state_dict())
    with pytest.raises(BadInput, match=r"layer 2 .* pixel_unshuffle.* `export\(model=\.\.\.\)`"):
        harness.convert(file, cfg=passthrough_cfg(kind), output="out.weights")
    passed(harness.export(file, model=model, size=SHAPE[1:], output="new", images=ASTRONAUT))
    assert_same_function(model, "new.cfg", "new.weights")


def test_pixel_unshuffle_fails_a_check_also_as_a_lone_file(here):
    cfg = passthrough_cfg()
    file = saved(trained(unshuffled).state_dict())
    forced = harness.convert(file, cfg=cfg, output="out.weights", trust_cfg=True)
    assert any("--trust-cfg overrode" in note for note in forced.notes)
    for source in (file, forced.output):
        result = harness.check(source, cfg=cfg, images=ASTRONAUT)
        assert (result.passed, result.cause, result.first_bad_layer) == (False, "operation", 2)


def test_the_usual_port_is_refused_with_the_layer_that_it_equals(here):
    model = trained(by_phase)
    file = saved(model.state_dict())
    cfg = passthrough_cfg()
    with pytest.raises(BadInput, match="cannot tell whether the training code") as refusal:
        harness.check(file, cfg=cfg, images=ASTRONAUT)
    section, line = re.search(r"write (\S+) at line (\d+)", str(refusal.value)).groups()
    lines = cfg.read_text().splitlines()
    lines[int(line) - 1] = section
    Path("advised.cfg").write_text("\n".join(lines) + "\n")
    done = harness.convert(file, cfg="advised.cfg", output="out.weights")
    assert_same_function(model, "advised.cfg", done.output)
    assert any("order of the pixels in layer 2" in claim.detail for claim in done.assumed)


def test_without_statistics_reorg3d_is_a_guess_too(here):
    model = fused(trained(by_phase))
    options = {"cfg": passthrough_cfg("reorg3d"), "output": "out.weights", "std": (1,)}
    with pytest.raises(BadInput, match="cannot tell whether the training code"):
        harness.convert(saved(model.state_dict()), **options)
    harness.convert("model.pth", trust_cfg=True, **options)
    assert_same_function(model, options["cfg"], "out.weights")


def test_darknets_own_order_passes_once_it_is_confirmed_or_under_our_keys(here):
    model = trained(as_darknet)
    file = saved(model.state_dict())
    options = {"cfg": passthrough_cfg(), "images": ASTRONAUT}
    with pytest.raises(BadInput, match=r"`model`.*trust_cfg=True"):
        harness.check(file, **options)
    passed(harness.check(file, model=model, **options))
    passed(harness.check(file, trust_cfg=True, output="out.weights", **options))
    assert_same_function(model, options["cfg"], "out.weights")

    passed(harness.check("out.weights", **options))
    harness.convert("out.weights", cfg=options["cfg"], output="back.pth")
    passed(harness.check("back.pth", **options))
