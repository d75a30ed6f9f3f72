"""Seeded weights that behave like trained ones: calibrated on the photographs."""

import numpy as np
import torch
from torch import nn

from harness.formats import cfg
from harness.formats.layer import IMAGE
from harness.formats.network import read_network
from harness.formats.params import initial
from harness.images import find_images, fit, to_input
from harness.reference.module import Darknet


def photos(shape, count=5):
    pixels = [fit(path, shape)[0] for path in find_images([])[:count]]
    return torch.from_numpy(np.vstack([to_input(image) for image in pixels]))


def quieten(head, entries):
    """Leave a few boxes above the threshold, of ordinary sizes."""
    bias = head.bias.view(-1, entries)
    bias[:, 4], bias[:, 5:] = -2.0, -1.5 if entries > 12 else 1.0
    head.weight.view(len(bias), entries, -1)[:, :4] *= 0.3


@torch.no_grad()
def seeded(factory, shape=(3, 224, 224), seed=0, entries=0):
    """`entries` is 5 + classes for a detector."""
    torch.manual_seed(seed)
    module = factory()
    for part in module.modules():
        if isinstance(part, nn.Conv2d | nn.Linear) and part.weight.requires_grad:
            nn.init.kaiming_normal_(part.weight)
            if entries and part.bias is not None and len(part.bias) % entries == 0:
                quieten(part, entries)
        elif isinstance(part, nn.BatchNorm2d) and part.affine:
            # A positive beta keeps a deep random network from amplifying rounding errors.
            part.weight.uniform_(0.4, 0.9), part.bias.normal_(0.4, 0.3)
            part.momentum = 1.0
    module.train()(photos(shape))
    return module.eval()


@torch.no_grad()
def seeded_darknet(net, seed=0):
    """Our own module for a cfg, with each layer's output brought to about unit size."""
    rng = np.random.default_rng(seed)
    params = {layer.index: initial(layer, rng) for layer in net.weighted}
    for name, array in (item for p in params.values() for item in p.arrays.items()):
        if name in ("gamma", "mix"):
            array[:] = rng.uniform(0.4, 0.9, array.shape)
        elif name in ("beta", "bias"):
            array[:] = rng.normal(0.4, 0.3, array.shape)
    module, held = Darknet(net, params), {IMAGE: photos(net.shape, 2)}
    for block in module.blocks:
        layer, xs = block.layer, [held[i] for i in block.layer.input_indices]
        if layer.arrays and block.bn:
            variance, mean = torch.var_mean(block.linear(*xs), (0, 2, 3))
            block.bn.running_mean.copy_(mean)
            block.bn.running_var.copy_(variance + 0.1 * variance.mean() + 0.01 * mean**2 + 1e-4)
        elif layer.arrays and block.conv:
            block.conv.weight /= (block.linear(*xs).square().mean().sqrt()).clamp(min=1e-3)
            for head in net.readers[layer.index]:
                if head.kind in ("yolo", "region"):
                    quieten(block.conv, 5 + head["classes"])
        held[layer.index] = block(*xs)
        for i in net.finished_outputs(layer):
            del held[i]
    return module


def seeded_checkpoint(path, folder, seed=0):
    torch.save(seeded_darknet(read_network(path), seed).state_dict(), folder / "seeded.pt")
    return folder / "seeded.pt"


def resized(path, folder, width, height=None):
    """A copy of a cfg with another input size."""
    text = cfg.read_text(path)
    size = {"width": width, "height": height or width}
    (folder / path.name).write_bytes(cfg.encode(cfg.edit(text, [(cfg.parse(text, "")[0], size)])))
    return folder / path.name
