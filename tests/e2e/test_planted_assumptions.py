"""Faults in what both sides assume, and in the files around the weights.

Darknet can show one only where the model decodes its own boxes. Other evidence finds the rest.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from tests.support.classifiers import IMAGENET
from tests.support.common import CFG, CHECKPOINT, SCENE, edited_cfg, sample, saved, state
from tests.support.decoders import Decoding
from tests.support.retrained import trained_for


def swapped_masks():
    text = CFG.read_text().replace("mask=2,3", "mask=x").replace("mask=0,1", "mask=2,3")
    Path("edited.cfg").write_text(text.replace("mask=x", "mask=0,1"))
    return "edited.cfg"


def unrepaired_class():
    body = harness.set_classes(sample(), keep=[0], anchors=2)
    cfg = harness.adapt(CHECKPOINT, cfg=CFG, keep_classes=[0], output="one").cfg
    model = Decoding(body=body, classes=torch.ones_like)
    return {"model": model, "cfg": cfg, "weights": "one.weights"}


def other_input(**scaling):
    return {"checkpoint": saved(trained_for(sample(), **scaling).state_dict())}


def reversed_under_a_mapping():
    tensors = state()
    tensors["fine.0.0.weight"] = tensors["fine.0.0.weight"].roll(32, 1)
    Path("map.json").write_text('{"4": "residual.0", "5": "residual.1", "19": "fine.0"}')
    return {"checkpoint": saved(tensors), "mapping": "map.json"}


def swapped_in_a_mapping():
    Path("map.json").write_text('{"4": "residual.1", "5": "residual.0"}')
    return {"checkpoint": CHECKPOINT, "mapping": "map.json"}


def pickled_gelu():
    model = sample()
    model.stem[1][2] = nn.GELU()
    return {"checkpoint": saved(model)}


def with_names(text):
    Path("a.names").write_text(text)
    checkpoint = saved({"model": state(), "names": ["circle", "square", "triangle"]})
    return {"checkpoint": checkpoint, "names": "a.names"}


def untidy(old, new, target):
    return {"checkpoint": CHECKPOINT, "cfg": edited_cfg(old, new), "target": target}


# The options that hold the fault, its cause, and its layer.
DARKNET_SHOWS = {
    "anchors against the model's boxes": (
        lambda: {"model": Decoding(), "cfg": edited_cfg("72,72", "90,72")},
        "anchors",
        14,
    ),
    "masks against the model's boxes": (
        lambda: {"model": Decoding(), "cfg": swapped_masks()},
        "anchors",
        14,
    ),
    "another scale of the centres": (lambda: {"model": Decoding(scale=1.2)}, "box-decoding", 14),
    "an ignored class output": (unrepaired_class, "class-ignored", 13),
}
BOTH_SIDES_AGREE = {
    # The scene's objects are close to their anchors, where the two formulas meet.
    "sizes as in YOLOv5": (
        lambda: {"model": Decoding(grow=lambda t: (2 * t.sigmoid()) ** 2)},
        "box-decoding",
        14,
    ),
    "masks against an attribute": (
        lambda: {"model": sample(), "cfg": swapped_masks()},
        "anchors",
        14,
    ),
    "input in 0..255": (lambda: other_input(std=(1 / 255,)), "normalisation", 0),
    "ImageNet's scaling": (lambda: other_input(**IMAGENET), "normalisation", 0),
    "a reversed concatenation": (reversed_under_a_mapping, "reversed-concat", 18),
    "twins swapped in a mapping": (swapped_in_a_mapping, "layers-swapped", 4),
    "a pickled activation": (pickled_gelu, "activation", 1),
    "names in another order": (lambda: with_names("square\ncircle\ntriangle\n"), "names", None),
    "an empty line before the names": (
        lambda: with_names("\ncircle\nsquare\ntriangle\n"),
        "names",
        None,
    ),
    "a comment after a section": (
        lambda: untidy("[yolo]", "[yolo] # a", "pjreddie"),
        "cfg-text",
        14,
    ),
    "a default that differs": (
        lambda: untidy("[upsample]\nstride=2", "[upsample]", "opencv"),
        "cfg-text",
        17,
    ),
    "a fault of the default build": (
        lambda: {"checkpoint": CHECKPOINT, "target": "hank"},
        "engine",
        9,
    ),
}


@pytest.mark.parametrize("name", DARKNET_SHOWS | BOTH_SIDES_AGREE)
def test_it_fails_with_its_cause(here, name):
    options, cause, layer = (DARKNET_SHOWS | BOTH_SIDES_AGREE)[name]
    result = harness.check(**{"cfg": CFG, "images": SCENE} | options())
    assert (result.verdict, result.cause, result.first_bad_layer) == ("fail", cause, layer)
    assert any(not image.agrees for image in result.images) == (name in DARKNET_SHOWS)
