"""The public functions take what they document, and leave the caller's process as it was."""

import inspect
import os
import random
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness import BadInput, memory
from harness.cli.commands import cli
from harness.formats.network import read_network
from harness.sample.model import ShapesYolo
from tests.support.common import CFG, CHECKPOINT, SCENE, converted, passed, sample, saved, state

FACTORY = """
import os, random, sys, numpy, torch
from helpers import WIDTH
sys.path.append("/nowhere")
os.chdir("/")

class Net(torch.nn.Conv2d):
    def forward(self, x):
        import late
        random.random(), numpy.random.rand(), torch.rand(1)
        return super().forward(x) * late.GAIN

def build():
    return Net(3, WIDTH, 1)
"""


def project(folder, width):
    folder.mkdir()
    (folder / "models.py").write_text(FACTORY)
    (folder / "helpers.py").write_text(f"WIDTH = {width}\n")
    (folder / "late.py").write_text("GAIN = 2\n")
    return folder


def export_models():
    return harness.export(model="models:build", size=(8, 8), output="net", untrained=True)


def test_each_folder_has_its_own_models_py(here, monkeypatch):
    for width in (4, 5):
        monkeypatch.chdir(project(here / str(width), width))
        done = export_models()
        passed(done)
        assert read_network(done.cfg).output.shape[0] == width


def test_a_module_that_the_caller_imported_elsewhere_is_hidden_and_kept(here, monkeypatch):
    monkeypatch.syspath_prepend(project(here / "callers", 4))
    monkeypatch.setitem(sys.modules, "helpers", types.ModuleType("helpers"))
    del sys.modules["helpers"]  # so that it is removed again after the test
    theirs = __import__("helpers")
    monkeypatch.chdir(project(here / "other", 5))
    assert read_network(export_models().cfg).output.shape[0] == 5
    assert sys.modules["helpers"] is theirs


def test_the_process_is_left_as_it_was(here, monkeypatch):
    def process():
        generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
        own = {"models", "helpers", "late"} & sys.modules.keys()
        return generators, own, list(sys.path), os.getcwd(), torch.get_num_threads()

    monkeypatch.chdir(project(here / "project", 4))
    monkeypatch.setattr(memory._LIBC, "mallopt", lambda *_: pytest.fail("the allocator was tuned"))
    before = process()
    passed(export_models())
    passed(harness.check(CHECKPOINT, cfg=CFG, images=SCENE, output="a.weights"))
    harness.load(CFG, "a.weights")
    assert process() == before


@pytest.mark.parametrize("name", sorted(cli.commands))
def test_every_option_is_an_explicit_documented_keyword(name):
    function = getattr(harness, name)
    parameters = inspect.signature(function).parameters
    options = {option.name for option in cli.commands[name].params}
    assert options - {"more"} <= parameters.keys()  # those are the paths after --images
    described = harness.check.__doc__ if name == "demo" else function.__doc__
    for parameter in parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty
        assert re.search(rf"\b{parameter.name}[:`]", described)


@pytest.mark.parametrize(
    "option",
    [
        {"mean": [0.5]},
        {"std": [0.5]},
        {"bgr": True},
        {"bn_eps": 1e-3},
        {"mapping": CFG},
        {"entry": "ema"},
        {"verbatim": True},
        {"untrained": True},
        {"cuda_arch": "90"},
        {"base_image": "debian"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_does_not_apply_to_lone_weights(here, option):
    converted()
    (keyword,) = option
    with pytest.raises(BadInput, match=f"Leave out (`{keyword}`|{keyword}=True)"):
        harness.check("out.weights", cfg=CFG, **option)


def test_options_that_do_not_apply_elsewhere(here):
    converted()
    export = {"model": sample(), "size": (192, 192), "output": "net"}
    with pytest.raises(TypeError, match="mapping"):
        harness.export(**export, mapping="map.json")
    with pytest.raises(BadInput, match="Leave out `engine`"):
        harness.export(**export, validate=False, engine="native")
    with pytest.raises(BadInput, match="Leave out `bn_eps`"):
        harness.convert("out.weights", cfg=CFG, output="back.pth", bn_eps=1e-3)
    with pytest.raises(BadInput, match="Leave out `mean`"):
        harness.convert("out.weights", cfg=CFG, output="back.pth", template=CHECKPOINT, mean=0.5)
    with pytest.raises(BadInput, match="Leave out `fill`"):
        harness.adapt("out.weights", cfg=CFG, output="net", fill="mean")
    with pytest.raises(BadInput, match="Leave out `entry`"):
        harness.inspect("out.weights", entry="ema")
    assert [path.name for path in here.iterdir()] == ["out.weights"]


@pytest.mark.parametrize("tolerance", [float("nan"), 5, 0, -1])
def test_a_tolerance_that_would_pass_anything(here, tolerance):
    with pytest.raises(BadInput, match="`tolerance` above 0 and below 1"):
        harness.export(model=sample(), size=(192, 192), output="net", tolerance=tolerance)


def test_a_failed_export_is_false(here):
    done = harness.export(model=sample(), size=(192, 192), output="net", tolerance=1e-9)
    assert not done
    assert (done.result.verdict, done.runs_on, list(here.iterdir())) == ("fail", [], [])


def test_arrays_and_tensors_as_arguments(here):
    model = sample()
    done = harness.export(
        model=model,
        size=np.array([192, 192]),
        output="net",
        mean=np.zeros(3),
        std=torch.ones(3),
        anchors=np.array(model.anchors[::-1]),
        masks=np.array([[2, 3], [0, 1]]),
        images=SCENE,
    )
    assert passed(done).boxes_matched == 4


def without_batch_norm():
    return nn.Sequential(nn.Conv2d(3, 4, 3))


def test_a_forgotten_checkpoint_does_not_replace_a_good_file(here):
    good = converted()
    for model in ("harness.sample.model:ShapesYolo", ShapesYolo()):
        with pytest.raises(BadInput, match=r"freshly initialised.* untrained=True"):
            harness.check(model=model, cfg=CFG, output="out.weights")
        with pytest.raises(BadInput, match="freshly initialised"):
            converted(None, model=model)
    assert Path("out.weights").read_bytes() == good
    assert "untrained" in " ".join(harness.check(model=ShapesYolo, cfg=CFG).notes)
    passed(harness.check(model=ShapesYolo, cfg=CFG, output="out.weights", untrained=True))
    assert Path("out.weights").read_bytes() != good


def test_a_factory_that_draws_weights_is_told_from_one_that_loads_them(here):
    def with_a_random_head():
        model = sample()
        model.fine[1].reset_parameters()
        return model

    for factory, key in ((without_batch_norm, "0.weight"), (with_a_random_head, "fine.1.weight")):
        with pytest.raises(BadInput, match=f"draws {key}"):
            harness.export(model=factory, size=(192, 192), output="net")
    passed(harness.export(model=sample, size=(192, 192), output="net", images=SCENE))


def test_names_in_another_order_than_the_checkpoints(here):
    file = saved({"model": state(), "names": ["circle", "square", "triangle"]})
    Path("a.names").write_text("Square\nCircle\nTriangle\n")
    options = {"cfg": CFG, "names": "a.names", "images": SCENE}
    result = harness.check(file, **options)
    assert result.cause == "names"
    assert "a.names, line 1" in result.message
    passed(harness.check(file, trust_cfg=True, **options))
    Path("a.names").write_text("Kreis\nSquare\nDreieck\n")
    (claim,) = (
        c for c in passed(harness.check(file, **options)).assumed if c.fact == "class-names"
    )
    assert "'Kreis' where the model has 'circle'" in claim.detail


def test_a_stray_names_file_chooses_no_class(here):
    Path("net.cfg").write_text(CFG.read_text())
    Path("lights.names").write_text("square\ntriangle\ncircle\n")
    with pytest.raises(BadInput, match=r'nothing says .* names="lights\.names"'):
        harness.adapt(CHECKPOINT, cfg="net.cfg", keep_classes=["circle"], output="a")
    assert harness.adapt(CHECKPOINT, cfg="net.cfg", channels=4, output="a").names == []
    assert not Path("a.names").exists()
    names = CFG.with_suffix(".names")
    done = harness.adapt(
        CHECKPOINT, cfg="net.cfg", keep_classes=["circle"], names=names, output="a"
    )
    (image,) = passed(harness.check(done.weights, cfg=done.cfg, images=SCENE)).images
    circles = [box for box in harness.demo(images=SCENE).images[0].darknet if box.label == 0]
    assert [box.box for box in image.darknet] == [box.box for box in circles]


def test_a_module_is_checked_in_the_checkpoints_place():
    assert passed(harness.check(sample(), cfg=CFG, images=SCENE)).reference == "model"
