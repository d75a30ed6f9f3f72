"""The batch-norm epsilon: what is stated, and what the later batch norms show."""

import pytest
import torch

import harness
from harness import BadInput
from harness.facts import Basis, Fact
from harness.formats.network import read_network
from harness.pipeline import way_back
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from harness.sources.statistics import epsilon
from tests.support import detectors
from tests.support.common import CFG, CHECKPOINT, converted, sample, saved
from tests.support.retrained import norms


@pytest.fixture
def v5(here, shared):
    """YOLOv5n, trained with 1e-3, under keys that name no code base."""
    file = shared / "models/yolov5n/yolov5n.pt"
    options = {"model": detectors.yolov5n, "size": (224, 224), "validate": False}
    done = harness.export(file, output="v5", **options)
    harness.convert(file, cfg=done.cfg, output="plain.weights", verbatim=True)
    return saved(harness.load(done.cfg, "plain.weights").state_dict()), done


def code_base_with(monkeypatch, *values):
    monkeypatch.setattr(epsilon, "possible_epsilons", lambda source: (values, "some code"))


def test_the_default_is_listed_as_a_guess():
    claim = read_source(SourceRequest(CHECKPOINT), read_network(CFG)).claims[Fact.EPSILON]
    assert (claim.basis, claim.detail) == (Basis.GUESSED, "1e-05, PyTorch's default")


def test_evidence_against_the_default_or_a_given_value_is_refused(v5):
    file, done = v5
    for options in {}, {"bn_eps": 1e-5}, {"model": harness.load(done.cfg)}:
        with pytest.raises(BadInput, match=r"Pass bn_eps=0\.001"):
            converted(file, done.cfg, **options)
    assert converted(file, done.cfg, bn_eps=1e-3) == done.weights.read_bytes()


def test_evidence_chooses_among_a_code_bases_values(v5, monkeypatch):
    file, done = v5
    for values in (1e-5, 1e-3), (1e-3, 1e-5):
        code_base_with(monkeypatch, *values)
        assert converted(file, done.cfg) == done.weights.read_bytes()


def test_values_that_matter_and_cannot_be_told_apart_are_offered(here, monkeypatch):
    model = sample()
    with torch.no_grad():  # no batch norm follows this one, so none has seen its damping
        model.coarse[0][0].weight *= 1e-3
        model.coarse[0][1].running_mean *= 1e-3
        model.coarse[0][1].running_var *= 1e-6
    file = saved(model.state_dict())
    expected = converted(file)
    code_base_with(monkeypatch, 1e-4, 1e-5)
    with pytest.raises(BadInput, match=r"bn_eps=0\.0001 or bn_eps=1e-05"):
        converted(file)
    assert converted(file, bn_eps=1e-5) == expected


def test_the_option_is_set_in_a_copy_of_the_model(here):
    model = sample()
    assert converted(None, model=model, bn_eps=1e-3) == converted(bn_eps=1e-3) != converted()
    assert {norm.eps for norm in norms(model)} == {1e-5}
    for norm in norms(model):
        norm.eps = 1e-3
    assert converted(model=model) == converted(model=model, bn_eps=1e-3) == converted(bn_eps=1e-3)


def test_the_way_back_does_not_guess_among_a_code_bases_values(here, monkeypatch):
    converted()
    code_base_with(monkeypatch, 1e-4, 1e-5)
    monkeypatch.setattr(way_back, "possible_epsilons", epsilon.possible_epsilons)
    options = {"cfg": CFG, "template": CHECKPOINT, "output": "back.pth"}
    with pytest.raises(BadInput, match=r"bn_eps=0\.0001 or bn_eps=1e-05"):
        harness.convert("out.weights", **options)
    done = harness.convert("out.weights", **options, bn_eps=1e-5)
    assert "The variances are adjusted to the epsilon 1e-05, from --bn-eps." in done.notes
