"""Surgery on torchvision's and timm's classifiers, backbones and segmentation models."""

import copy

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torchvision import models

import harness
from tests.support.seeded import photos
from tests.support.surgery import changed, copied, refused, shapes

X = photos((3, 64, 64), 2)
LABELS = torch.tensor([0, 5])


def learns(model, loss):
    """Whether the loss reaches every trainable tensor."""
    loss.backward()
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    return trainable and all(t.grad is not None and t.grad.isfinite().all() for t in trainable)


@pytest.mark.parametrize("name", ["mobilenetv2_100", "efficientnet_b0", "mobilenetv3_small_050"])
@pytest.mark.parametrize("dropped", [False, True])
def test_a_timm_backbone_keeps_every_layer_and_gets_a_head(name, dropped):
    model = timm.create_model(name, num_classes=1000 if dropped else 0).eval()
    if dropped:
        harness.drop_classifier(model)
    before = copied(model)
    features = model(X)
    harness.set_classes(model, 6)
    assert not changed(model, before)
    assert model(X).equal(model.get_classifier()(features))
    assert model(X).min() < 0
    timm.create_model(name, num_classes=6).load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s", "dla34"])
def test_timms_other_kinds_of_head_are_as_its_constructor_makes_them(name):
    model = timm.create_model(name)
    wanted = shapes(timm.create_model(name, num_classes=6))
    assert shapes(harness.set_classes(model, 6)) == wanted
    assert shapes(harness.drop_classifier(model)) == shapes(timm.create_model(name, num_classes=0))
    assert shapes(harness.set_classes(model, 6)) == wanted


@pytest.mark.parametrize("name", ["mobilenetv2_100", "mobilenetv3_small_050", "convnext_atto"])
def test_there_is_no_classifier_to_drop_from_a_backbone(name):
    model = timm.create_model(name, num_classes=0)
    refused(harness.drop_classifier, model, match="no classifier to drop")
    refused(harness.set_classes, model, 6, keep=[0], match="no classes to keep")


def without(model, name):
    model.set_submodule(name, nn.Identity())
    return model


@pytest.mark.parametrize(
    "backbone",
    [
        lambda: without(models.resnet18(), "fc"),
        lambda: without(models.mobilenet_v2(), "classifier"),
        lambda: without(models.mobilenet_v3_small(), "classifier.3"),
        lambda: without(timm.create_model("mobilenetv2_100"), "classifier"),
        lambda: harness.drop_classifier(models.mobilenet_v2()),
        lambda: harness.drop_classifier(models.squeezenet1_1()),
        lambda: models.mobilenet_v2().features,
        lambda: models.mobilenet_v2().features[:-1],
        lambda: models.alexnet().features,
        lambda: nn.Sequential(*list(models.resnet18().children())[:-1]),
        lambda: timm.create_model("convnext_atto", num_classes=0, global_pool="max"),
    ],
)
def test_any_backbone_keeps_every_layer_and_gets_a_head(backbone):
    model = backbone().requires_grad_(False)
    before = copied(model)
    harness.set_classes(model, 6)
    assert not changed(model, before)
    scores = model.train()(X)
    assert scores.shape == (2, 6)
    assert learns(model, F.cross_entropy(scores, LABELS))


def test_a_pyramid_of_features_is_not_taken_for_heads():
    pyramid = models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None
    )
    refused(harness.set_classes, pyramid, 6, match="do not show what fpn")
    stages = timm.create_model("resnet18", features_only=True)
    refused(harness.set_classes, stages, 6, match="one vector or one map")


@pytest.mark.parametrize(
    ("build", "side"),
    [
        (lambda **options: models.googlenet(init_weights=False, **options), 64),
        (lambda **options: models.inception_v3(init_weights=False, **options), 299),
    ],
    ids=["googlenet", "inception_v3"],
)
def test_heads_that_run_only_in_training_follow(build, side):
    model = build().eval().requires_grad_(False)
    before = copied(model)
    harness.set_classes(model, 6)
    assert shapes(model) == shapes(build(num_classes=6))
    assert all("fc" in key for key in changed(model, before))
    assert not any(part.training for part in model.modules())
    outputs = model.train()(photos((3, side, side), 2))
    assert {scores.shape for scores in outputs} == {(2, 6)}
    assert learns(model, sum(F.cross_entropy(scores, LABELS) for scores in outputs))


def test_the_new_head_of_a_frozen_model_is_trainable(capsys):
    model = harness.set_classes(models.resnet18().requires_grad_(False), 6)
    trainable = [key for key, tensor in model.named_parameters() if tensor.requires_grad]
    assert trainable == ["fc.weight", "fc.bias"]
    assert "fc.weight: 1000×512 is now 6×512" in capsys.readouterr().err


def test_squeezenets_activated_scores_are_a_classifier():
    model = models.squeezenet1_1().eval()
    old = model(X)
    torch.testing.assert_close(harness.set_classes(model, keep=[7, 5])(X), old[:, [7, 5]])
    assert model.num_classes == 2


def test_timms_metadata_stays_true(pretrained):
    model = timm.create_model("resnet18.a1_in1k").eval()
    model.load_state_dict(load_file(pretrained("timm/resnet18.a1_in1k")))
    original = copy.deepcopy(model.pretrained_cfg)
    old = model(X)
    harness.set_input_channels(model, 4, order=[2, 1, 0])
    harness.set_classes(model, 6, keep=[285])
    data = timm.data.resolve_model_data_config(model)
    assert (model.in_chans, data["input_size"]) == (4, (4, 224, 224))
    assert data["mean"][:3] == original["mean"][::-1]
    assert len(data["mean"]) == len(data["std"]) == model.pretrained_cfg["test_input_size"][0] == 4
    assert model.num_classes == model.pretrained_cfg["num_classes"] == 6
    assert model.default_cfg == model.pretrained_cfg
    new = model(torch.cat([X.flip(1), X[:, :1]], 1))
    torch.testing.assert_close(new[:, 0], old[:, 285], rtol=0, atol=1e-4)
    harness.drop_classifier(model)
    assert model.num_classes == model.pretrained_cfg["num_classes"] == 0
    assert timm.create_model("resnet18.a1_in1k").pretrained_cfg == original


def test_a_backbone_inside_a_classifier_keeps_its_own_count():
    backbone = harness.drop_classifier(timm.create_model("resnet18"))
    model = harness.set_classes(nn.Sequential(backbone, nn.Linear(512, 10)), 6)
    assert (backbone.num_classes, len(model), model[1].out_features) == (0, 2, 6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deeplabv3_mobilenet_v3_large", {"aux_loss": True}),
        ("fcn_resnet50", {}),
        ("lraspp_mobilenet_v3_large", {}),
    ],
)
def test_a_segmentation_model_needs_no_anchors(name, options):
    def build(classes):
        return models.get_model(name, weights_backbone=None, num_classes=classes, **options)

    model = build(21).eval()
    old = model(X)["out"]
    refused(harness.set_classes, model, 6, anchors=1, match="Leave out anchors=")
    harness.set_classes(model, 6, keep=[0, 15])
    assert shapes(model) == shapes(build(6))
    torch.testing.assert_close(model(X)["out"][:, :2], old[:, [0, 15]])
    mask = LABELS[:, None, None].expand(2, 64, 64)
    assert learns(model, sum(F.cross_entropy(y, mask) for y in model.train()(X).values()))
