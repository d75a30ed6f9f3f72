"""Exports that the original darknet runs."""

import contextlib
import copy
import re
import tempfile
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import harness
from harness import BadInput
from harness.formats.network import read_network
from tests.support import classifiers, detectors, modules
from tests.support.common import (
    ASTRONAUT,
    CFG,
    CHECKPOINT,
    ROOT,
    SCENE,
    SCENES,
    cli,
    converted,
    passed,
    pasted,
)
from tests.support.decoders import COARSE, LAYOUTS, Decoding, grows_as_v5, with_attributes
from tests.support.seeded import photos, seeded


def exported(factory, size=(32, 24), entries=0, **options):
    model = seeded(factory, (3, *size[::-1]), entries=entries)
    return harness.export(model=model, size=size, output="net", images=ASTRONAUT, **options)


@pytest.mark.parametrize("factory", modules.ORIGINAL.values(), ids=modules.ORIGINAL)
def test_each_operation(here, factory):
    assert passed(exported(factory)).fork == "pjreddie"


@given(
    st.lists(
        st.sampled_from(sorted(modules.ORIGINAL.keys() - {"focus", "upsample", "global pools"})),
        min_size=2,
        max_size=4,
    ),
    st.integers(40, 60),
    st.integers(40, 60),
)
@pytest.mark.slow
def test_random_modules(names, width, height):
    def build():
        end = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 6), nn.Softmax(1)]
        return nn.Sequential(*(modules.ORIGINAL[name]() for name in names), *end[: width % 2 * 4])

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        passed(exported(build, (width, height)))


@pytest.mark.parametrize("padding", [0, 1])
def test_a_max_pool_agrees_with_darknet_whatever_its_padding(here, padding):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, padding)
    result = passed(exported(lambda: nn.Sequential(*layers), (127, 127)))
    assert all(layer.error is not None for layer in result.layers)


@pytest.mark.parametrize(
    ("name", "factory", "what"),
    [
        ("resnet18.a1_in1k", classifiers.resnet18, "hub"),
        ("resnet50.a1_in1k", classifiers.resnet50, "hub"),
        ("mobilenetv2_100.ra_in1k", classifiers.MobileNetV2, "optional"),
    ],
)
@pytest.mark.slow
def test_pretrained(here, pretrained, name, factory, what):
    file, options = pretrained(f"timm/{name}", what), {"model": factory, **classifiers.IMAGENET}
    done = harness.export(file, size=(224, 224), output="net", **options)
    for image in passed(done).images:
        assert [top.label for top in image.darknet] == [top.label for top in image.torch]
        assert [t.score for t in image.darknet] == pytest.approx(
            [t.score for t in image.torch], abs=1e-3
        )
    assert done.result.layers[-1].error < 2e-5  # of a range of about 20
    assert 281 <= done.result.images[2].darknet[0].label <= 285  # ImageNet's cats
    passed(harness.check(file, cfg=done.cfg, weights=done.weights, images=ASTRONAUT, **options))


@pytest.mark.parametrize("name", ["alexnet", "vgg11", "resnext50", "densenet121"])
@pytest.mark.slow
def test_classifiers(here, name):
    passed(exported(getattr(classifiers, name), (224, 224)))


def test_a_deep_network_that_amplifies_errors_stays_exact(here):
    """Gains that are off by 5e-6 leave an error of 2.5e-4 here."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for inputs in [3] + [8] * 29:
        model.append(nn.Conv2d(inputs, 8, 3, padding=1, bias=False))
        model.append(nn.BatchNorm2d(8, 1e-3, momentum=1.0))
        model.append(nn.ReLU())
    model(photos((3, 32, 32)))
    result = passed(harness.export(model=model, size=(32, 32), output="net", images=ASTRONAUT))
    assert max(layer.error for layer in result.layers) < 1e-4


def test_yolov3_comes_out_as_darknets_own_cfg(here, source):
    done = exported(detectors.YoloV3, (160, 128), 85, anchors=detectors.ANCHORS)
    ours, theirs = read_network(done.cfg), read_network(source / "cfg/yolov3.cfg")
    assert passed(done).boxes_matched
    assert [(x.kind, x.input_indices, x.arrays) for x in ours.layers] == [
        (x.kind, x.input_indices, x.arrays) for x in theirs.layers
    ]
    assert [head["mask"] for head in ours.heads] == [head["mask"] for head in theirs.heads]
    assert "# 3: backbone.layer1.residual_0.conv2\n[convolutional]" in ours.text


def test_the_command_takes_anchors_from_the_model(here):
    model = ["--model", "harness.sample.model:ShapesYolo", "--images", SCENES]
    done = cli("export", CHECKPOINT, *model, "--size", "192x192", "-o", "net")
    assert done.returncode == 0
    assert re.search("Runs on.* the original darknet", done.stdout)
    assert [h.options for h in read_network("net.cfg").heads] == [
        h.options for h in read_network(CFG).heads
    ]


def scenes_export(model, **options):
    return harness.export(model=model, size=(192, 192), output="net", images=SCENES, **options)


def test_a_models_own_boxes_are_the_reference(here):
    assert passed(scenes_export(Decoding())).boxes_matched == 12
    for grow in (grows_as_v5, lambda t: (t / 2).exp()):
        result = harness.check(model=Decoding(grow=grow), cfg=CFG, images=SCENES)
        assert (result.cause, result.first_bad_layer) == ("box-decoding", 14)
    with pytest.raises(BadInput, match=r"no \[yolo\] section decodes"):
        scenes_export(Decoding(grow=grow))


@pytest.mark.parametrize("layout", ["corners in shares, and scores", "best class"])
def test_boxes_beside_scores_are_compared_with_the_cfgs(here, layout):
    model = Decoding(LAYOUTS[layout])
    assert passed(harness.check(model=model, cfg=CFG, images=SCENES)).boxes_matched == 12
    model.sizes = [COARSE, [(12, 12), (36, 36)]]
    assert harness.check(model=model, cfg=CFG, images=SCENE).cause == "anchors"


def test_anchors_in_cells_are_exported_once_confirmed(here):
    model = with_attributes(anchors=[[(3.25, 3.25), (4.5, 4.5)], [(3, 3), (4.5, 4.5)]])
    with pytest.raises(BadInput, match="does not settle its unit") as caught:
        scenes_export(model)
    assert not list(here.iterdir())
    advice = pasted(re.search(r"anchors=\(.*?\)\)", str(caught.value))[0])
    assert passed(scenes_export(model, **advice)).boxes_matched == 12
    assert [h.options for h in read_network("net.cfg").heads] == [
        h.options for h in read_network(CFG).heads
    ]


def test_wrong_anchors_are_blamed_and_nothing_is_written(here):
    anchors = [9, 9, 24, 24, 36, 36, 52, 52, 72, 72]
    result = scenes_export(Decoding(), anchors=anchors, masks=[[3, 4], [0, 1]]).result
    assert not list(here.iterdir())
    passed(scenes_export(Decoding(), anchors=anchors, masks=[[3, 4], [1, 2]]))
    head = read_network("net.cfg").heads[1]
    assert (result.cause, result.first_bad_layer) == ("anchors", head.index)
    assert head["mask"] == (1, 2)


def test_a_class_output_that_the_decoder_ignores_is_repaired(here):
    body = harness.set_classes(with_attributes(), keep=[0], anchors=2)
    for head in (body.coarse[1], body.fine[1]):
        head.bias.data[5::6] = -40  # darknet would find nothing
    model = Decoding(body=body, classes=torch.ones_like)
    before = copy.deepcopy(model.state_dict())

    done = scenes_export(model)
    assert passed(done).boxes_matched >= 12
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert converted(None, done.cfg, model=model) == done.weights.read_bytes()
    passed(harness.check(model=model, cfg=done.cfg, weights=done.weights, images=SCENE))

    converted(None, done.cfg, model=body)  # as a converter that knows nothing of the decoder
    result = harness.check(model=model, cfg=done.cfg, weights="out.weights", images=SCENE)
    feeder = read_network(done.cfg).heads[0].input_indices[0]
    assert (result.cause, result.first_bad_layer) == ("class-ignored", feeder)
    assert result.images[0].unmatched


def test_the_order_in_which_modules_are_declared_does_not_matter(here):
    def body(self, x):
        return torch.cat([self.a(self.b(x)), x], 1)

    model = seeded(lambda: modules.Net(body, 8, a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1)))
    cfg = harness.export(model=model, size=(8, 8), output="net", untrained=True).cfg
    cfg.write_text(cfg.read_text().replace("layers=2,0", "layers=0,2"))
    result = passed(harness.check(model=model, cfg=cfg))
    assert [layer.key for layer in result.layers[1:3]] == ["b.weight", "a.weight"]
    assert any("another order than layers 3" in note for note in result.notes)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("stride=1", "stride=2", "stride"),
        ("pad=1", "pad=0", "padding"),
        ("padding=2", "padding=1", "pool-padding"),
    ],
)
def test_real_differences_are_reported_at_their_layer(here, old, new, cause):
    model = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.MaxPool2d(3, 2, 1))
    cfg = harness.export(model=model, size=(16, 16), output="net").cfg
    cfg.write_text(cfg.read_text().replace(old, new))
    result = harness.check(model=model, cfg=cfg)
    assert (result.cause, result.first_bad_layer) == (cause, int("pool" in cause))
    with pytest.raises(BadInput, match="the cfg has"):
        harness.convert(None, model=model, cfg=cfg, output="a.weights")


def _overwrite(x):
    x[:, :2] += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), "bilinear"),
        (lambda x: F.gelu(x), "exact GELU"),
        (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), "reflection"),
        (lambda x: x.transpose(2, 3), "rearrangement"),
        (lambda x: x.softmax(1), "softmax"),
        (lambda x: x * torch.arange(32), "mul"),
        (lambda x: x if x.mean() > 0 else -x, "may depend on the image"),
        (_overwrite, "writing into a slice"),
    ],
)
def test_nothing_is_approximated(here, function, message):
    with pytest.raises(BadInput, match=rf"^1 \(.*test_export.py, line \d+\): .*{message}"):
        exported(lambda: nn.Sequential(nn.Identity(), modules.doing(function)()))
    assert not list(here.iterdir())


def _scrambled(x):
    return x[:, torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(0))]


@pytest.mark.parametrize(
    ("channels", "side", "function"),
    [
        (85, 80, lambda x: x.flatten(2).transpose(1, 2)),  # as YOLOX's heads are flattened
        (8192, 1, _scrambled),
        (8192, 1, lambda x: F.conv1d(x.view(1, 1, -1), torch.ones(1, 1, 5), padding=2)),
        (256, 1, lambda x: F.conv2d(x, torch.ones(256, 256, 1, 99), padding=(0, 49))),
    ],
    ids=["flattening", "scrambled channels", "ECA", "a long, thin kernel"],
)
def test_a_rewrite_beyond_the_limit_is_refused_without_building_it(here, channels, side, function):
    model = modules.Net(lambda self, x: function(self.wide(x)), wide=nn.Conv2d(4, channels, 1))
    model.last = nn.Identity()
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=r"would need a kernel of .* the limit is 33,554,432"):
            harness.export(model=model, size=(side, side), output="net", untrained=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20


def test_a_dilation_too_wide_to_fill_is_left_to_the_forks_that_have_it(here):
    model = nn.Sequential(nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, padding=36, dilation=36))
    done = harness.export(model=model, size=(8, 8), output="net", validate=False)
    assert done.runs_on == ["alexeyab", "hank"]
    assert done.weights.stat().st_size < 1 << 20


def test_what_tracing_cannot_see_is_not_written(here):
    factory = modules.doing(lambda x: x + torch.from_numpy(x.numpy().mean((2, 3), keepdims=True)))
    assert not exported(factory).result.passed
    with pytest.raises(BadInput, match="tracing cannot see"):
        exported(factory, validate=False)
    assert not list(here.iterdir())


def test_an_input_of_one_pixel(here):
    passed(exported(lambda: nn.Conv2d(3, 4, 1), (1, 1)))


def test_a_target_that_lacks_an_activation_is_refused_and_others_are_named(here):
    with pytest.raises(
        BadInput, match=re.escape('activation=swish. Use target="alexeyab" or target="hank"')
    ):
        exported(modules.NEWER["swish"], target="pjreddie")


def test_an_export_that_no_engine_here_can_run_says_so(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.support.modules import *\nnet = NOT_OPENCV['gelu']"
    )
    arguments = ["--model", "mine:net", "--size", "16", "-o", "net", "--engine", "auto"]
    done = cli("export", *arguments, "--untrained", cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0
    assert re.search("UNVALIDATED.*--darknet PATH.*darknet-harness check", done.stdout)
    assert "activation=gelu" in (tmp_path / "net.cfg").read_text()
