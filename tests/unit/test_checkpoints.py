"""Checkpoints as people have them."""

import argparse
import collections
import json
import os
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import harness
from harness import BadInput
from harness.facts import Fact
from harness.formats.network import read_network
from harness.sample.model import ShapesYolo
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from tests.support import detectors
from tests.support.common import (
    CFG,
    CHECKPOINT,
    cfg_file,
    cli,
    converted,
    params_of,
    sample,
    saved,
    state,
)
from tests.support.retrained import confirmed_mapping, edited_as_advised, fused
from tests.support.seeded import photos, seeded


def each(change, tensors=None):
    return {k: change(v) if v.is_floating_point() else v for k, v in (tensors or state()).items()}


def prefixed(prefix):
    return {prefix + key: value for key, value in state().items()}


class AttributeDict(dict):
    pass


SAME = {
    "model": lambda: {"model": state(), "epoch": 3, "optimizer": {"state": {0: state()}}},
    "state_dict": lambda: {"state_dict": prefixed("net."), "hyper": AttributeDict(lr=1)},
    "module": lambda: prefixed("module."),
    "compiled": lambda: prefixed("_orig_mod.module."),
    "profiled": lambda: state() | {"total_ops": torch.ones(1), "stem.total_params": torch.ones(1)},
    "numpy": lambda: {"model": state(), "best": np.float64(0.5), "curve": np.arange(3)},
    "namespace": lambda: {
        "net": state(),
        "a": argparse.Namespace(p=Path()),
        "d": collections.defaultdict(list, a=[]),
    },
    "no ema": lambda: {"model": state(), "ema": None},
    "double": lambda: each(torch.Tensor.double),
    "channels last": lambda: each(
        lambda t: t.to(memory_format=torch.channels_last) if t.ndim == 4 else t
    ),
    "nameless": lambda: {f"t{i}": value for i, value in enumerate(state().values())},
    "sorted": lambda: dict(sorted(state().items())),
    "heads last": lambda: dict(
        sorted(
            state().items(),
            key=lambda kv: {"coarse.1": 2, "fine.1": 1}.get(kv[0].rpartition(".")[0], 0),
        )
    ),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("make", SAME.values(), ids=SAME)
def test_every_way_of_saving_a_checkpoint_converts_to_the_same_bytes(here, make, zipped):
    file = saved(make(), "model.pth.tar", _use_new_zipfile_serialization=zipped)
    assert converted(file) == converted()


def test_safetensors(here):
    save_file(state(), "model.safetensors")
    assert converted("model.safetensors") == converted()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_the_ema_is_chosen_over_the_model(here, dtype):
    ema = each(lambda t: (t * 1.01).to(dtype))
    file = saved({"model": each(lambda t: t.to(dtype)), "ema": ema})
    notes = harness.convert(file, cfg=CFG, output="a.weights").notes
    assert "EMA" in notes[0]
    assert "to float32" in notes[1]
    assert converted(file) == converted(saved(each(torch.Tensor.float, ema), "b.pt"))
    assert converted(file) != converted(file, entry="model")


def test_nesting_that_multiplies_is_refused(here):
    nest = {}
    for _ in range(5):
        nest = dict.fromkeys(map(str, range(200)), nest)
    with pytest.raises(BadInput, match="past the limit"):
        converted(saved(nest))


def test_several_models_need_a_choice(here):
    file = saved({"student": state(), "teacher": state()})
    with pytest.raises(BadInput, match="`entry`"):
        converted(file)
    assert converted(file, entry="teacher") == converted()
    done = cli("inspect", file, "--cfg", CFG, "--entry", "teacher")
    assert done.returncode == 0
    assert "stem.0.0.weight" in done.stdout


def pickled_without_its_code(model, monkeypatch):
    module = types.ModuleType("gone")
    module.Net = model.__class__ = type("Net", (nn.Module,), {"__module__": "gone"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", module)
        return saved({"model": model})


def test_a_pickled_model_without_its_code_converts_with_its_own_epsilon(here, monkeypatch):
    model = ShapesYolo()
    model.load_state_dict(state())
    for part in model.modules():
        part.eps = 1e-3
    file = pickled_without_its_code(model, monkeypatch)
    assert converted(file) == converted(bn_eps=1e-3) != converted()
    with pytest.raises(BadInput, match=r"epsilon 0\.001"):
        converted(file, model=ShapesYolo)


def test_a_pickled_activation_that_the_cfg_lacks(here, monkeypatch):
    model = ShapesYolo()
    model.load_state_dict(state())
    model.stem[1][2] = nn.SiLU()
    with pytest.raises(BadInput, match=r"layer 1 .* the pickled model swish"):
        converted(pickled_without_its_code(model, monkeypatch))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "call", [(os.mkdir, ("ran",)), (exec, ("open('ran', 'w')",)), (Path.touch, (Path("ran"),))]
)
def test_no_pickled_code_runs(here, call, zipped):
    trap = type("Trap", (), {"__reduce__": lambda self: call})()
    file = saved({"model": state(), "x": trap}, _use_new_zipfile_serialization=zipped)
    try:
        assert converted(file) == converted()
    except BadInput as error:
        assert "state_dict()" in str(error)
    assert not (here / "ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "write",
    [
        lambda: torch.jit.script(nn.Conv2d(1, 1, 1)).save("model.pth"),
        lambda: Path("model.pth").write_bytes(pickle.dumps(state(), 4)),
        lambda: Path("model.pth").write_bytes(CHECKPOINT.read_bytes()[:5000]),
        lambda: Path("model.pth").write_bytes(b""),
        lambda: saved([1, 2]),
    ],
)
def test_what_cannot_be_loaded_says_how_to_save_it(here, write):
    write()
    with pytest.raises(BadInput, match=re.escape("torch.save(model.state_dict()")):
        converted("model.pth")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("deep.0.1.running_var"), "whole batch norm in deep.0.1"),
        (lambda s: s.pop("fine.1.bias"), "layer 20 .* expected a bias"),
        (lambda s: s.update({"extra.weight": torch.ones(2, 2)}), "no place for extra"),
        (lambda s: s.update({"act.weight": torch.ones(12)}), "no place for act"),
        (lambda s: s.update({"stem.0.1.bias": torch.ones(1)}), "layer 0 "),
        (lambda s: s["stem.1.0.weight"].fill_(np.nan), "stem.1.0.weight holds NaN"),
        (lambda s: s.update({"stem.0.0.weight": s["stem.0.0.weight"].char()}), "quantised"),
    ],
)
def test_every_tensor_is_accounted_for(here, change, message):
    change(tensors := state())
    with pytest.raises(BadInput, match=message):
        converted(saved(tensors))
    assert not (here / "out.weights").exists()


def same_function(cfg=CFG):
    model, x = ShapesYolo().eval(), photos((3, 192, 192))
    model.load_state_dict(state())
    torch.testing.assert_close(harness.load(cfg, "out.weights")(x), model(x), rtol=0, atol=2e-3)


def test_a_bias_before_the_batch_norm(here):
    tensors = {}
    for key, value in state().items():
        tensors[key] = value + 0.5 if key.endswith("running_mean") else value
        if value.ndim == 4 and key.endswith("0.weight"):
            tensors[key.replace("weight", "bias")] = torch.full([len(value)], 0.5)
    converted(saved(tensors))
    same_function()


def test_an_already_fused_checkpoint(here):
    file = saved(fused(sample()).state_dict())
    converted(file, mapping=confirmed_mapping(file, CFG))
    same_function()


def test_grey_weights_say_which_channels_would_fit(here):
    tensors = state()
    tensors["stem.0.0.weight"] = tensors["stem.0.0.weight"].sum(1, keepdim=True)
    with pytest.raises(BadInput, match="would fit channels=1") as refusal:
        converted(saved(tensors))
    grey = edited_as_advised(CFG, refusal.value)
    assert len(converted("model.pth", grey)) == 20 + 4 * read_network(grey).floats


def with_implicit_heads(name):
    """The demo's heads as YOLOv7 stores them, computing what they did."""
    tensors = {k: v for k, v in state().items() if not k.startswith(("coarse.1", "fine.1"))}
    for i, head in enumerate(("coarse", "fine")):
        kernel, bias = state()[f"{head}.1.weight"], state()[f"{head}.1.bias"]
        tensors[f"detect.{name}.{i}.weight"] = kernel / 2
        tensors[f"detect.{name}.{i}.bias"] = (bias - kernel.sum((1, 2, 3)) / 4) / 2
        tensors[f"detect.ia.{i}.implicit"] = torch.full((1, kernel.shape[1], 1, 1), 0.25)
        tensors[f"detect.im.{i}.implicit"] = torch.full((1, len(bias), 1, 1), 2.0)
    return tensors


def test_implicit_layers_are_folded_in(here):
    converted(saved(with_implicit_heads("m")))
    same_function()


def test_implicit_layers_without_a_known_head_are_refused(here):
    with pytest.raises(BadInput, match=r"no place for detect\.ia\.0\.implicit"):
        converted(saved(with_implicit_heads("heads")))
    odd = with_implicit_heads("m") | {"detect.im.1.implicit": torch.ones(1, 3, 1, 1)}
    with pytest.raises(BadInput, match=r"no place for detect\.im\.1\.implicit"):
        converted(saved(odd))


def test_implicit_layers_are_not_folded_twice(here):
    """YOLOv7's fuse() folds them in, and leaves them in the state dict."""
    cfg = cfg_file("[convolutional] filters=2 size=1 activation=linear")
    plain = {"m.0.weight": torch.ones(2, 3, 1, 1), "m.0.bias": torch.ones(2)}
    file = saved(plain | {"im.0.implicit": torch.full((1, 2, 1, 1), 2.0)})
    Path("map.json").write_text('{"0": "m.0"}')
    with pytest.raises(BadInput, match="already"):
        converted(file, cfg, mapping="map.json")
    Path("map.json").write_text('{"0": "m.0", "ignore": ["*.implicit"]}')
    assert converted(file, cfg, mapping="map.json") == converted(saved(plain, "plain.pth"), cfg)


def test_a_mapping_file_overrides_it_all(here):
    swap = {"residual.0": "residual.1", "residual.1": "residual.0"}
    tensors = {swap.get(k[:10], k[:10]) + k[10:]: v for k, v in state().items()}
    file = saved(tensors | {"aux.weight": torch.ones(2, 2)})
    pins = {"4": "residual.0", "5": ["residual.1.0", "residual.1.1"], "ignore": ["aux.*"]}
    Path("map.json").write_text(
        json.dumps(pins | {"4": "residual.1", "5": "residual.0.0"}), "utf-8-sig"
    )
    assert converted(file, mapping="map.json") == converted()
    Path("map.json").write_text(json.dumps({"3": "stem.0"}))
    with pytest.raises(BadInput, match="'3' maps no layer with weights"):
        converted(file, mapping="map.json")


def by_index(conv, norm):
    params = params_of(CHECKPOINT, read_network(CFG))
    return {
        f"module_list.{i}.{(conv if name in ('kernel', 'bias') else norm).format(i)}."
        + key.rpartition(".")[2]: state()[key]
        for i, p in reversed(params.items())
        for name, key in p.keys.items()
    }


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("key", ["0.conv_0.weight", "10.batch_norm_10.bias", "20.conv_20.weight"])
def test_one_bad_value_stops_a_conversion(here, key, value):
    tensors = by_index("conv_{}", "batch_norm_{}")
    tensors[f"module_list.{key}"].view(-1)[-1] = value
    with pytest.raises(BadInput, match=f"{key} holds NaN or infinity"):
        converted(saved(tensors))
    assert [path.name for path in here.iterdir()] == ["model.pth"]


def test_values_whose_sum_overflows_are_finite(here):
    tensors = by_index("conv_{}", "batch_norm_{}")
    tensors["module_list.20.conv_20.weight"].fill_(3e38)
    assert converted(saved(tensors)).endswith(np.float32(3e38).tobytes())


def test_the_code_base_decides_the_epsilon(here):
    assert converted(saved(by_index("conv_{}", "batch_norm_{}"))) == converted()
    archive = saved({"model": by_index("Conv2d", "BatchNorm2d"), "epoch": 9})
    assert converted(archive) == converted(bn_eps=1e-4)
    claim = read_source(SourceRequest(archive), read_network(CFG)).claims[Fact.EPSILON]
    assert re.search(r"0.0001, as in .* 1e-05 would move the scores by up to \d", claim.detail)


def test_a_code_base_that_decodes_differently_is_refused(here):
    file = saved(
        {"model": by_index("Conv2d", "BatchNorm2d"), "best_fitness": 1, "best_fitness_p": 1}
    )
    with pytest.raises(
        BadInput, match=r"activation=logistic at line \d+, new_coords=1 .* scale_x_y=2"
    ):
        converted(file)
    assert converted(file, trust_cfg=True) == converted(bn_eps=1e-4)


def test_the_real_checkpoints(here, shared, golden):
    models = shared / "models"
    text = models / "erik-style-text/yolo-fastest-xl-3yolo"
    assert (
        len(converted(f"{text}.pth", f"{text}.cfg")) == 20 + 4 * read_network(f"{text}.cfg").floats
    )
    assert len(harness.inspect(models / "yolov5n/yolov5n.pt").rows) == 349
    for folder in ("junfenng-yolo-fastest", "yolo-fastestv2"):
        with pytest.raises(BadInput, match=r"line \d+, layer \d+ .* expected .* found"):
            converted(next((models / folder).glob("*.pth")), golden.cfg)


def test_yolov7_is_not_converted_without_its_code(here, shared):
    file = saved(seeded(detectors.yolov7_tiny, entries=85).state_dict())
    with pytest.raises(BadInput, match="`model`"):
        converted(file, shared / "cfg/yolov7-tiny.cfg")


def test_a_full_mapping_does_not_hide_yolov7s_concatenation(here):
    tensors = with_implicit_heads("m")
    params = params_of(saved(tensors), net := read_network(CFG))
    Path("map.json").write_text(json.dumps({i: p.key for i, p in params.items()}))
    assert converted("model.pth", mapping="map.json") == converted("model.pth")
    (route,) = (x for x in net.layers if x.kind == "route" and len(x.input_indices) == 2)
    key = params[net.readers[route.index][0].index].key
    tensors[key] = tensors[key].roll(route.inputs[1][0], 1)
    with pytest.raises(BadInput, match="opposite order"):
        converted(saved(tensors), mapping="map.json")
