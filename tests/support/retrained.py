"""The same trained networks, with their statistics or their input expressed in other ways."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness import BadInput
from tests.support.seeded import photos


def norms(model):
    return [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)]


@torch.no_grad()
def recalibrated(model, images, frozen=0.0, steps=None):
    """With statistics from `images`, but for a frozen share. `steps` is a short training."""
    layers = norms(model.eval())
    for norm in layers[int(frozen * len(layers)) :]:
        norm.train()
        norm.reset_running_stats()
        norm.momentum = 1 - 0.9**steps if steps else 1.0
    model(images)
    return model.eval()


def preprocessed(images, mean=(0.0,), std=(1.0,), bgr=False):
    scaled = (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    return scaled.flip(1) if bgr else scaled


@torch.no_grad()
def trained_for(model, mean=(0.0,), std=(1.0,), bgr=False):
    """As if it had been trained on such input. Only its padding then means something else."""
    kernel = next(model.parameters())
    norm = norms(model)[0]
    norm.running_mean -= (kernel.sum((2, 3)) * torch.tensor(mean)).sum(1)
    kernel *= torch.tensor(std).view(-1, 1, 1)
    if bgr:
        kernel.copy_(kernel.flip(1))
    return model


def assert_computes(model, cfg, weights="out.weights", **preprocessing):
    """The files give on plain images what the model gives on preprocessed ones."""
    images = photos((3, 96, 96), 2)
    with torch.no_grad():
        found = harness.load(cfg, weights)(images)
        wanted = model(preprocessed(images, **preprocessing))
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-3)


def advised_input(advice):
    """The first input options in a refusal, as keywords."""
    start = re.search(r"(mean|std|bgr)=|--mean", str(advice)).start()
    first = re.split(r"; |\. ", str(advice)[start:])[0]
    found = re.findall(r"(mean|std)[= ]\(?([-\d., ]*\d)", first)
    options = {key: tuple(map(float, values.split(","))) for key, values in found}
    return options | ({"bgr": True} if "bgr" in first else {})


def offered_mapping(error):
    """Save the mapping that a refusal offers, as its user would."""
    text = str(getattr(error, "value", error))
    Path("map.json").write_text(json.dumps(json.loads(text[text.index("{") :])))
    return "map.json"


def confirmed_mapping(checkpoint, cfg):
    with pytest.raises(BadInput, match="cannot tell which tensors") as refusal:
        harness.convert(checkpoint, cfg=cfg, output="refused.weights")
    assert not Path("refused.weights").exists()
    return offered_mapping(refusal)


def edited_as_advised(cfg, advice):
    lines = Path(cfg).read_text().splitlines()
    for text, number in re.findall(r"(\w+=[-\d,]+) at line (\d+)", str(advice)):
        lines[int(number) - 1] = text
    Path("advised.cfg").write_text("\n".join(lines) + "\n")
    return "advised.cfg"


def noise(shape):
    return torch.from_numpy(np.random.default_rng(0).random((5, *shape), np.float32))


def fused(model):
    """In place: every kernel takes in the batch norm that follows it."""
    for part in list(model.eval().modules()):
        children = list(part.named_children())
        if len(children) > 1 and isinstance(children[1][1], torch.nn.BatchNorm2d):
            (kernel_name, kernel), (norm_name, norm) = children[:2]
            setattr(part, kernel_name, torch.nn.utils.fuse_conv_bn_eval(kernel, norm))
            setattr(part, norm_name, torch.nn.Identity())
    return model
