"""Adapted torchvision and timm models, trained and run by the commands that we print."""

import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file
from torchvision.transforms.functional import normalize

import harness
from harness.checkpoint.audit import photograph_batch
from harness.formats.network import read_network
from harness.formats.training import helper_layers
from tests.support import training
from tests.support.common import ASTRONAUT, ROOT, passed
from tests.support.seeded import seeded
from tests.support.training import losses, movements, printed, set_in_net, shell

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CHANCE = np.log(6)  # the loss of a guess among six classes


@pytest.fixture
def resnet18(pretrained):
    model = timm.create_model("resnet18")
    model.load_state_dict(load_file(pretrained("timm/resnet18.a1_in1k")))
    return model.eval()


def trained(command, stem, weights=None):
    """The losses of the printed command, from `weights` instead of the file that it names."""
    if weights:
        command = command.replace(f"{stem}.weights", weights)
    return losses(shell(command))


def test_a_resnet_gives_probabilities_in_darknets_own_command(here, resnet18):
    labels = timm.data.ImageNetInfo().label_descriptions()
    Path("imagenet.names").write_text("\n".join(labels))
    done = harness.export(model=resnet18, names="imagenet.names", output="net", **IMAGENET)
    passed(done)
    rows = re.findall(r"([\d.]+)%: (.*)", shell(printed(done.notes, "classifier predict")))
    assert "cat" in rows[0][1]
    assert 50 < sum(float(percent) for percent, _ in rows) <= 100.05


def test_a_resnet_learns_six_classes_as_fast_as_a_plain_copy(here, resnet18):
    harness.set_classes(resnet18, 6)
    options = {"model": resnet18, "names": training.write_names(), **IMAGENET}
    done = harness.export(size=(48, 48), for_training=True, output="net", **options)
    passed(done)
    assert "connected" not in {layer.kind for layer in read_network(done.cfg).layers}
    harness.convert(None, cfg=done.cfg, verbatim=True, output="plain.weights", **options)
    training.write_stripes("net.train.txt", 48)
    set_in_net(done.cfg, batch=16, subdivisions=1, max_batches=40, burn_in=0, learning_rate=0.03)
    command = printed(done.notes, "classifier train")
    last, moved = [], []
    for weights in ("net.weights", "plain.weights"):
        curve = trained(command, "net", weights)
        last.append(curve[-10:].mean())
        shares, _ = movements(done.cfg, weights, "net.backup/net.weights")
        moved.append(np.median(list(shares.values())))
    # Darknet draws its batches by the clock, so two runs of one file differ too.
    assert last[0] < CHANCE / 2
    assert last[0] < last[1] + CHANCE / 4
    assert 1 / 2 < moved[0] / moved[1] < 2


@pytest.mark.parametrize("way", ["export", "adapt", "save", "load and export"])
def test_helper_layers_of_a_mobilenet_stay_fixed(here, way):
    model = seeded(
        lambda: torchvision.models.mobilenet_v2(num_classes=6, width_mult=0.25), (3, 64, 64)
    )
    options = {"size": (32, 32), "validate": False, "trust_cfg": True}
    names = training.write_names()
    first = harness.export(model=model, names=names, output="first", **options, **IMAGENET)
    helpers = helper_layers(read_network(first.cfg))
    if way == "export":
        options |= {"names": names, **IMAGENET}
        done = harness.export(model=model, for_training=True, output="net", **options)
    elif way == "adapt":
        done = harness.adapt(first.weights, cfg=first.cfg, output="net")
    elif way == "save":
        done = harness.save(harness.load(first.cfg, first.weights), "net", for_training=True)
    else:
        loaded = harness.load(first.cfg, first.weights)
        done = harness.export(model=loaded, for_training=True, output="net", **options)
    training.write_stripes("net.train.txt", 32, 12)
    set_in_net(done.cfg, batch=8, subdivisions=1, max_batches=2, burn_in=0, decay=0.1)
    assert np.isfinite(trained(printed(done.notes, "classifier train"), "net")).sum() == 2
    shares, moved = movements(done.cfg, done.weights, "net.backup/net.weights")
    assert len(shares) - len(moved) == len(helpers) > 70
    assert len(moved) == 53  # the model's own convolutions, and its head


def test_a_default_file_trains_in_pytorch_once_it_is_scaled_back(here):
    model = seeded(lambda: torchvision.models.resnet18(num_classes=6), (3, 64, 64))
    options = {"model": model, "untrained": True}
    done = harness.export(size=(32, 32), validate=False, output="net", **options)
    harness.convert(None, cfg=done.cfg, verbatim=True, output="plain.weights", **options)
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))

    def step(weights, for_training=False):
        module = harness.load(done.cfg, weights, for_training=for_training).train()
        torch.nn.functional.cross_entropy(module(images), torch.arange(8) % 6).backward()
        kernels = [block.conv.weight for block in module.layers if block.bn]
        return np.median([float(x.grad.norm() / x.detach().norm()) for x in kernels])

    plain = step("plain.weights")
    assert step(done.weights) < plain / 100
    assert 1 / 4 < step(done.weights, for_training=True) / plain < 4


def as_trained(model):
    """With quiet residual branches, or a hundred random layers would amplify every rounding."""
    for name, part in model.named_modules():
        if name.endswith("bn3"):
            torch.nn.init.constant_(part.weight, 0.1)
    norms = [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:
        torch.nn.init.constant_(norm.bias, 0.2)
        norm.momentum = 1.0  # the first step sets its statistics
    return model


@pytest.mark.parametrize(
    ("example", "channels", "classes", "engine"), [(0, 9, 6, "opencv"), (1, 4, 1000, "native")]
)
def test_the_examples_in_the_docs(here, monkeypatch, example, channels, classes, engine):
    """With seeded weights in place of the downloads."""
    create_model, alexnet = timm.create_model, torchvision.models.alexnet
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained: as_trained(create_model(name))
    )
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: as_trained(alexnet()))
    monkeypatch.setenv("DARKNET_HARNESS_ENGINE", engine)
    page = (ROOT / "docs/training.md").read_text()
    *adaptations, train, predict = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    torch.manual_seed(0)
    # The audit searches for minutes if the statistics of so deep a network do not fit its images.
    images = torch.tensor(photograph_batch((channels, 64, 64)))
    scope = {"batches": [(images, torch.arange(len(images)))] * 2, "image": images[0].numpy()}
    exec(adaptations[example], scope)
    first_kernel = next(scope["model"].parameters())
    before = first_kernel.detach().clone()
    exec(train + predict, scope)
    assert not torch.equal(first_kernel[:, 3:], before[:, 3:])
    result = passed(scope["done"])
    assert not any("darknet classifier" in note for note in result.notes)
    assert any("always loads three channels" in note for note in result.notes)
    with torch.no_grad():
        wanted = (
            scope["model"].eval()(normalize(images[:1], scope["mean"], scope["std"])).softmax(1)[0]
        )
    assert len(wanted) == classes
    np.testing.assert_allclose(scope["probabilities"], wanted, 1e-3, 1e-6)


def test_the_command_under_unvalidated_runs_for_a_timm_model(here, pretrained):
    checkpoint = pretrained("timm/resnet18.a1_in1k")
    done = harness.export(
        checkpoint,
        model='timm:create_model("resnet18")',
        size=(64, 64),
        images=ASTRONAUT,
        validate=False,
        output="my net",
        **IMAGENET,
    )
    assert "PASS" in shell(training.check_command(done.notes))
