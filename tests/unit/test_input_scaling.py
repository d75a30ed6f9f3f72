"""Input scaling: the first batch norm's evidence, and --mean, --std and --bgr without a model."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import harness
from harness import BadInput
from harness.facts import Basis, Fact
from harness.formats.editing import has_scaling_layer, title, with_scaling_layer
from harness.formats.network import parse_network, read_network
from harness.formats.weights import WeightsFile, write_weights
from harness.sample.model import ShapesYolo
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from harness.sources.weights import from_weights
from tests.support import classifiers
from tests.support.classifiers import IMAGENET
from tests.support.common import CFG, CHECKPOINT, cfg_file, converted, pasted, sample, saved, state
from tests.support.retrained import (
    assert_computes,
    fused,
    preprocessed,
    recalibrated,
    trained_for,
)
from tests.support.seeded import photos

SCALINGS = {
    "0..255": {"std": (0.00392157,)},
    "ImageNet": IMAGENET,
    "-1..1": {"mean": (0.5,), "std": (0.5,)},
}


def source_of(checkpoint, cfg=CFG, **options):
    return read_source(SourceRequest(checkpoint, **options), read_network(cfg))


def write(checkpoint, cfg=CFG, **options):
    """out.cfg and out.weights, where the cfg may get a layer."""
    source = source_of(checkpoint, cfg, may_add_layers=True, **options)
    source.require_agreement()
    Path("out.cfg").write_text(source.net.text)
    with open("out.weights", "wb") as file:
        write_weights(file, source.net.weighted, source.params)
    return source


def first_advice(refusal):
    advice = re.search(r"would fit: (.*?) \(", str(refusal.value))[1]
    return {name: tuple(np.atleast_1d(values)) for name, values in pasted(advice).items()}


@pytest.fixture
def fastest(golden):
    return harness.load(golden.cfg, golden.weights)


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_other_input_is_refused_with_the_options_that_fit(here, golden, fastest, scaling):
    file = saved(trained_for(fastest, **scaling).state_dict())
    with pytest.raises(BadInput, match="no image gives with darknet's") as refusal:
        converted(file, golden.cfg)
    assert first_advice(refusal) == scaling
    source = write(file, golden.cfg, **scaling)
    assert has_scaling_layer(source.net) == ("mean" in scaling)
    assert source.claims[Fact.INPUT_SCALING].basis == Basis.GIVEN
    assert_computes(fastest, "out.cfg", **scaling)


def test_bgr_is_refused_until_the_user_says_which(here, golden, fastest):
    file = saved(trained_for(fastest, bgr=True).state_dict())
    with pytest.raises(BadInput, match=r"pass bgr=True.*pass bgr=False"):
        converted(file, golden.cfg)
    write(file, golden.cfg, bgr=True)
    assert_computes(fastest, "out.cfg", bgr=True)
    claim = write(file, golden.cfg, bgr=False).claims[Fact.INPUT_SCALING]
    assert "other colour order" in claim.detail
    assert_computes(fastest, "out.cfg")
    alone = from_weights(WeightsFile("out.weights"), read_network(golden.cfg), ())
    assert not alone.differences
    assert "other colour order" in alone.claims[Fact.INPUT_SCALING].detail


def test_the_mean_is_given_red_first_also_with_bgr(here):
    options = {"mean": (0.6, 0.4, 0.1), "std": (0.2, 0.3, 0.4), "bgr": True}
    model = trained_for(sample(), **options)
    write(saved(model.state_dict()), **options)
    assert_computes(model, "out.cfg", **options)


def test_the_added_layer_can_be_checked_again(here):
    model = trained_for(sample(), **IMAGENET)
    file = saved(model.state_dict())
    (difference,) = source_of(file, **IMAGENET).differences
    assert (difference.cause, difference.layer) == ("normalisation", 0)
    write(file, **IMAGENET)
    written = Path("out.weights").read_bytes()
    assert not source_of(file, "out.cfg", **IMAGENET).differences
    assert converted(file, "out.cfg", **IMAGENET) == written
    with pytest.raises(BadInput, match="Pass the `mean` and `std`"):
        converted(file, "out.cfg")
    converted(file, "out.cfg", model=ShapesYolo, **IMAGENET)
    assert_computes(model, "out.cfg", **IMAGENET)


def test_layer_indices_in_keys_survive_the_added_layer(here, golden, fastest):
    file = saved(trained_for(fastest, **IMAGENET).state_dict())
    write(file, golden.cfg, **IMAGENET)
    again = source_of(file, "out.cfg", **IMAGENET)
    assert not again.differences
    assert (again.params[1].key, again.movable) == ("layers.0.conv.weight", [])


def test_a_mean_before_a_kernel_without_padding_is_folded_in(here):
    cfg = cfg_file("[convolutional] batch_normalize=1 filters=8 size=3 activation=linear")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    recalibrated(model, preprocessed(photos((3, 96, 96)), **IMAGENET))
    assert len(write(saved(model.state_dict()), cfg, **IMAGENET).net.layers) == 1
    assert_computes(model, "out.cfg", **IMAGENET)


def test_wrong_options_fail_and_trust_cfg_has_the_last_word(here):
    file = saved(trained_for(sample(), **SCALINGS["0..255"]).state_dict())
    assert "no image gives" in source_of(file, **IMAGENET).differences[0].message
    for needless in IMAGENET, SCALINGS["0..255"]:
        assert "Leave them out" in source_of(CHECKPOINT, **needless).differences[0].fix
    trusted = source_of(file, trust_cfg=True)
    assert not trusted.differences
    assert "--trust-cfg" in trusted.claims[Fact.INPUT_SCALING].detail


def test_a_lone_file_for_other_input_fails(here):
    converted(saved(trained_for(sample(), **IMAGENET).state_dict()), trust_cfg=True)
    (difference,) = from_weights(WeightsFile("out.weights"), read_network(CFG), ()).differences
    assert difference.cause == "normalisation"


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = trained_for(sample(), **IMAGENET)

    def forward(self, x):
        return self.inner(preprocessed(x, **IMAGENET))


def test_normalisation_inside_the_model_needs_no_option(here):
    done = harness.export(model=Normalising(), size=(192, 192), output="net", validate=False)
    assert has_scaling_layer(read_network(done.cfg))


def test_a_forgotten_mean_is_noticed_on_export(here, pretrained):
    file = pretrained("timm/resnet18.a1_in1k")
    options = {"model": classifiers.resnet18, "size": (64, 64), "output": "net", "validate": False}
    with pytest.raises(BadInput, match="no image gives") as refusal:
        harness.export(file, **options)
    assert first_advice(refusal) == IMAGENET
    done = harness.export(file, **options, **IMAGENET)
    assert converted(file, done.cfg, **IMAGENET) == done.weights.read_bytes()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda k: k.mean(1, keepdim=True).expand_as(k),
        lambda k: k - k.mean((2, 3), keepdim=True),
        lambda k: k * torch.tensor([0.0, 1, 1]).view(3, 1, 1),
    ],
    ids=["grey", "only edges", "blind to red"],
)
def test_kernels_that_hide_the_colour_raise_no_alarm(here, kernel):
    tensors = state()
    tensors["stem.0.0.weight"] = kernel(tensors["stem.0.0.weight"])
    model = recalibrated(sample(tensors), photos((3, 192, 192)))
    source = source_of(None, model=model)
    assert not source.differences
    assert source.claims[Fact.INPUT_SCALING].basis == Basis.GUESSED


@pytest.mark.parametrize("options", [{"mean": (1, 2)}, {"std": (0,)}, {"mean": (float("nan"),)}])
def test_unusable_numbers_are_refused(here, options):
    with pytest.raises(BadInput, match=r"Expected .* in `(mean|std)`, found"):
        converted(**options)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=6), st.sampled_from("\n\r"))
def test_the_added_layer_keeps_the_wiring_and_the_comments(links, end):
    lines = ["[net]", "width=8", "height=8", "channels=3", "# 0: a", "[conv]", "filters=3"]
    for index, (number, absolute) in enumerate(links, 1):
        source = number % index if absolute else number % index - index
        kinds = ["[route]", f"layers = {source} # why"], ["[shortcut]", f"from={source}"]
        lines += [f"# {index}: part{index}", *kinds[number % 2]]
    lines += ["[conv]", "filters=3", "share_index=0"]
    before = parse_network(("\r\n" if end == "\r" else end).join(lines))
    after = with_scaling_layer(before)
    assert has_scaling_layer(after)
    assert after.layers[-1]["owner"] == 1
    assert after.text.count("\r") in (0, after.text.count("\n"))
    for old, new in zip(before.layers, after.layers[1:], strict=True):
        assert new.input_indices == tuple(index + 1 for index in old.input_indices)
        assert title(after, new) == title(before, old)


def behind_an_activation(model):
    """In place: for 0..255, with no batch norm in the first layer."""
    fused(model.stem[0])[0].weight.data /= 255
    return model


def without_biases(model):
    """In place: for 0..255, which only the second batch norm remembers."""
    first = fused(model.stem[0])[0]
    first.weight.data /= 255
    first.bias = None
    return model


@pytest.mark.parametrize(
    "change", [behind_an_activation, without_biases, lambda m: fused(behind_an_activation(m))]
)
def test_a_model_for_bytes_is_noticed_without_a_first_batch_norm(here, change):
    options = {"model": change(sample()), "size": (192, 192), "output": "out", "validate": False}
    with pytest.raises(BadInput, match=r"std=0.00392157"):
        harness.export(**options)
    harness.export(**options, std=1 / 255)
    assert_computes(options["model"], "out.cfg", std=(1 / 255,))


def test_timms_record_of_the_input_counts_in_a_fused_model(here):
    model = fused(sample())
    model.pretrained_cfg = IMAGENET
    options = {"model": model, "size": (192, 192), "output": "out", "validate": False}
    with pytest.raises(
        BadInput, match=r"mean=\(0.485, 0.456, 0.406\), std=\(0.229.*trust_cfg=True"
    ):
        harness.export(**options)
    with pytest.raises(BadInput, match="pretrained_cfg"):
        harness.export(**options, mean=0.5, std=0.5)
    harness.export(**options, trust_cfg=True)
    assert_computes(model, "out.cfg")


def test_the_way_back_says_which_input_the_checkpoint_takes(here):
    template = saved(trained_for(sample(), std=(1 / 255,)).state_dict())
    converted(template, std=1 / 255)
    options = {"cfg": CFG, "template": template, "output": "back.pth"}
    with pytest.raises(BadInput, match=r"would take RGB in 0\.\.1.*trust_cfg=True"):
        harness.convert("out.weights", **options)
    harness.convert("out.weights", **options, trust_cfg=True)
    assert_computes(sample(torch.load("back.pth")), CFG)


@pytest.mark.parametrize(
    "first",
    [
        lambda: [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.BatchNorm2d(16)],
        lambda: [nn.BatchNorm2d(3), nn.Conv2d(3, 16, 3), nn.ReLU()],
    ],
    ids=["batch norm after the activation", "batch norm on the image"],
)
def test_a_forgotten_mean_is_noticed_wherever_the_batch_norm_is(here, first):
    torch.manual_seed(0)
    model = nn.Sequential(*first(), nn.Conv2d(16, 4, 3))
    options = {"model": model, "size": (64, 64), "output": "out", "validate": False}
    images = photos((3, 64, 64))
    recalibrated(model, preprocessed(images, **IMAGENET))
    with pytest.raises(BadInput, match="ImageNet's mean and deviation"):
        harness.export(**options)
    assert harness.export(**options, **IMAGENET).cfg.exists()
    recalibrated(model, images)
    assert harness.export(**options).cfg.exists()


def test_a_record_counts_unless_the_batch_norm_shows_that_it_is_outdated(here):
    model = sample()
    halves = SimpleNamespace(mean=(0.5,) * 3, std=(0.5,) * 3)
    model.transforms = SimpleNamespace(transforms=[halves])
    with pytest.raises(BadInput, match="`transforms` has other input"):
        converted(None, model=model)
    model.transforms.transforms = [SimpleNamespace(**IMAGENET)]
    assert converted(None, model=model) == converted()


class FrozenNorm(nn.Module):
    """A batch norm as a product and a sum, which is how detection libraries freeze one."""

    def __init__(self, norm):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, getattr(norm, name).detach().clone())

    def forward(self, x):
        gain = self.weight / (self.running_var + 1e-5).sqrt()
        offset = self.bias - self.running_mean * gain
        return x * gain[:, None, None] + offset[:, None, None]


def trained_on_imagenets_scale(*first_layers):
    torch.manual_seed(0)
    layers = [make() for make in first_layers]
    model = nn.Sequential(*layers, nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))
    return recalibrated(model, preprocessed(photos((3, 96, 96)), **IMAGENET))


def exported(model, **options):
    return harness.export(model=model, size=(96, 96), output="out", validate=False, **options)


def assert_gives_the_models_output(model, **scaling):
    images = photos((3, 96, 96), 2)
    with torch.no_grad():
        found = harness.load("out.cfg", "out.weights")(images)
        torch.testing.assert_close(found, model(preprocessed(images, **scaling)), rtol=0, atol=1e-4)


def test_a_frozen_batch_norm_still_shows_a_forgotten_mean(here):
    model = trained_on_imagenets_scale(lambda: nn.Conv2d(3, 16, 3))
    model[1] = FrozenNorm(model[1])
    with pytest.raises(BadInput, match="no image gives with darknet's"):
        exported(model)
    exported(model, **IMAGENET)
    assert_gives_the_models_output(model, **IMAGENET)


def test_a_cfg_without_batch_norms_does_not_hide_the_models_own(here):
    model = trained_on_imagenets_scale(lambda: nn.Conv2d(3, 16, 3))
    exported(fused(copy.deepcopy(model)), std=1)
    with pytest.raises(BadInput, match="no image gives with darknet's"):
        harness.convert(model, cfg="out.cfg", output="out.weights")
    harness.convert(model, cfg="out.cfg", output="out.weights", **IMAGENET)
    assert_gives_the_models_output(model, **IMAGENET)


LATE_NORMS = {
    "reflecting border": [lambda: nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect")],
    "second layer": [lambda: nn.Conv2d(3, 16, 3), nn.ReLU, lambda: nn.Conv2d(16, 16, 3)],
}


@pytest.mark.parametrize("first_layers", LATE_NORMS.values(), ids=LATE_NORMS)
@pytest.mark.parametrize("wrong", [{}, {"std": 1 / 255}, {"mean": 0.5}], ids=str)
def test_a_later_batch_norm_counts_against_any_scaling(here, first_layers, wrong):
    model = trained_on_imagenets_scale(*first_layers)
    with pytest.raises(BadInput, match=r"much better with other input.*ImageNet's mean"):
        exported(model, **wrong)
    exported(model, **IMAGENET)
    assert_gives_the_models_output(model, **IMAGENET)


def test_a_later_batch_norm_counts_against_a_checkpoints_stated_scaling(here):
    model = trained_on_imagenets_scale(*LATE_NORMS["second layer"])
    exported(model, trust_cfg=True)
    options = {"cfg": "out.cfg", "output": "out.weights"}
    with pytest.raises(BadInput, match=r"much better with other input.*ImageNet's mean"):
        harness.convert(saved(model.state_dict()), **options, std=1 / 255)
    harness.convert(saved(model.state_dict()), **options, **IMAGENET)
    assert_gives_the_models_output(model, **IMAGENET)


def test_a_normalised_model_is_not_taken_for_one_of_blank_images_in_bytes(here):
    model = trained_on_imagenets_scale(lambda: nn.Conv2d(3, 16, 3))
    with pytest.raises(BadInput, match=r"would be blank.*ImageNet's mean"):
        exported(model, std=1 / 255)


def test_a_nearly_dead_filter_raises_no_alarm_in_our_own_file(here):
    model = trained_on_imagenets_scale(lambda: nn.Conv2d(3, 16, 3, bias=False))
    model[0].weight.data[0] *= 1.3e-3
    recalibrated(model, photos((3, 96, 96)))
    exported(model)
    assert not from_weights(WeightsFile("out.weights"), read_network("out.cfg"), ()).differences
