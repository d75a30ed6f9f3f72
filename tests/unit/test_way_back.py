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

import harness
from harness import BadInput
from harness.checkpoint.unpickle import unpickle
from harness.checkpoint.write import write_pickle
from harness.sample.model import ShapesYolo
from tests.support.common import CFG, converted, sample, saved, state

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
