"""Real darknet against the code that trained a checkpoint."""

import pytest
import torch

import harness
from harness.causes import Cause
from harness.formats.network import read_network
from harness.sources.read import read_source
from harness.sources.records.code_bases import CODE_BASES
from harness.sources.records.lone_class import repair_lone_class
from harness.sources.request import SourceRequest
from tests.support.code_bases import (
    ARCHIVE,
    TRAINED,
    conv,
    detector,
    eriks_model,
    followed,
    refusal,
    source_of,
    tensors_for,
)
from tests.support.common import ASTRONAUT, CFG, CHECKPOINT, passed, sample, saved
from tests.support.decoders import Decoding
from tests.support.seeded import seeded

RUN = {"images": ASTRONAUT, "threshold": 0.1}


def trained_by_erik(path):
    model = seeded(lambda: eriks_model(path), (3, 64, 64), entries=7)
    return model, saved(model.state_dict())


@pytest.mark.parametrize(
    "body",
    [conv("relu"), conv() + "[shortcut] from=-2 activation=leaky"],
    ids=["relu", "shortcut"],
)
def test_the_advice_gives_eriks_own_boxes(here, body):
    model, file = trained_by_erik(detector(body))
    path = followed(refusal(file, "net.cfg", "makes this layer linear"), "net.cfg")
    passed(harness.check(file, cfg=path, output="a.weights", **RUN))
    passed(harness.check(model=model, cfg=path, weights="a.weights", **RUN))


def test_erik_ignores_scale_x_y_under_new_coords_too(here):
    model, file = trained_by_erik(detector(head="new_coords=1 scale_x_y=2", last="logistic"))
    path = followed(refusal(file, "net.cfg", "Set scale_x_y=1 at"), "net.cfg")
    refusal(file, path, "several code bases.*trust_cfg=True")  # his older versions lack new_coords
    assert not source_of(file, path, trust_cfg=True).differences
    x = torch.rand(1, 3, 64, 64)
    harness.convert(file, cfg=path, output="a.weights", trust_cfg=True)
    (squashed,) = harness.load(path, "a.weights")(x)
    head = read_network(path).heads[0]
    offsets = squashed[0, :2, 0, 0] * head["scale_x_y"] - (head["scale_x_y"] - 1) / 2
    torch.testing.assert_close(8 * offsets, model(x)[0, 0, :2], atol=1e-3, rtol=0)


def test_a_pool_padded_with_zeros_is_exported(here):
    model, file = trained_by_erik(detector("[maxpool] size=2 stride=1"))
    failed = harness.check(file, cfg="net.cfg", **RUN)
    assert failed.cause == Cause.POOL_PADDING
    assert "export --model" in failed.fix
    done = harness.export(file, model=model, size=(64, 64), output="out", images=ASTRONAUT)
    passed(done)
    result = passed(harness.check(model=model, cfg=done.cfg, weights=done.weights, **RUN))
    assert result.images[0].darknet


def test_darknet_scores_a_lone_class_by_objectness(here):
    tensors = tensors_for(detector(classes=1), ARCHIVE)

    def scores(bias):
        tensors["module_list.4.Conv2d.weight"][5::6] = 0
        tensors["module_list.4.Conv2d.bias"][5::6] = bias
        file = saved({"model": tensors} | TRAINED)
        result = passed(harness.check(file, cfg="net.cfg", bn_eps=1e-5, **RUN))
        return [box.score for box in result.images[0].darknet]

    assert scores(-4.0) == scores(30.0) != []


def test_a_code_base_that_ignores_the_class_counts_when_the_model_leaves_it_apart(here):
    """YOLOv7's forward returns both factors, and its suppression then drops the class."""
    body = harness.set_classes(sample(), keep=[0], anchors=2)
    cfg = harness.adapt(CHECKPOINT, cfg=CFG, keep_classes=[0], output="one").cfg
    source = read_source(SourceRequest(model=Decoding(body=body)), read_network(cfg))
    yolov7 = next(base for base in CODE_BASES if "WongKinYiu/yolov7" in str(base))
    repair_lone_class(source, [yolov7], SourceRequest())
    assert len(source.sure_classes) == 2
    assert source.binding.decoder.scores.ignores_class
