"""A refusal names the real obstacle, and what it advises then works."""

import re

import pytest
import timm
import torchvision
from torch import nn
from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel

import harness
from harness import BadInput
from harness.tracing.ending.obstacles import require_convolutional
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import trace
from tests.support.common import ASTRONAUT, passed
from tests.support.seeded import seeded


def exported(model, side=64):
    return harness.export(
        model=model, size=(side, side), std=[1], output="net", images=ASTRONAUT, engine="auto"
    )


def refusal(model, side=64):
    with pytest.raises(BadInput) as caught:
        exported(model, side)
    return str(caught.value)


def yolo(name):
    kind = RTDETRDetectionModel if name.startswith("rtdetr") else DetectionModel
    return kind(f"{name}.yaml", verbose=False)


@pytest.mark.parametrize("name", ["yolov10n", "yolo11n", "yolo12n", "yolo26n", "rtdetr-l"])
def test_a_later_yolo_is_refused_for_its_attention(here, name):
    message = refusal(yolo(name))
    assert re.match(r"model\.\d+\..*equivalent of attention.*works is YOLOv8", message)
    assert not list(here.iterdir())


@pytest.mark.parametrize("name", ["yolov8n", "yolov9t"])
def test_the_yolos_that_are_advised_have_no_such_obstacle(name):
    traced = trace(Model(yolo(name)), (3, 64, 64))
    assert any(op.name == "_softmax" for op in traced.ops)  # in the head, and not attention
    require_convolutional(traced)


@pytest.mark.parametrize(
    ("name", "options", "obstacle"),
    [
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 1}, "attention"),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": (1, 1, 1, 1)}, "attention"),
        ("mobilevit_xxs", {}, "attention"),
        ("convnext_atto", {}, "LayerNorm"),
        ("resnet50_gn", {}, "GroupNorm"),
    ],
)
def test_a_classifier_is_refused_for_what_defines_it(here, name, options, obstacle):
    """The families that these advise are in test_families.py."""
    message = refusal(timm.create_model(name, **options))
    assert re.search(f"equivalent of {obstacle},.*The nearest model", message)


def test_torchs_own_attention_is_named(here):
    model = torchvision.models.VisionTransformer(64, 16, 1, 2, 32, 64)
    assert "equivalent of attention" in refusal(model)


def _offered_side(message):
    return int(re.search(r"size=\((\d+), \1\)", message)[1])


@pytest.mark.parametrize(("name", "smallest"), [("squeezenet1_1", 17), ("alexnet", 63)])
def test_a_small_input_is_told_the_smallest_that_works(here, name, smallest):
    model = seeded(lambda: torchvision.models.get_model(name), (3, 64, 64))
    message = refusal(model, 12)
    assert "The input is too small" in message
    assert _offered_side(message) == smallest
    assert "too small" in refusal(model, smallest - 1)
    passed(exported(model, smallest))


def test_a_size_that_the_strides_do_not_divide_is_rounded_up(here):
    assert "It runs at size=(128, 128)" in refusal(yolo("yolov8n"), 100)


def test_a_model_for_one_size_is_told_that_size(here):
    model = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten(), nn.Linear(2 * 12 * 12, 3))
    passed(exported(model, _offered_side(refusal(model))))


def test_no_size_is_offered_for_other_channels(here):
    with pytest.raises(BadInput, match=r"the channels that it is given\.$"):
        harness.export(model=nn.Conv2d(4, 4, 1), size=(64, 64), channels=3, output="net")


@pytest.mark.parametrize(
    ("refused", "words", "advised"),
    [
        (nn.GELU(), 'exact GELU.*approximate="tanh"', nn.GELU("tanh")),
        (
            nn.UpsamplingBilinear2d(scale_factor=2),
            "bilinear upsampling.*Use align_corners=False",
            nn.Upsample(scale_factor=2, mode="bilinear"),
        ),
        (nn.InstanceNorm2d(4), "InstanceNorm.*Use BatchNorm2d", nn.BatchNorm2d(4)),
        (nn.GroupNorm(2, 4), "GroupNorm.*with BatchNorm2d", nn.BatchNorm2d(4)),
        (nn.ReflectionPad2d(3), "reflection.*Pad with zeros", nn.ZeroPad2d(3)),
    ],
)
def test_an_operation_is_named_with_one_that_works(here, refused, words, advised):
    def around(part):
        return seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), part, nn.Conv2d(4, 4, 3)))

    assert re.search(words, refusal(around(refused)))
    assert exported(around(advised))
    assert (here / "net.weights").exists()


def test_an_uneven_adaptive_pool_is_told_which_sizes_work(here):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveMaxPool2d(7))
    assert "a multiple of 7×7 cells" in refusal(model, 10)
    passed(exported(model, 14))


def test_a_transposed_convolution_on_a_large_odd_map_is_told_which_sizes_work(here):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ConvTranspose2d(4, 4, 2, 2))
    assert re.search("the limit is 33,554,432.*multiples of 32", refusal(model, 127))
    passed(exported(model, 128))
