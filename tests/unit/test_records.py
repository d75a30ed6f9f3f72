"""What a checkpoint records besides its weights: modules, anchors and names."""

import os
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save
from torch import nn

from harness import BadInput
from harness.causes import Cause
from harness.checkpoint.load import load_checkpoint, name_list
from harness.facts import Basis, Fact
from harness.sample.model import ShapesYolo
from harness.sources.records.pickled_activations import certain_activation, possible_activations
from tests.support.code_bases import followed, refusal, source_of
from tests.support.common import CFG, CHECKPOINT, converted, saved, state
from tests.support.retrained import recalibrated
from tests.support.seeded import photos

ANCHORS = torch.tensor([[[52.0, 52], [72, 72]], [[24, 24], [36, 36]]])
STRIDES = torch.tensor([16.0, 8]).view(2, 1, 1)


def sample(path="", value=None):
    """The trained sample, with one module or attribute replaced."""
    model = ShapesYolo().eval()
    model.load_state_dict(state())
    if path:
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)
    return model


def causes(file, path=CFG, **options):
    return {found.cause for found in source_of(file, path, **options).differences}


def test_a_pickled_model_that_fits_confirms_the_cfg(here):
    source = source_of(saved(sample()), CFG)
    assert not source.differences
    assert source.claims[Fact.ACTIVATIONS].basis == source.claims[Fact.ANCHORS].basis == Basis.READ
    assert Fact.ACTIVATIONS not in source_of(CHECKPOINT, CFG).claims
    assert not causes("model.pth", model=ShapesYolo)


CHANGES = [
    ("stem.1.2", nn.GELU(), Cause.ACTIVATION),
    ("stem.1.2", nn.Hardswish(), Cause.ACTIVATION),
    ("stem.1.2", nn.LeakyReLU(0.2), Cause.ACTIVATION),
    ("stem.1.2", nn.Identity(), Cause.ACTIVATION),
    ("stem.1.0.stride", (1, 1), Cause.STRIDE),
    ("stem.1.0.padding", (0, 0), Cause.PADDING),
    ("stem.1.0.padding_mode", "reflect", Cause.PADDING),
    ("stem.1.0.dilation", (2, 2), Cause.OPERATION),
    ("deep.2", nn.MaxPool2d(5, 1, 2), Cause.POOL_SIZE),
    ("deep.2", nn.AvgPool2d(3, 1, 1), Cause.OPERATION),
    ("pool", nn.MaxPool2d(3, 2, 1), Cause.POOL_SIZE),
    ("lateral.1", nn.Upsample(scale_factor=2, mode="bilinear"), Cause.OPERATION),
]


@pytest.mark.parametrize("options", [{}, {"model": ShapesYolo}], ids=["cfg", "model"])
@pytest.mark.parametrize(("path", "value", "cause"), CHANGES)
def test_a_pickled_module_that_differs(here, path, value, cause, options):
    assert cause in causes(saved(sample(path, value)), **options)


def test_the_advice_for_a_pickled_activation(here):
    file = saved(recalibrated(sample("stem.1.2", nn.SiLU()), photos((3, 192, 192))))
    path = followed(refusal(file, CFG, "the pickled model swish"), CFG)
    assert converted(file, path) == converted(file, trust_cfg=True)
    advice = refusal(saved(sample()), path, "is swish.* leaky", model=sample("stem.1.2", nn.SiLU()))
    assert "Build the model as it was trained" in advice
    assert converted("model.pth", model=ShapesYolo) == converted()


def test_a_cfg_that_says_linear_for_a_pickled_activation(here):
    Path("linear.cfg").write_text(CFG.read_text().replace("leaky", "linear"))
    differences = source_of(saved(sample()), "linear.cfg").differences
    advice = next(found.fix for found in differences if found.cause == Cause.ACTIVATION)
    assert followed(advice, "linear.cfg").read_text() == CFG.read_text()


class Block(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Residual(nn.Sequential):
    pass


C, B = nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1)


@pytest.mark.parametrize(
    ("model", "path", "certain", "possible"),
    [
        (Block(conv=C, bn=B, act=nn.PReLU()), "bn", "PReLU", ["PReLU"]),
        (Block(conv=C, bn=B, act=nn.Identity()), "bn", "linear", []),
        (Block(conv=C, bn=B, activation=None), "bn", "linear", []),
        (Block(conv=C, bn=B), "bn", None, []),
        (Block(conv=C, bn=B, act=nn.SiLU(), use_act=False), "bn", None, ["swish"]),
        (Block(act=nn.Mish(), conv=C, bn=B), "bn", None, ["mish"]),
        (Block(conv1=C, bn1=B, relu=nn.ReLU(), conv2=C, bn2=B), "bn2", None, ["relu"]),
        (Block(fc1=C, fc2=C, gate=nn.Sigmoid()), "fc1", None, []),
        (nn.Sequential(nn.ReLU(), C, B), "2", None, []),
        (nn.Sequential(nn.Sequential(C, B), nn.Dropout(), nn.ReLU6()), "0.1", "relu6", []),
        (nn.Sequential(Residual(C, B), nn.ReLU()), "0.1", None, []),
        (nn.Sequential(C, B, nn.Sequential(C, B)), "1", "linear", []),
        (nn.Sequential(C, B, nn.MaxPool2d(2), nn.ReLU()), "1", None, []),
    ],
)
def test_what_the_structure_tells(here, model, path, certain, possible):
    modules = load_checkpoint(saved(model)).modules
    assert certain_activation(modules, path) == certain
    assert possible_activations(modules, path) == possible


PLACES = {
    "buffer": lambda table: state() | {"anchors": table},
    "cells": lambda table: state() | {"detect.anchor_vec": table / STRIDES, "anchors": table},
    "shares": lambda table: state() | {"anchors": table / 192},
    "each head": lambda table: state() | {"coarse.anchors": table[0], "fine.anchors": table[1]},
    "entry": lambda table: {"model": state(), "anchors": table.flip(0).flatten().tolist()},
    "tensor entry": lambda table: {"my_net": state(), "anchors": table.half()},
    "numpy": lambda table: sample("anchors", table.flip(0).reshape(-1, 2).double().numpy()),
    "attribute": lambda table: sample("anchors", table.int().tolist()),
}


@pytest.mark.parametrize("make", PLACES.values(), ids=PLACES)
def test_recorded_anchors(here, make):
    source = source_of(saved(make(ANCHORS)), CFG)
    assert not source.differences
    assert source.claims[Fact.ANCHORS].basis == Basis.READ

    masks = {"2,3": "0,1", "0,1": "2,3"}
    swapped = re.sub(r"(?<=mask=).*", lambda found: masks[found[0]], CFG.read_text())
    Path("swapped.cfg").write_text(swapped)
    advice = refusal("model.pth", "swapped.cfg", "mask=.*trust_cfg=True")
    assert followed(advice, "swapped.cfg").read_text() == CFG.read_text()

    advice = refusal(saved(make(2 * ANCHORS)), CFG, "104,104,144,144|48,48,72,72")
    assert not causes("model.pth", followed(advice, CFG))


def test_only_anchors_tied_to_their_heads_confirm_the_masks(here):
    assert Fact.MASKS in source_of(saved(PLACES["each head"](ANCHORS)), CFG).claims
    assert Fact.MASKS not in source_of(saved(PLACES["entry"](ANCHORS)), CFG).claims


@pytest.mark.parametrize("place", ["entry", "attribute"])
def test_anchors_that_only_the_checkpoint_has_count_with_a_model(here, place):
    assert causes(saved(PLACES[place](2 * ANCHORS)), model=ShapesYolo) == {Cause.ANCHORS}


def multiplying():
    nest = [1.0]
    for _ in range(30):
        nest = [nest] * 100
    return nest


ODD = [
    *(None, 3, "same", float("nan"), 10**400, (1, "x"), (0, 0), [[1], [2, 3]], {1: 2}),
    *(torch.ones(1).expand(10**6, 10**6), torch.ones(2, 2).to_sparse(), torch.ones(2) * 1j),
    *(torch.ones(2, device="meta"), np.array(["a", "b"]), torch.tensor([1e-45, 3e38])),
]
SETTINGS = "anchors anchor_grid names stride padding dilation groups negative_slope kernel_size mode scale_factor act"  # noqa: E501


@pytest.mark.parametrize("value", [*ODD, multiplying()], ids=range(len(ODD) + 1))
def test_odd_attributes_give_no_traceback(here, value):
    model = sample()
    for part in model.modules():
        vars(part).update(dict.fromkeys(SETTINGS.split(), value))
    file = saved({"model": model, "epoch": value if not torch.is_tensor(value) else None})
    for options in ({}, {"model": ShapesYolo}):
        assert source_of(file, CFG, trust_cfg=True, **options).names == []


def test_a_module_that_holds_itself_is_refused(here):
    model = sample()
    model._modules = OrderedDict({"x" * 500: model, "y" * 500: model})
    with pytest.raises(BadInput, match=r"past the limit|does not"):
        converted(saved(model))


@given(st.lists(st.from_regex("[a-z]+", fullmatch=True)), st.randoms(), st.sampled_from([int, str]))
def test_names_go_by_their_numbers(names, random, kind):
    items = [(kind(number), name) for number, name in enumerate(names)]
    random.shuffle(items)
    assert name_list(dict(items)) == names
    assert name_list(dict(items) | {len(names) + 1: "after a gap"}) == []


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_folder_with_a_latin_1_name(here, form):
    file = Path(os.fsdecode(b"mod\xe8les"), "model.pth")
    file.parent.mkdir()
    with file.open("wb") as stream:
        if form == "safetensors":
            stream.write(save(state()))
        else:
            torch.save(state(), stream, _use_new_zipfile_serialization=form == "zip")
    assert converted(file) == converted()
