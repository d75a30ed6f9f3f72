"""The .weights format, `inspect`, and the way back to PyTorch."""

import contextlib
import struct
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import harness
from harness import BadInput
from harness.formats.network import read_network
from harness.formats.params import (
    EXACT_VARIANCE,
    OPENCV_EPS,
    Params,
    as_original_cpu,
    scaled_back,
    stored,
)
from harness.sample.model import ShapesYolo
from harness.verify.faults import wrong_filters
from tests.support import detectors
from tests.support.common import CFG, CHECKPOINT, cfg_file, converted, saved, state
from tests.support.networks import conv, fixed, random_network
from tests.support.seeded import photos, seeded, seeded_checkpoint


def back(data, cfg=CFG, **options):
    Path("in.weights").write_bytes(data)
    harness.convert("in.weights", cfg=cfg, output="back.pth", **options)
    return torch.load("back.pth", weights_only=True)


def test_the_layout(here):
    tensors, data = state(), converted(verbatim=True)
    keys = ["1.bias", "1.weight", "1.running_mean", "1.running_var", "0.weight"]
    first = b"".join(tensors[f"stem.0.{key}"].numpy().tobytes() for key in keys)
    last = b"".join(tensors[f"fine.1.{key}"].numpy().tobytes() for key in ("bias", "weight"))
    assert data.startswith(struct.pack("<iiiQ", 0, 2, 0, 0) + first)
    assert data.endswith(last)


def test_the_golden_pair(here, golden):
    data = converted(golden.checkpoint, golden.cfg, verbatim=True)
    assert data[20:] == golden.weights.read_bytes()[20:]


def test_a_wide_header_that_says_it_is_narrow_is_reported(here):
    (here / "a.weights").write_bytes(bytes(20) + converted()[20:])
    assert "darknet reads 16 bytes and shifts" in harness.inspect("a.weights", cfg=CFG).problem


def test_both_header_sizes_give_the_same_tensors(here):
    narrow, wide = back(struct.pack("<4i", 0, 1, 0, 7) + converted()[20:]), back(converted())
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)


def test_a_convolution_at_the_end_of_a_cfg_is_written_too(here):
    cfg = cfg_file(conv(2) + conv(5, 1, "linear", ""))
    assert len(converted(seeded_checkpoint(cfg, here), cfg)) == 20 + 4 * (8 + 54 + 5 + 10)


def test_a_partial_file_is_read_under_any_name(here, shared):
    stem = shared / "models/mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest"
    done = harness.convert(f"{stem}.conv.57", cfg=f"{stem}-voc.cfg", output="part.pth")
    assert max(done.layers) < 57
    assert "leaves out layers" in done.notes[-1]
    with pytest.warns(UserWarning, match="initialised"):
        harness.load(f"{stem}-voc.cfg", f"{stem}.conv.57")


def test_other_classes_a_cut_off_file_and_a_web_page_get_their_own_messages(here):
    harness.adapt(CHECKPOINT, cfg=CFG, classes=80, output="eighty")
    with pytest.raises(BadInput, match="would fit classes=3, not 80"):
        back(converted(), "eighty.cfg")
    with pytest.raises(BadInput, match="would fit classes=3 and filters=16"):
        converted(cfg="eighty.cfg")
    with pytest.raises(BadInput, match=r"ends inside layer .* cut off"):
        back(converted()[:300_001])
    with pytest.raises(BadInput, match="found an HTML page"):
        back(b"<!DOCTYPE html><html>Quota exceeded</html>")


def test_inspect_finds_nan(here):
    data = bytearray(converted())
    data[-4:] = struct.pack("<f", np.nan)
    (here / "a.weights").write_bytes(data)
    assert (
        "layer 20 [convolutional]: kernel holds NaN"
        in harness.inspect("a.weights", cfg=CFG).problem
    )
    assert f"byte {len(data) - 4:,}" in harness.inspect("a.weights").problem
    assert harness.inspect("out.weights", cfg=CFG).rows[0][4] == "20"


def test_every_real_file_goes_there_and_back(here, shared):
    for path in (paths := list((shared / "models").rglob("*.weights"))):
        cfg = path.with_suffix(".cfg")
        harness.convert(path, cfg=cfg, output="a.safetensors", verbatim=True)
        assert path.read_bytes().endswith(converted("a.safetensors", cfg, verbatim=True)[20:])
    assert len(paths) == 6


@pytest.mark.parametrize("body", fixed("alexeyab").values(), ids=fixed("alexeyab"))
def test_every_kind_goes_there_and_back(here, body):
    cfg = cfg_file(body, 64, 32)
    data = converted(seeded_checkpoint(cfg, here), cfg)
    harness.load(cfg).load_state_dict(back(data, cfg))
    assert converted("back.pth", cfg, verbatim=True) == data


@given(random_network(), st.integers(0, 99))
def test_any_network_goes_there_and_back(network, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cfg = cfg_file(*network)
        payload = np.random.default_rng(seed).uniform(0.1, 1, read_network(cfg).floats)
        data = struct.pack("<iiiQ", 0, 2, 0, 0) + payload.astype("<f4").tobytes()
        back(data, cfg)
        assert converted("back.pth", cfg, verbatim=True) == data


@given(st.binary(max_size=40), st.integers(-30, 30), st.sampled_from([b"", b"\0\0\0\0\2\0\0\0"]))
def test_damaged_weights_are_read_or_refused(start, extra, version):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cfg = cfg_file(conv(1) + "[connected] output=1", 2, 2)
        size = max(0, 20 + 4 * read_network(cfg).floats + extra)
        Path("a.weights").write_bytes((version + start).ljust(size, b"\0")[:size])
        with contextlib.suppress(BadInput):
            harness.inspect("a.weights")
            assert harness.inspect("a.weights", cfg=cfg).problem or extra in (0, -4)


def _with_variance(layer, variance, eps):
    arrays = {name: np.ones(shape, np.float32) for name, shape in layer.arrays.items()}
    return Params(arrays | {"variance": arrays["variance"] * variance}, eps)


@given(
    st.floats(-40, 30),
    st.sampled_from([1e-30, 1e-5, 1e-4, 1e-3]),
    st.sampled_from([(EXACT_VARIANCE, 2e-7), (1.0, 1e-5)]),
)
def test_every_forks_batch_norm_formula_gives_pytorchs_gain(exponent, eps, promise):
    least_variance, error = promise
    layer = read_network(CFG).layers[0]
    params = _with_variance(layer, 10**exponent, eps)
    written = Params(stored(layer, replace(params, least_variance=least_variance)))
    for name in ("gamma", "beta"):
        assert np.array_equal(written.arrays[name], params.arrays[name])
    for read in (written, as_original_cpu(written), Params(written.arrays, OPENCV_EPS)):
        np.testing.assert_allclose(
            read.fused().arrays["kernel"], params.fused().arrays["kernel"], error
        )


@pytest.mark.parametrize("least_variance", [1e-4, 1e-2, 1.0])
def test_a_file_with_a_milder_scale_is_right_too(least_variance):
    layer = read_network(CFG).layers[0]
    params = _with_variance(layer, 1e-4, 1e-5)
    milder = stored(layer, replace(params, least_variance=least_variance))
    assert not wrong_filters(layer, milder, params).size


@given(st.floats(-12, 3), st.floats(-6, 2))
def test_scaling_back_keeps_the_function(variance_exponent, kernel_exponent):
    layer = read_network(CFG).layers[0]
    params = _with_variance(layer, 10**variance_exponent, 1e-5)
    params.arrays["kernel"] *= 10**kernel_exponent
    back = scaled_back(Params(stored(layer, params)))
    assert 0 < back.arrays["variance"].min() <= stored(layer, params)["variance"].min()
    for name, array in params.fused().arrays.items():
        np.testing.assert_allclose(back.fused().arrays[name], array, 1e-5, 1e-6)


@pytest.mark.parametrize("keys", [{"model": ShapesYolo}, {"template": CHECKPOINT}])
def test_back_under_the_users_keys(here, keys):
    (here / "a.weights").write_bytes(converted(verbatim=True))
    harness.convert("a.weights", cfg=CFG, output="b.safetensors", **keys)
    model = ShapesYolo()
    model.load_state_dict(load_file("b.safetensors"))
    torch.testing.assert_close(
        dict(model.named_parameters()), {k: state()[k] for k, _ in model.named_parameters()}
    )


def test_back_keeps_a_templates_wrapping(here):
    template = saved({"model": {f"module.{k}": v for k, v in state().items()}})
    assert list(back(converted(), template=template)["model"]) == [f"module.{k}" for k in state()]


def test_back_through_reversed_concatenations_and_another_epsilon(here, shared):
    def build():
        model = detectors.yolov7_tiny()
        model.model[-1] = detectors.Detect((128, 256, 512))
        return model

    model, cfg, x = seeded(build, entries=85), shared / "cfg/yolov7-tiny.cfg", photos((3, 96, 96))
    again = build().eval()
    again.load_state_dict(back(converted(None, cfg, model=model), cfg, model=build))
    torch.testing.assert_close(again(x)[1], model(x)[1], rtol=0, atol=2e-3)


def test_load_gives_a_trainable_module(here):
    converted()
    module, own, x = harness.load(CFG, "out.weights"), ShapesYolo().eval(), photos((3, 192, 192))
    own.load_state_dict(state())
    torch.testing.assert_close(module(x), own(x), rtol=0, atol=2e-3)
    sum(head.square().mean() for head in module.train()(x)).backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
