"""A class that is kept has the scores and the name that it had, or the change is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness import BadInput
from harness.formats.network import read_network
from harness.formats.params import initial
from harness.formats.weights import write_weights

X = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))
POOL = "[avgpool]"
YOLO = "[yolo] classes=3 num=1 mask=0 anchors=4,4"
REGION = "[region] classes=3 num=1 coords=4 softmax=1 anchors=1,1"


def conv(filters, more=""):
    return f"[convolutional] filters={filters} size=1 activation=linear {more}"


def depthwise(filters):
    return conv(filters, f"groups={filters}")


def write(*sections):
    text = " ".join(["[net] width=8 height=8 channels=3", conv(6), *sections])
    Path("net.cfg").write_text("\n".join(text.split()) + "\n")
    Path("net.names").write_text("cat\ndog\nfox\n")
    net = read_network("net.cfg")
    rng = np.random.default_rng(0)
    params = {layer.index: initial(layer, rng) for layer in net.weighted}
    with open("net.weights", "wb") as file:
        write_weights(file, net.weighted, params, verbatim=True)
    return harness.load("net.cfg", "net.weights")


def adapt(**options):
    return harness.adapt("net.weights", cfg="net.cfg", output="mine", **options)


def adapted(**options):
    result = adapt(**options)
    return harness.load(result.cfg, result.weights)


CLASSIFIERS = {
    "depthwise": [conv(3), depthwise(3), POOL],
    "slope": [conv(3), depthwise(3), "[shortcut] from=1 activation=linear", POOL],
    "gate": [conv(3), depthwise(3), "[sam] from=1", POOL],
    "temperature": [POOL, "[connected] output=3 activation=linear", depthwise(3)],
    "two heads": [conv(3), "[route] layers=0", conv(3), "[shortcut] from=1", POOL],
}


@pytest.mark.parametrize("keep", [[2, 0, 1], [2, 0]])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classes_are_followed_back_to_the_layers_that_make_them(here, name, keep):
    old = write(*CLASSIFIERS[name], "[softmax]")
    wanted = old(X)[:, keep]
    torch.testing.assert_close(adapted(keep_classes=keep)(X), wanted / wanted.sum(1, True))


def test_a_class_can_be_added_before_a_depthwise_layer(here):
    old = write(*CLASSIFIERS["depthwise"], "[softmax]")(X)
    new = adapted(keep_classes=[2, 0], classes=4)(X)
    torch.testing.assert_close(new[:, 0] / new[:, 1], old[:, 2] / old[:, 0])


def test_a_detectors_classes_are_followed_back_too(here):
    old = write(conv(8), depthwise(8), YOLO)
    wanted = old(X)[0][:, [0, 1, 2, 3, 4, 7, 5]]
    torch.testing.assert_close(adapted(keep_classes=[2, 0])(X)[0], wanted)
    with pytest.raises(BadInput, match="might start with high scores"):
        adapt(classes=4)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ([conv(3, "groups=3"), POOL], "one filter a class"),
        ([conv(3), conv(3), "[shortcut] from=1", POOL], "reads what would change"),
        ([conv(8), YOLO, "[route] layers=1", conv(8), YOLO], "reads what would change"),
        ([POOL, conv(3), "[route] layers=1", conv(3)], "second output"),
        ([conv(3), conv(3), conv(3, "share_index=2"), POOL], "keep their scores"),
    ],
)
def test_an_order_that_would_change_the_scores_is_refused(here, sections, message):
    write(*sections)
    with pytest.raises(BadInput, match=message):
        adapt(keep_classes=[2, 0, 1])
    assert not Path("mine.weights").exists()


def test_a_channel_order_that_would_change_a_shared_kernel_is_refused(here):
    write(conv(3), conv(6, "share_index=0"), conv(3), POOL)
    with pytest.raises(BadInput, match="same output from the reordered"):
        adapt(channel_order=[2, 1, 0])


@pytest.mark.parametrize("key", ["names", "labels"])
def test_no_command_uses_the_users_names_in_another_order(here, key):
    write(conv(3), POOL, "[softmax]")
    Path("mine.data").write_text(f"classes=2\n{key} = own.txt\n")
    Path("own.txt").write_text("cat\ndog\n")
    notes = "\n".join(adapt(keep_classes=["dog", "cat"]).notes)
    assert "calls class 0 'cat' where the model has 'dog'" in notes
    assert "darknet classifier" not in notes
    Path("own.txt").write_text("Dog\ncat\n")
    assert "darknet classifier" in "\n".join(adapt(keep_classes=["dog", "cat"]).notes)


def test_save_refuses_a_softmax_that_lost_classes_until_it_is_trained(here):
    module = harness.set_classes(write(conv(8), REGION), keep=[2, 0])
    harness.set_classes(module, keep=[1, 0])
    with pytest.raises(BadInput, match="class scores are a softmax"):
        harness.save(module, "mine")
    assert "Train this before" in harness.save(module, "mine", for_training=True).notes[0]
    module(X)[0].square().mean().backward()
    torch.optim.Adam(module.parameters()).step()
    assert not harness.save(module, "mine").notes


def test_save_takes_a_softmax_that_was_reordered_or_has_new_classes(here):
    module = harness.set_classes(write(conv(8), REGION), keep=[2, 0, 1])
    assert not harness.save(module, "mine").notes
    harness.set_classes(module, 2, keep=[0])
    assert "Train this before" in harness.save(module, "mine").notes[0]


def test_a_last_log_softmax_needs_no_training(here):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LogSoftmax(1)
    model = nn.Sequential(*layers).eval()
    options = {"output": "net", "size": (8, 8), "validate": False, "untrained": True}
    with pytest.raises(BadInput, match=r"return the logits.*softmax=True"):
        harness.export(model, **options)
    harness.export(model[:-1], softmax=True, **options)
    torch.testing.assert_close(harness.load("net.cfg", "net.weights")(X).log(), model(X))
