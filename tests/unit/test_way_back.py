"""The way back keeps a template's other entries, and replaces nobody's checkpoint."""

import argparse
import collections
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import harness
from harness import BadInput
from harness.checkpoint.unpickle import unpickle
from harness.checkpoint.write import write_pickle
from harness.sample.model import ShapesYolo
from tests.support.common import (
    CFG,
    CHECKPOINT,
    NAMES,
    cfg_file,
    converted,
    edited_cfg,
    sample,
    saved,
    state,
)
from tests.support.retrained import confirmed_mapping

Best = collections.namedtuple("Best", "epoch score")
BIAS = next(key for key in reversed(state()) if key.endswith("bias"))


class SettingsDict(dict):
    """As Lightning keeps its hyperparameters."""

    def __init__(self, settings):
        super().__init__(settings)

    def __repr__(self):
        return f"SettingsDict({dict(self)})"


def back(output="back.pth", **options):
    """From weights that differ from the demo's in one bias."""
    converted(saved(state() | {BIAS: state()[BIAS] + 1}, "trained.pth"), verbatim=True)
    return harness.convert("out.weights", cfg=CFG, output=output, **options)


def is_new(tensors):
    return tensors[BIAS].equal(state()[BIAS] + 1)


@pytest.mark.parametrize("options", [{}, {"model": ShapesYolo}])
def test_training_resumes_from_a_templates_entries(here, options):
    model = sample()
    optimiser = torch.optim.Adam(model.parameters())
    sum(head.mean() for head in model(torch.rand(1, 3, 64, 64))).backward()
    optimiser.step()
    others = {
        "epoch": 7,
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("data")),
        "best": Best(3, np.float64(0.5)),
    }
    entries = {"model": state(), "ema": state(), "optimizer": optimiser.state_dict()}
    done = back(template=saved(others | entries), **options)
    assert "Kept the template's other entries: epoch, args, best, optimizer." in done.notes
    found = torch.load("back.pth", weights_only=False)
    assert {key: found[key] for key in others} == others
    assert is_new(found["model"]) and is_new(found["ema"])
    model.load_state_dict(found["model"])
    torch.testing.assert_close(found["optimizer"]["state"], optimiser.state_dict()["state"])
    optimiser.load_state_dict(found["optimizer"])


def test_a_pickled_model_stays_one(here):
    back(template=saved({"model": sample().half(), "epoch": 7}))
    model = torch.load("back.pth", weights_only=False)["model"]
    assert isinstance(model, ShapesYolo)
    assert is_new(model.state_dict())
    assert all(isinstance(tensor, torch.nn.Parameter) for tensor in model.parameters())


def test_another_model_in_the_template_is_left_alone(here):
    back(template=saved({"student": state(), "teacher": state()}), entry="student")
    found = torch.load("back.pth")
    assert is_new(found["student"]) and not is_new(found["teacher"])


_LEAVES = st.none() | st.integers(-9, 9) | st.text(max_size=3)
_LEAVES |= st.builds(np.float32, st.integers(0, 9))


def _holders(inner):
    namespaces = st.builds(argparse.Namespace, a=inner)
    dicts = st.dictionaries(st.text(max_size=2), inner, max_size=2)
    dicts |= dicts.map(SettingsDict) | dicts.map(lambda own: collections.defaultdict(list, own))
    return st.lists(inner, max_size=2) | dicts | namespaces | st.builds(Best, inner, inner)


@given(st.recursive(_LEAVES, _holders, max_leaves=5))
def test_any_entry_is_written_as_it_was_read(tmp_path, entry):
    write_pickle(tmp_path / "b.pth", unpickle(saved({"entry": entry}, tmp_path / "a.pth")))
    assert repr(torch.load(tmp_path / "b.pth", weights_only=False)) == repr({"entry": entry})


@pytest.mark.parametrize(
    ("name", "read", "write"),
    [("back.pth", torch.load, torch.save), ("back.safetensors", load_file, save_file)],
)
def test_only_our_own_checkpoint_is_replaced(here, name, read, write):
    back(name)
    back(name)
    write({key: tensor.clone() for key, tensor in read(name).items()}, name)  # as training would
    trained = (here / name).read_bytes()
    with pytest.raises(BadInput, match="not a checkpoint as darknet-harness wrote it"):
        back(name)
    assert (here / name).read_bytes() == trained


def test_the_marked_file_is_a_sound_zip_file(here):
    with zipfile.ZipFile(back().output) as archive:
        assert archive.testzip() is None
        assert b"darknet-harness" in archive.comment


@pytest.mark.parametrize("name", ["back.pt", "back.safetensors"])
def test_the_result_is_known_by_the_templates_code_base(here, golden, name):
    harness.convert(golden.weights, cfg=golden.cfg, output=name, template=golden.checkpoint)
    assert converted(name, golden.cfg, verbatim=True)[20:] == golden.weights.read_bytes()[20:]


def names_file(*names, path="new.names"):
    pathlib.Path(path).write_text("\n".join(names) + "\n")
    return path


def named(names):
    model = sample()
    model.names = names
    return model


def test_the_names_beside_the_cfg_replace_the_templates(here):
    right = NAMES.read_text().split()
    old = right[::-1]
    entries = {
        "model": named(dict(enumerate(old))),
        "ema": named(old),
        "teacher": named(old),
        "meta": {"CLASSES": tuple(old), "label2id": {name: old.index(name) for name in old}},
    }
    done = back(template=saved(entries), entry="model")
    found = torch.load("back.pth", weights_only=False)
    assert found["model"].names == dict(enumerate(right))
    assert found["ema"].names == right
    assert found["teacher"].names == old
    assert list(found["meta"]["CLASSES"]) == right
    assert found["meta"]["label2id"] == {name: right.index(name) for name in right}
    assert any("shapes.names" in note for note in done.notes)


@pytest.mark.parametrize("options", [{}, {"model": ShapesYolo}])
def test_the_given_names_replace_the_templates(here, options):
    template = saved({"model": state(), "names": ["a", "b", "c"]})
    back(template=template, names=names_file("x", "y", "z"), **options)
    assert torch.load("back.pth")["names"] == ["x", "y", "z"]


def test_a_stray_names_file_that_contradicts_the_template_has_to_be_confirmed(here):
    converted()
    cfg = edited_cfg("", "")
    template = saved({"model": state(), "names": ["a", "b", "c"]})
    options = {"cfg": cfg, "output": "back.pth", "template": template}
    names_file("c", "b", "a")
    with pytest.raises(BadInput, match=r'pass names="new\.names"'):
        harness.convert("out.weights", **options)
    harness.convert("out.weights", names="new.names", **options)
    assert torch.load("back.pth")["names"] == ["c", "b", "a"]


def test_a_backbone_leaves_the_templates_heads_their_names(here):
    backbone = harness.adapt(CHECKPOINT, cfg=CFG, cutoff=3, output="backbone").weights
    template = saved({"model": state(), "names": ["a", "b", "c"]})
    harness.convert(backbone, cfg=CFG, output="back.pth", template=template)
    assert torch.load("back.pth")["names"] == ["a", "b", "c"]


def test_names_that_the_file_cannot_replace_are_pointed_out(here):
    done = back(model=named(["a", "b", "c"]))
    assert any("holds no class names" in note and "'a'" in note for note in done.notes)
    with pytest.raises(BadInput, match="Leave out `names`"):
        back(names=NAMES)


class Shared(nn.Module):
    """Applies one convolution twice, with one batch norm or with two."""

    def __init__(self, shares_norm):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(3)
        self.again = self.conv
        self.other = self.norm if shares_norm else nn.BatchNorm2d(3)
        self.other.running_var.fill_(0.02)

    def forward(self, x):
        return self.other(self.again(self.norm(self.conv(x)).relu())).relu()


@pytest.mark.parametrize("shares_norm", [True, False])
@pytest.mark.parametrize("keyword", ["model", "template"])
def test_a_shared_module_comes_back_only_if_its_copies_agree(here, shares_norm, keyword):
    model = Shared(shares_norm).eval()
    cfg = cfg_file(2 * "[convolutional] batch_normalize=1 filters=3 size=3 pad=1 activation=relu ")
    converted(model, cfg, untrained=True, trust_cfg=True)
    options = {"model": model}
    if keyword == "template":
        options = {"template": saved(model.state_dict())}
        if not shares_norm:  # nothing shows which batch norm comes first
            options["mapping"] = confirmed_mapping(options["template"], cfg)
    harness.convert("out.weights", cfg=cfg, output="back.pth", trust_cfg=True, **options)
    again = Shared(shares_norm).eval()
    again.load_state_dict(torch.load("back.pth"))
    x = torch.rand(1, 3, 16, 16)
    torch.testing.assert_close(again(x), model(x), rtol=1e-4, atol=1e-4)

    trained = harness.load(cfg, "out.weights")
    trained.layers[1].conv.weight.data[0, 0] *= 1.01
    apart = harness.save(trained, "apart", verbatim=True, trust_cfg=True).weights
    with pytest.raises(BadInput, match=r"layers 0 and 1.*Leave out"):
        harness.convert(apart, cfg=cfg, output="apart.pth", trust_cfg=True, **options)
    harness.convert(apart, cfg=cfg, output="apart.pth")
    torch.testing.assert_close(torch.load("apart.pth"), trained.state_dict())


def test_a_templates_own_anchors_have_to_be_the_cfgs(here):
    converted()
    right = harness.load(CFG).anchors
    model = sample()
    feeders = [part for part in model.modules() if getattr(part, "bias", None) is not None]
    feeders = [part for part in feeders if isinstance(part, nn.Conv2d)]

    def back_with(factor):
        for feeder, anchors in zip(feeders, right, strict=True):
            feeder.register_buffer("anchors", torch.tensor(anchors) * factor)
        options = {"template": saved(model.state_dict()), "trust_cfg": True}
        return harness.convert("out.weights", cfg=CFG, output="back.pth", **options)

    with pytest.raises(BadInput, match="Give your model the cfg's anchors"):
        back_with(1.5)
    written = torch.load(back_with(1).output)
    found = [tensor.tolist() for key, tensor in written.items() if key.endswith("anchors")]
    assert found == [anchors.tolist() for anchors in right]
