"""Files under one stem belong together, whichever command wrote them."""

import shutil
from pathlib import Path

import pytest
import torch

import harness
from harness import BadInput
from tests.support.common import CFG, CHECKPOINT, NAMES, SCENE, sample

pytestmark = pytest.mark.usefixtures("here")


def with_a_deploy_cfg():
    done = harness.convert(CHECKPOINT, cfg=CFG, output="net.weights", for_training=True)
    assert done.cfg == Path("net.deploy.cfg")


def test_an_export_removes_the_cfg_of_the_weights_that_it_replaces():
    with_a_deploy_cfg()
    harness.export(model=sample(), size=(192, 192), output="net", validate=False)
    assert not Path("net.deploy.cfg").exists()


def test_but_never_one_that_it_reads():
    with_a_deploy_cfg()
    with pytest.raises(BadInput, match=r"net\.deploy\.cfg"):
        harness.adapt(CHECKPOINT, cfg="net.deploy.cfg", channels=1, output="net")
    assert Path("net.deploy.cfg").exists()


def test_a_deploy_cfg_has_the_names_of_its_stem():
    with_a_deploy_cfg()
    shutil.copy(CFG, "net.cfg")
    shutil.copy(NAMES, "net.names")
    Path("other.names").write_text("a\nb\nc\n")
    found = harness.detect("net.weights", images=SCENE).images[0].boxes
    assert found
    assert {box.name for box in found} <= set(NAMES.read_text().split())


def test_names_in_another_order_cannot_be_scored_against_numbered_labels():
    harness.export(model=sample(), size=(192, 192), output="a", names=NAMES, validate=False)
    for suffix in ("cfg", "weights"):
        shutil.copy(f"a.{suffix}", f"b.{suffix}")
    Path("b.names").write_text("\n".join(reversed(NAMES.read_text().split())))
    Path("data").mkdir()
    shutil.copy(SCENE, "data/scene.png")
    harness.detect("a.weights", images="data", save_labels="data")
    with pytest.raises(BadInput, match=r"as class 0, and a\.weights as class 2.*classes\.txt"):
        harness.evaluate("b.weights", images="data", against="a.weights")
    shutil.copy(NAMES, "data/classes.txt")
    assert harness.evaluate("b.weights", images="data", against="a.weights").verdict == "fail"


def test_a_module_that_was_trained_on_normalised_images_is_not_saved(golden):
    module = harness.load(golden.cfg, golden.weights)
    mean = torch.tensor([0.485, 0.456, 0.406])
    std = torch.tensor([0.229, 0.224, 0.225])
    first = module.layers[0]
    with torch.no_grad():
        first.bn.running_mean -= first.conv.weight.sum((2, 3)) @ mean
        first.conv.weight *= std.view(1, 3, 1, 1)
    with pytest.raises(BadInput, match=r"harness\.export with mean="):
        harness.save(module, "net")
    assert harness.export(
        model=module, mean=mean, std=std, size=(96, 96), output="net", validate=False
    )
