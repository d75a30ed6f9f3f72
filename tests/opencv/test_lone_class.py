"""YOLOv5 and YOLOv7 with a plain Detect have the same keys, and score one class differently."""

from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness.sources.records.lone_class_evidence import scores_by_objectness
from harness.sources.request import SourceRequest
from tests.support.code_bases import detector, source_of, tensors_for
from tests.support.common import ASTRONAUT, passed, saved

FIRST_BIAS = 4.09  # log(0.6 / (1 − 0.99)), in both
V5 = {"last": "logistic", "head": "scale_x_y=2 new_coords=1"}


class Model(nn.Module):
    pass


class SPPCSPC(nn.Module):
    pass


class C3(nn.Module):
    pass


def plain_detect(bias=FIRST_BIAS):
    tensors = tensors_for(detector(classes=1, **V5), ("model.{0}.conv", "model.{0}.bn"))
    tensors = {key.replace("4.conv", "4.m.0"): value for key, value in tensors.items()}
    tensors["model.4.m.0.weight"][5::6] = 0
    tensors["model.4.m.0.bias"][5::6] = bias
    anchors = torch.tensor([[[10.0, 14], [23, 27]]])
    tensors["model.4.anchors"] = anchors / 8
    tensors["model.4.anchor_grid"] = anchors.view(1, 1, 2, 1, 1, 2)
    return tensors


def pickled(tensors, **attributes):
    """A checkpoint with a whole model, whose code is not at hand."""
    model = Model()
    for key, tensor in tensors.items():
        *path, name = key.split(".")
        part = model
        for step in path:
            if not hasattr(part, step):
                part.add_module(step, Model())
            part = getattr(part, step)
        part.register_buffer(name, tensor)
    for name, value in attributes.items():
        setattr(model, name, value)
    return saved({"model": model})


def is_repaired(file, **options):
    run = {"images": ASTRONAUT, "threshold": 0.1, "bn_eps": 1e-5, "engine": "opencv"}
    result = passed(harness.check(file, cfg="net.cfg", **run, **options))
    return any("fixed at 1" in note for note in result.notes)


@pytest.mark.parametrize(
    ("attributes", "repaired"),
    [
        ({"traced": False, "yaml": {}}, True),
        ({"hyp": {"paste_in": 0.15}}, True),
        ({"block": SPPCSPC()}, True),
        ({"block": C3()}, False),
        ({"block": C3(), "borrowed": SPPCSPC()}, False),
        ({"yaml": {}}, False),
    ],
)
def test_the_pickled_model_tells_them_apart(here, attributes, repaired):
    assert is_repaired(pickled(plain_detect(), **attributes)) == repaired


@pytest.mark.parametrize(
    ("scoring", "ignored"),
    [("if nc == 1:\n    x[:, 5:] = x[:, 4:5]", True), ("x[:, 5:] *= x[:, 4:5]", False)],
)
def test_the_suppression_in_the_code_decides(here, scoring, ignored):
    file = pickled(plain_detect(), traced=False)
    Path("code/utils").mkdir(parents=True)
    Path("code/utils/general.py").write_text(scoring)
    source = source_of(file, "net.cfg", bn_eps=1e-5)
    assert scores_by_objectness(source, SourceRequest(file, code="code")) == ignored


def test_bare_tensors_need_no_option_if_the_scores_hardly_differ(here):
    assert not is_repaired(saved(plain_detect()))


def test_bare_tensors_are_asked_about_if_the_scores_differ(here):
    tensors = plain_detect(bias=2.2)
    with pytest.raises(harness.BadInput, match=r"YOLOv7 ignores.*training wrote.*trust_cfg"):
        is_repaired(saved(tensors))
    assert not is_repaired(saved(tensors), trust_cfg=True)
    assert is_repaired(pickled(tensors, traced=False))
