"""timm's `pretrained_cfg` outlives fine-tuning, so its scaling counts only with evidence."""

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import harness
from harness.facts import Fact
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
def with_statistics_of(model, scaling, images=None):
    """Leave in the batch norms what training with this scaling would."""
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
    images = photos((3, 96, 96)) if images is None else images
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
    assert "0.485" not in str(refusal.value).partition("If it kept the recorded")[0]
    assert_computes(export(path, **advised_input(refusal.value)), resnet, HALVES)


@pytest.mark.parametrize("stated", [{}, {"mean": (0.5,)}])
def test_a_factorys_outdated_record_is_offered_only_on_a_condition(resnet, stated):
    path = saved(with_statistics_of(resnet, HALVES).state_dict())
    factory = 'timm:create_model("resnet18")'
    with pytest.raises(harness.BadInput, match="fits another scaling clearly better") as refusal:
        export(path, model=factory, **stated)
    assert "0.485" not in str(refusal.value).partition("If it kept the recorded")[0]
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


def faint_photos(colour):
    """Photographs with little contrast around this colour, as of a surface."""
    images = photos(SHAPE)
    centred = images - images.mean((0, 2, 3), keepdim=True)
    return (0.08 * centred / images.std() + torch.tensor(colour).view(3, 1, 1)).clamp(0, 1)


def scaling_claim(done):
    return next(claim.detail for claim in done.assumed if claim.fact == Fact.INPUT_SCALING)


@pytest.mark.parametrize("is_pickled", [True, False])
def test_a_record_is_not_dropped_when_bright_images_make_it_look_outdated(resnet, is_pickled):
    with_statistics_of(resnet, IMAGENET, faint_photos((0.60, 0.55, 0.49)))
    path, model = (saved(resnet), None) if is_pickled else (None, resnet)
    with pytest.raises(harness.BadInput, match=r"std=1\b.*If it kept the recorded") as refusal:
        export(path, model=model)
    done = export(path, model=model, **advised_input(str(refusal.value).partition("If it kept")[2]))
    assert_computes(done, resnet, IMAGENET)
    assert "though the first batch norm" in scaling_claim(done)


def test_a_model_that_was_fine_tuned_on_plain_images_passes_once_that_is_stated(resnet):
    plain = {"mean": (0.0,), "std": (1.0,)}
    path = saved(with_statistics_of(resnet, plain))
    with pytest.raises(harness.BadInput, match="pretrained_cfg") as refusal:
        export(path)
    assert_computes(export(path, **advised_input(refusal.value)), resnet, plain)


def test_typed_options_that_agree_with_the_record_pass_with_the_doubt_stated(resnet):
    path = saved(with_statistics_of(resnet, IMAGENET, faint_photos((0.47, 0.45, 0.41))))
    done = export(path, **IMAGENET)
    assert_computes(done, resnet, IMAGENET)
    assert "though the first batch norm" in scaling_claim(done)


def test_the_users_images_confirm_a_record_that_the_photographs_speak_against(resnet, here):
    images = faint_photos((0.47, 0.45, 0.41))
    path = saved(with_statistics_of(resnet, IMAGENET, images))
    with pytest.raises(harness.BadInput, match="fits another scaling clearly better"):
        export(path)
    files = [here / f"{number}.png" for number in range(len(images))]
    for image, file in zip(images, files, strict=True):
        Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(file)
    done = harness.export(path, output="net", size=SHAPE[1:], images=files, engine="native")
    assert_computes(done, resnet, IMAGENET)
