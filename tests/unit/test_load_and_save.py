"""A module from `load` takes surgery and other layers, and goes back to darknet's files."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness import BadInput
from harness.formats.network import read_network
from tests.support.common import CFG, NAMES, converted, sample
from tests.support.retrained import assert_computes, trained_for
from tests.support.seeded import photos

X = photos((3, 192, 192), 1)


@pytest.fixture
def loaded(here):
    converted()
    return harness.load(CFG, "out.weights")


def assert_saves(module, x=X):
    saved = harness.save(module, "mine")
    again = harness.load(saved.cfg, saved.weights)
    torch.testing.assert_close(again(x), module.eval()(x), rtol=0, atol=2e-3)
    assert again.names == module.names
    return read_network(saved.cfg)


def test_it_knows_its_names_and_anchors(loaded):
    assert loaded.names == NAMES.read_text().split()
    table = torch.tensor(loaded.net.heads[0]["anchors"]).view(-1, 2)
    for anchors, head in zip(loaded.anchors, loaded.net.heads, strict=True):
        assert anchors.tolist() == table[list(head["mask"])].tolist()


def test_a_stray_names_file_is_only_offered(here, capsys):
    Path("net.cfg").write_text(CFG.read_text())
    Path("other.names").write_text("a\nb\nc\n")
    assert harness.load("net.cfg").names == []
    assert "other.names" in capsys.readouterr().err
    assert harness.load("net.cfg", names="other.names").names == ["a", "b", "c"]


def test_a_verbatim_save_gives_the_same_bytes(loaded):
    saved = harness.save(loaded, "mine.weights", verbatim=True)
    assert saved.weights.read_bytes() == Path("out.weights").read_bytes()


def test_surgery_and_training_are_saved_with_a_cfg_that_fits(loaded):
    old = loaded(X)
    harness.set_input_channels(harness.set_classes(loaded, 4, keep=[2, 0]), 4)
    x = torch.cat([X, X[:, :1]], 1)
    for new, before in zip(loaded(x), old, strict=True):
        wanted = before.unflatten(1, (2, -1))[:, :, [0, 1, 2, 3, 4, 7, 5]]
        torch.testing.assert_close(new.unflatten(1, (2, -1))[:, :, :7], wanted, rtol=0, atol=1e-3)
    assert (loaded.net.classes, loaded.net.shape[0]) == (4, 4)
    assert loaded.names == ["triangle", "circle", "class 2", "class 3"]
    sum(head.mean() for head in loaded.train()(x)).backward()
    torch.optim.SGD(loaded.parameters(), lr=0.01).step()
    net = assert_saves(loaded, x)
    assert (net.classes, net.shape[0]) == (4, 4)


def test_an_assigned_layer_takes_effect_and_is_saved(loaded):
    for head in loaded.net.heads:
        feeder = loaded.net.layers[head.input_indices[0]]
        loaded.layers[feeder.index] = nn.Conv2d(feeder.inputs[0][0], 12, 1)
    assert [y.shape[1] for y in copy.deepcopy(loaded)(X)] == [12, 12]
    with pytest.raises(BadInput, match="Expected 1 class names"):
        harness.save(loaded, "mine")
    loaded.names = ["thing"]
    assert assert_saves(loaded).classes == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda block: nn.Sequential(block, nn.ReLU()),
        lambda block: block.conv,
        lambda block: block.register_forward_hook(lambda *call: call[-1].relu()) and block,
    ],
)
def test_what_the_cfg_cannot_say_is_not_saved(loaded, change):
    loaded.layers[0] = change(loaded.layers[0])
    with pytest.raises(BadInput, match=r"harness\.export"):
        harness.save(loaded, "mine")
    assert not list(Path().glob("mine*"))


def test_save_destroys_nothing(loaded):
    with pytest.raises(BadInput, match="also an input"):
        harness.save(loaded, "out")
    Path("mine.cfg").write_text("# my own\n")
    with pytest.raises(BadInput, match="a file is there already"):
        harness.save(loaded, "mine")
    with pytest.raises(BadInput, match=r"from harness\.load"):
        harness.save(sample(), "other")
    assert sorted(path.name for path in Path().iterdir()) == ["mine.cfg", "out.weights"]


def test_training_that_went_on_with_bgr_is_asked_about(here, golden):
    original = harness.load(golden.cfg, golden.weights)
    trained = trained_for(original, bgr=True)
    with pytest.raises(BadInput, match=r"pass bgr=True.*pass bgr=False"):
        harness.save(trained, "mine")
    assert not list(Path().glob("mine*"))
    harness.save(trained, "out", bgr=True)
    assert_computes(original, "out.cfg", bgr=True)


def test_a_model_that_was_bluish_when_it_was_loaded_is_saved(here, golden):
    trained = trained_for(harness.load(golden.cfg, golden.weights), bgr=True)
    bluish = harness.save(trained, "bluish", bgr=False)
    module = harness.load(bluish.cfg, bluish.weights)
    bluish.weights.unlink()
    assert harness.save(copy.deepcopy(module), "mine").weights.exists()
