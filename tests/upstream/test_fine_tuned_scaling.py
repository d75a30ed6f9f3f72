"""timm's `pretrained_cfg` outlives fine-tuning, so its scaling counts only with evidence."""

import pytest
import timm
import torch
from torch import nn

import harness
from tests.support.common import saved
from tests.support.retrained import advised_input
from tests.support.seeded import photos

pytestmark = pytest.mark.usefixtures("here")
SHAPE = 3, 64, 64
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALVES = {"mean": (0.5,), "std": (0.5,)}


@pytest.fixture
def resnet(pretrained):
    return timm.create_model("resnet18", checkpoint_path=pretrained("timm/resnet18.a1_in1k"))


def scaled(images, mean, std):
    return (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


@torch.no_grad()
def with_statistics_of(model, scaling):
    """Leave in the batch norms what training with this scaling would."""
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
    images = photos((3, 96, 96))
    model.train()(scaled(torch.cat([images, images.flip(3)]), **scaling))
    return model.eval()


def export(path, **options):
    return harness.export(path, output="net", size=SHAPE[1:], validate=False, **options)


@torch.no_grad()
def assert_computes(done, model, scaling):
    images = photos(SHAPE, 2)
    found = harness.load(done.cfg, done.weights)(images)
    wanted = model(scaled(images, **scaling))
    torch.testing.assert_close(found.flatten(1), wanted, rtol=0, atol=2e-3)


def test_statistics_that_fit_another_scaling_are_asked_about(resnet):
    path = saved(with_statistics_of(resnet, HALVES))
    with pytest.raises(harness.BadInput, match="fits another scaling clearly better") as refusal:
        export(path)
    assert "0.485" not in str(refusal.value)
    assert_computes(export(path, **advised_input(refusal.value)), resnet, HALVES)


@pytest.mark.parametrize("stated", [{}, IMAGENET, {"mean": (0.5,)}])
def test_a_factorys_outdated_record_is_neither_advised_nor_accepted(resnet, stated):
    path = saved(with_statistics_of(resnet, HALVES).state_dict())
    factory = 'timm:create_model("resnet18")'
    with pytest.raises(harness.BadInput, match="fits another scaling clearly better") as refusal:
        export(path, model=factory, **stated)
    assert "0.485" not in str(refusal.value)
    assert_computes(export(path, model=factory, **advised_input(refusal.value)), resnet, HALVES)


def test_an_unchanged_model_needs_its_recorded_scaling(resnet):
    with pytest.raises(harness.BadInput, match="`pretrained_cfg` has other input") as refusal:
        export(None, model=resnet.eval(), **HALVES)
    assert_computes(export(None, model=resnet, **advised_input(refusal.value)), resnet, IMAGENET)


def test_a_fine_tuned_model_whose_statistics_confirm_the_record_needs_no_option(resnet):
    resnet.reset_classifier(4)
    path = saved(with_statistics_of(resnet, IMAGENET))
    assert_computes(export(path), resnet, IMAGENET)


def test_a_new_classifier_with_no_statistics_to_confirm_the_record_is_asked_about():
    model = timm.create_model("resnet10t", norm_layer=nn.Identity, zero_init_last=False).eval()
    model.fc = nn.Linear(model.num_features, 4)
    path = saved(model)
    with pytest.raises(harness.BadInput, match="no longer has those 1000 classes") as refusal:
        export(path)
    assert_computes(export(path, **advised_input(refusal.value)), model, IMAGENET)
