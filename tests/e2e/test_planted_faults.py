"""The harness's own test of sensitivity. docs/checking.md has its table."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.formats import cfg as cfg_text
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.sample.model import ShapesYolo
from harness.verify.compare import TOLERANCE
from tests.support.common import (
    ASTRONAUT,
    CFG,
    CHECKPOINT,
    SCENE,
    cfg_file,
    converted,
    params_of,
    saved,
    state,
)
from tests.support.networks import conv
from tests.support.planted import faults
from tests.support.seeded import seeded_checkpoint


def verdict(result):
    return result.verdict, result.cause, result.first_bad_layer


def engine_disagreed(result):
    """Whatever the bytes and the graphs say. It is false if no engine ran."""
    return not all(image.agrees for image in result.images)


def errors(result):
    return np.array([layer.error for layer in result.layers], float)


# Darknet never reads past the last layer, and the others can stay within the tolerance.
BELOW_THE_ENGINE = ("extra bytes at the end", "rounded to half", "epsilon 1e-3 added")


@pytest.mark.parametrize(("which", "count", "shown"), [("demo", 51, 45), ("real", 51, 46)])
def test_faults_in_the_file(request, here, which, count, shown):
    checkpoint, cfg, image = CHECKPOINT, CFG, SCENE
    if which == "real":
        golden = request.getfixturevalue("golden")
        checkpoint, cfg, image = golden.checkpoint, golden.cfg, ASTRONAUT
    net = read_network(cfg)

    def checked(data):
        (here / "bad.weights").write_bytes(data)
        return harness.check(checkpoint, cfg=cfg, weights="bad.weights", images=image)

    # A plain copy is already a little off in the original, so a fault has to add to that.
    usual = errors(checked(converted(checkpoint, cfg, verbatim=True)))
    planted = list(faults(net, params_of(checkpoint, net)))
    seen_by_the_engine = []
    for fault in planted:
        result = checked(fault.data)
        assert verdict(result) == ("fail", fault.cause, fault.layer), (fault.name, result.message)
        (departing,) = np.nonzero(errors(result) > usual + TOLERANCE)
        if fault.name in BELOW_THE_ENGINE and not len(departing):
            continue
        is_route = fault.cause == "reversed-concat"
        first = net.readers[fault.layer][0].index if is_route else fault.layer
        assert departing[:1].tolist() == [first], fault.name
        seen_by_the_engine.append(fault)
    assert (len(planted), len(seen_by_the_engine)) == (count, shown)


def cfg_faults(net):
    """The key to change, in which layer, and the cause."""
    leaky = [layer for layer in net.layers if layer.options.get("activation") == "leaky"]
    for layer in (leaky[0], leaky[len(leaky) // 2], leaky[-1]):
        yield layer, {"activation": "relu"}, "activation"
        yield layer, {"activation": "relie"}, "activation"


@pytest.mark.parametrize("which", ["demo", "real"])
def test_faults_in_the_cfg(request, here, which):
    model, cfg, image = ShapesYolo(), CFG, SCENE
    model.load_state_dict(state())
    net = read_network(cfg)
    pool, *_ = (layer for layer in net.layers if layer.kind == "maxpool")
    more = [(pool, {"padding": 0, "size": 1}, "pool-size")]
    for head in net.heads:
        more.append((head, {"mask": "1,2"}, "anchors"))
        more.append((head, {"anchors": "20,20,36,36,52,52,80,80"}, "anchors"))
    if which == "real":
        golden = request.getfixturevalue("golden")
        model, image, more = harness.load(golden.cfg, golden.weights), ASTRONAUT, []
        net = read_network(golden.cfg)
    for layer, change, cause in [*cfg_faults(net), *more]:
        (here / "bad.cfg").write_text(cfg_text.edit(net.text, [(layer.section, change)]))
        result = harness.check(model=model, cfg="bad.cfg", images=image)
        assert verdict(result) == ("fail", cause, layer.index), result.message
        # A model that returns raw heads has no boxes of its own for darknet's to differ from.
        assert engine_disagreed(result) == (cause != "anchors")


class Preprocessing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.inner = change, ShapesYolo()
        self.inner.load_state_dict(state())

    def forward(self, x):
        return self.inner(self.change(x))


def _replaced(path, new):
    model = Preprocessing(lambda x: x)
    model.inner.set_submodule(path, copy.deepcopy(new))
    return model


@pytest.mark.parametrize(
    ("model", "cause", "layer"),
    [
        (lambda: Preprocessing(lambda x: x.flip(1)), "rgb-bgr", 0),
        (lambda: Preprocessing(lambda x: x * 255), "normalisation", 0),
        (lambda: Preprocessing(lambda x: (x - 0.45) / 0.22), "normalisation", 0),
        (lambda: _replaced("stem.0.2", nn.LeakyReLU(0.2)), "activation", 0),
        (lambda: _replaced("deep.1.2", nn.GELU()), "activation", 8),
        (lambda: _replaced("fine.0.2", nn.SiLU()), "activation", 19),
        (lambda: _replaced("lateral.1", nn.Upsample(None, 2, "bilinear")), "operation", 17),
        (
            lambda: _replaced("deep.2", nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3, 1))),
            "pool-padding",
            9,
        ),
    ],
)
def test_the_model_does_something_else(here, model, cause, layer):
    harness.convert(CHECKPOINT, cfg=CFG, output="plain.weights")
    result = harness.check(model=model(), cfg=CFG, weights="plain.weights", images=SCENE)
    assert verdict(result) == ("fail", cause, layer), result.message
    assert engine_disagreed(result)


def test_a_plain_copy_of_a_real_model(golden):
    result = harness.check(golden.checkpoint, cfg=golden.cfg, weights=golden.weights)
    assert result.cause == "bn-eps"
    assert engine_disagreed(result)
    assert "layout is right" in result.message
    again = {"weights": golden.weights, "tolerance": result.smallest_tolerance}
    assert harness.check(golden.checkpoint, cfg=golden.cfg, **again).passed


def test_a_transposed_matrix(here):
    cfg = cfg_file(conv(2) + "[connected] output=6 activation=relu " * 3)
    checkpoint, net = seeded_checkpoint(cfg, here), read_network(cfg)
    for layer in net.weighted[1:]:
        file = WeightsFile(harness.convert(checkpoint, cfg=cfg, output="good.weights").output)
        kernel = file.arrays(layer)["kernel"]
        kernel[:] = kernel.T.copy().reshape(kernel.shape)
        file.bytes.tofile("bad.weights")
        result = harness.check(checkpoint, cfg=cfg, weights="bad.weights")
        assert verdict(result) == ("fail", "connected-transposed", layer.index)
        assert result.layers[layer.index].error > TOLERANCE


@pytest.mark.parametrize("position", range(3))
def test_darknets_own_strided_fault(here, position):
    layers = [conv(4, 1, more=f"stride={1 + (i == position)}") for i in range(3)]
    cfg = cfg_file("".join(layers))
    checkpoint = seeded_checkpoint(cfg, here)
    done = harness.convert(checkpoint, cfg=cfg, output="net.weights")
    assert "pjreddie" not in done.runs_on
    result = harness.check(checkpoint, cfg=cfg, weights=done.output, engine="native")
    assert verdict(result) == ("fail", "strided-1x1", position)
    assert engine_disagreed(result)
    with pytest.raises(harness.BadInput, match=f"layer {position} .* ignores the stride"):
        harness.check(checkpoint, cfg=cfg, engine="native")


def test_noise_is_unknown_and_shows_evidence(here):
    tensors = state()
    tensors["deep.3.0.weight"] += 0.01 * torch.randn_like(tensors["deep.3.0.weight"])
    harness.convert(saved(tensors), cfg=CFG, output="other.weights")
    result = harness.demo(weights="other.weights")
    assert verdict(result) == ("fail", "unknown", 10)
    assert "48 of 48 filters" in result.message
    assert result.layers[10].key == "deep.3.0.weight"
    assert TOLERANCE < result.layers[10].error < np.inf
