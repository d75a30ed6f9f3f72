import pickle
import re
import struct
from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness import BadInput
from harness.formats.network import read_network
from harness.formats.signature import signed
from harness.formats.weights import WeightsFile
from tests.support import classifiers, detectors
from tests.support.common import CFG, CHECKPOINT, cfg_file, converted, sample, saved
from tests.support.seeded import photos, seeded
from tests.support.surgery import changed, copied, refused

X = photos((3, 192, 192), 2)


def close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-3)


def as_module(channels=None, order=None, **options):
    return harness.set_input_channels(sample(), channels, order=order, **options)


def as_files(channels=None, order=None, **options):
    done = harness.adapt(
        CHECKPOINT, cfg=CFG, output="a", channels=channels, channel_order=order, **options
    )
    return harness.load(done.cfg, done.weights)


@pytest.mark.parametrize("adapted", [as_module, as_files])
def test_channels(here, adapted):
    grey, wanted = X[:, :1], sample()(X)
    close(adapted(1)(grey), sample()(grey.repeat(1, 3, 1, 1)))
    close(adapted(5)(torch.cat([X, X[:, :2]], 1)), wanted)
    close(adapted(7, fill="repeat")(X.repeat(1, 3, 1, 1)[:, :7]), wanted)
    close(adapted(order=[2, 1, 0])(X.flip(1)), wanted)
    kernel = next(adapted(4, fill="mean").parameters())
    close(kernel[:, 3], kernel[:, :3].mean(1))
    noise = next(adapted(40, fill="normal").parameters())[:, 3:]
    assert 0.0009 < noise.std() < 0.0011
    assert noise.equal(next(adapted(40, fill="normal").parameters())[:, 3:])


class TwoStems(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.a, self.b = nn.Conv2d(3, 2, 1), nn.Conv2d(3, 3, 3, 2, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.last(self.a(x) + self.b(nn.functional.avg_pool2d(x, 2)))


def test_first_convolutions_are_found_by_data_flow():
    model = harness.set_input_channels(TwoStems().double().requires_grad_(False).train(), 6)
    assert [part.in_channels for part in (model.last, model.a, model.b)] == [3, 6, 6]
    assert (model.a.weight.dtype, model.a.weight.requires_grad) == (torch.double, False)
    assert model.training


def test_a_change_that_cannot_work_leaves_the_model_alone():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 2, 1))
    with pytest.raises(BadInput, match="one by one"):
        harness.set_input_channels(model, 4)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Unflatten(1, (2, 2)),
        nn.Flatten(),
    )
    with pytest.raises(BadInput):
        harness.set_classes(model, 5)
    assert model[0].out_channels == len(model[0].weight) == 4


def test_adapt_keeps_and_adds_classes_in_the_cfg_names_and_weights(here):
    text = CFG.read_text().replace("classes=3", "classes = 3  # shapes").replace("\n", "\r\n")
    Path("old.cfg").write_bytes(text.encode())
    Path("old.names").write_text("circle\nsquare\ntriangle\n")
    options = {"keep_classes": ["Triangle", 0], "classes": 4, "for_training": False}
    harness.adapt(CHECKPOINT, cfg="old.cfg", output="new", **options)
    wanted = text.replace("classes = 3", "classes = 4").replace("filters=16", "filters=18")
    wanted = signed(wanted.replace("\r\n", "\n"), Path("new.names").read_bytes())
    assert Path("new.cfg").read_bytes().decode() == wanted
    assert Path("new.names").read_text().splitlines() == [
        "triangle",
        "circle",
        "class 2",
        "class 3",
    ]
    for new, old in zip(harness.load("new.cfg", "new.weights")(X), sample()(X), strict=True):
        new, old = new.unflatten(1, (2, -1)), old.unflatten(1, (2, -1))
        close(new[:, :, :7], old[:, :, [0, 1, 2, 3, 4, 7, 5]])
        assert new[:, :, 7:].sigmoid().max() < 1e-3


@pytest.mark.parametrize("factory", [detectors.yolov5n, detectors.yolov7_tiny])
def test_set_classes_keeps_the_chosen_scores_and_starts_a_new_class_silent(factory):
    model = seeded(factory, entries=85)
    old = model(X)[0]
    new = harness.set_classes(model, 3, keep=[2, 0])(X)[0]
    close(new[..., :7], old[..., [0, 1, 2, 3, 4, 7, 5]])
    assert new[..., 7].max() < 1e-3


def test_a_classifier():
    model = harness.make_pool_adaptive(classifiers.ResNet((1, 1, 1, 1), squeeze=True).eval())
    old = model(X)
    close(harness.set_classes(model, 3, keep=[7, 5])(X)[:, :2], old[:, [7, 5]])
    assert harness.drop_classifier(model)(torch.ones(1, 3, 300, 260)).shape == (1, 2048)


class Backbone(nn.Module):
    """Its forward has no place for a head."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, 2)

    def forward(self, x):
        return self.conv(x).relu().mean((2, 3))


def test_a_backbone_with_no_place_for_a_head_gets_one(capsys):
    model = Backbone().double()
    before = copied(model)
    harness.set_classes(model, 6)
    assert "new_head: added Linear(in_features=8, out_features=6" in capsys.readouterr().err
    assert not changed(model, before)
    scores = pickle.loads(pickle.dumps(model))(X.double())
    assert scores.shape == (2, 6)
    close(harness.set_classes(model, keep=[4])(X.double()), scores[:, [4]])


def test_scores_that_look_like_features_can_be_named():
    model = Backbone()
    old = model(X)
    refused(harness.set_classes, model, keep=[4], match="pass it as head=")
    close(harness.set_classes(model, keep=[4], head="conv")(X), old[:, [4]])


def test_a_linear_layer_before_a_dropped_classifier_is_no_classifier():
    model = nn.Sequential(Backbone(), nn.Linear(8, 5), nn.Linear(5, 3), nn.Softmax(1))
    features = model[:2](X)
    assert harness.drop_classifier(model)(X).equal(features)
    refused(harness.drop_classifier, model, match="no classifier to drop")
    assert harness.set_classes(model, 6)[:2](X).equal(features)
    assert model(X).shape == (2, 6)


class TwoTasks(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.backbone = Backbone()
        self.colour = nn.Linear(8, 4)
        self.shape = nn.Linear(8, shapes)

    def forward(self, x):
        return self.colour(self.backbone(x)), self.shape(self.backbone(x))


class NeedsTargets(TwoTasks):
    def forward(self, x, targets=None):
        colour, shape = super().forward(x)
        return (colour - targets) + (shape - targets) if self.training else colour


def test_heads_of_different_tasks_have_to_be_named():
    model = TwoTasks(7)
    refused(harness.set_classes, model, 6, match="4 in colour, 7 in shape.*head=")
    assert [y.shape[1] for y in harness.set_classes(model, 6, head="shape")(X)] == [4, 6]


def test_a_head_that_training_may_use_is_not_left_behind():
    model = NeedsTargets(4)
    refused(harness.set_classes, model, 6, match=r"head=\['colour', 'shape'\]")
    harness.set_classes(model, 6, head=["colour", "shape"])
    assert model(X, torch.ones(2, 6)).shape == (2, 6)


def test_rows_of_boxes_are_not_taken_for_a_classifiers_scores():
    class Rows(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1).reshape(-1, self.out_channels // 2)

    model = Rows(3, 16, 8, 8)
    refused(harness.set_classes, model, 6, match="pass anchors=")
    assert harness.set_classes(model, 6, anchors=2)(X).shape[1] == 11


def test_a_forward_that_knows_the_old_count_is_refused():
    class Reshaped(TwoTasks):
        def forward(self, x):
            return self.colour(self.backbone(x)).view(-1, 4)

    refused(harness.set_classes, Reshaped(1), 8, match="Expected 8 classes")


def test_the_last_layer_of_a_backbones_file_is_not_replaced(here):
    cfg = cfg_file("[convolutional] filters=8 size=3 activation=leaky [avgpool]")
    weights = harness.save(harness.load(cfg), "backbone").weights
    with pytest.raises(BadInput, match="a backbone and not a classifier"):
        harness.adapt(weights, cfg=cfg, classes=6, output="a")
    with_head = cfg_file(
        "[convolutional] filters=8 size=3 activation=leaky [avgpool] "
        "[connected] output=6 activation=linear",
        path="head.cfg",
    )
    assert harness.adapt(weights, cfg=cfg, into=with_head, output="a").initialised == [2]


def test_load_matching_loads_what_fits_and_reports_the_rest(here):
    def build(channels, outputs):
        return nn.Sequential(
            nn.Conv2d(channels, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs)
        )

    for before, after in ((100, 150), (1, 6)):
        old, new = build(3, before), build(3, after)
        report = harness.load_matching(new, saved({"model": old.state_dict()}))
        assert report.skipped == {
            "3.weight": ((before, 4), (after, 4)),
            "3.bias": ((before,), (after,)),
        }
        assert (list(report.loaded), report.adapted, report.missing) == (
            ["0.weight", "0.bias"],
            {},
            {},
        )
        assert new[0].weight.equal(old[0].weight)
    report = harness.load_matching(build(5, 1).append(nn.Linear(1, 1)), "model.pth")
    assert re.search("adapted 0.weight: 4×3×3×3 to 4×5×3×3\nmissing 4.weight", str(report))
    with pytest.raises(BadInput, match="no tensor fits"):
        harness.load_matching(sample(), "model.pth")


def test_adapt_resets_the_count_of_images_seen(here):
    Path("old.weights").write_bytes(struct.pack("<iiiQ", 0, 2, 5, 32_000_000) + converted()[20:])
    done = harness.adapt("old.weights", cfg=CFG, output="a", for_training=False)
    assert done.weights.read_bytes() == converted()


def test_a_cutoff_for_hank_gives_a_full_length_file(here):
    part = harness.adapt(CHECKPOINT, cfg=CFG, cutoff=7, output="part").weights.read_bytes()
    whole = harness.adapt("part.weights", cfg=CFG, output="whole").weights.read_bytes()
    assert whole.startswith(part)
    assert len(part) < len(whole) == len(converted())
    assert (
        harness.adapt(CHECKPOINT, cfg=CFG, cutoff=7, target="hank", output="h").weights.read_bytes()
        == whole
    )


def test_any_layers_and_the_rest_from_a_second_file(here):
    other = harness.adapt(CHECKPOINT, cfg=CFG, layers=[0], seed=5, output="other")
    mixed = harness.adapt(
        CHECKPOINT, cfg=CFG, layers=[2, 3, 10], rest=other.weights, output="mixed"
    )
    harness.adapt(CHECKPOINT, cfg=CFG, output="out")
    assert not mixed.initialised
    for layer in read_network(CFG).weighted:
        origin = WeightsFile("out.weights" if layer.index in (2, 10) else other.weights)
        assert (
            WeightsFile(mixed.weights).arrays(layer)["kernel"] == origin.arrays(layer)["kernel"]
        ).all()


def test_into_another_network(here):
    harness.adapt(CHECKPOINT, cfg=CFG, channels=1, output="grey")
    assert harness.adapt(
        CHECKPOINT, cfg=CFG, into="grey.cfg", layers=range(1, 22), output="a"
    ).initialised == [0]
    with pytest.raises(BadInput, match=r"layer 0 .* other shapes"):
        harness.adapt(CHECKPOINT, cfg=CFG, into="grey.cfg", output="b")


def test_the_names_that_were_read_are_not_overwritten(here):
    Path("old.cfg").write_text(CFG.read_text())
    Path("new.names").write_text("a\nb\nc\n")
    with pytest.raises(BadInput, match="also an input"):
        harness.adapt(CHECKPOINT, cfg="old.cfg", names="new.names", keep_classes=[0], output="new")
