"""Small networks under the keys of known code bases, and a way to follow a refusal's advice."""

import importlib
import importlib.util
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from harness import BadInput
from harness.formats import cfg
from harness.formats.network import read_network
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from tests.conftest import need
from tests.support.common import cfg_file, converted
from tests.support.seeded import photos, seeded_darknet

ERIK = "module_list.{0}.conv_{0}", "module_list.{0}.batch_norm_{0}"
ARCHIVE = "module_list.{0}.Conv2d", "module_list.{0}.BatchNorm2d"
TIANXIAOMO = "models.{0}.conv{0}", "models.{0}.bn{0}"
TRAINED = {"epoch": 9, "best_fitness": 0.5}
# eriklindernoren's code wants these in [net].
SCHEDULE = (
    "momentum=0.9 decay=0 learning_rate=0.001 burn_in=0 max_batches=1 policy=steps steps=1 scales=1"
)


def conv(activation="leaky", size=3, stride=1, more="pad=1"):
    return (
        f"[convolutional] batch_normalize=1 filters=16 size={size} stride={stride} {more} "
        f"activation={activation} "
    )


def detector(body="", head="", last="linear", classes=2):
    """A cfg with one head, and `body` in the middle."""
    return cfg_file(
        f"{SCHEDULE} {conv(stride=2)} {conv(stride=2)} {conv(stride=2)} {body} {conv()} "
        f"[convolutional] filters={2 * (5 + classes)} size=1 stride=1 pad=1 activation={last} "
        f"[yolo] mask=0,1 anchors=10,14,23,27 classes={classes} num=2 {head}",
        width=64,
        height=64,
    )


def tensors_for(path, style):
    """Seeded tensors for a cfg, under the keys of a code base that reads cfgs."""
    net = read_network(path)
    module = seeded_darknet(net)
    # Trained shifts spread around 0, where activations differ from each other.
    for block in module.blocks:
        if block.layer.arrays and block.bn:
            block.bn.bias.data -= 0.6
            block.bn.momentum = 1.0
    module.train()(photos(net.shape))
    tensors = {}
    for block in module.blocks:
        parts = (block.conv, block.bn) if block.layer.arrays else (None, None)
        for stem, part in zip(style, parts, strict=True):
            for name, tensor in part.state_dict().items() if part else ():
                tensors[f"{stem.format(block.layer.index)}.{name}"] = tensor
    return tensors


def source_of(checkpoint, path, **options):
    return read_source(SourceRequest(checkpoint, **options), read_network(path))


def refusal(checkpoint, path, match, **options):
    with pytest.raises(BadInput, match=match) as caught:
        converted(checkpoint, path, **options)
    return str(caught.value)


def followed(advice, path):
    """A copy of a cfg with the changes that a message asks for."""
    text = cfg.read_text(path)
    sections = cfg.parse(text, "")
    changes = []
    for key, value, lines in re.findall(r"(\w+)=(\S+) at lines? (\d+(?:, \d+)*)", advice):
        for line in map(int, lines.split(", ")):
            changes.append(([s for s in sections if s.line <= line][-1], {key: value}))
    assert changes, advice
    Path("followed.cfg").write_text(cfg.edit(text, changes))
    return Path("followed.cfg")


def eriks_model(path):
    """eriklindernoren's own model. It never calls the packages that his utilities import."""
    need("upstream", importlib.util.find_spec("pytorchyolo"), "install pytorchyolo with --no-deps")
    if "pytorchyolo.models" not in sys.modules:
        absent = [n for n in ("torchvision", "imgaug", "tqdm") if not importlib.util.find_spec(n)]
        with mock.patch.dict(sys.modules, {name: types.ModuleType(name) for name in absent}):
            models = importlib.import_module("pytorchyolo.models")
        sys.modules["pytorchyolo.models"] = models
    return sys.modules["pytorchyolo.models"].Darknet(str(path))
