"""The habits of the code base that a checkpoint's keys come from."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness.causes import Cause
from harness.facts import Basis, Fact
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.sample.model import ShapesYolo
from harness.sources.records.code_bases import CONVERTED, fitting, possible_epsilons
from scripts import code_base_table
from tests.support.code_bases import (
    ARCHIVE,
    ERIK,
    TIANXIAOMO,
    TRAINED,
    conv,
    detector,
    followed,
    refusal,
    source_of,
    tensors_for,
)
from tests.support.common import CFG, converted, saved, state

WONG = TRAINED | {"best_fitness_p": 0.5}
FROM_DARKNET = {"epoch": -1, "best_fitness": None}
V5 = {"head": "new_coords=1 scale_x_y=2", "last": "logistic"}
STYLES = {
    "erik": (ERIK, {}, {}),
    "archive": (ARCHIVE, TRAINED, {}),
    "wong": (ARCHIVE, WONG, V5),
}
EPS = {"bn_eps": 1e-5}  # so that these tests are about the habits alone


def checkpoint(path, style, entries):
    return saved({"model": tensors_for(path, style)} | entries)


def test_the_table_is_current():
    assert code_base_table.PAGE.read_text() == code_base_table.page()


@pytest.mark.parametrize(
    ("keys", "name", "eps"),
    [
        ("yolo_head_P3.bias conv_for_feat3.bn.bias", "yolov5-pytorch", 1e-3),
        ("yolo_head_P3.bias sppcspc.cv1.bn.bias rep_conv_1.conv.weight", "yolov7-tiny", 1e-3),
        ("yolo_head1.1.bias make_five_conv1.0.bn.bias backbone.stages.0.x", "yolov4-pytorch", 1e-5),
        ("net.yolo_headP5.1.bias net.yolo_headP4.1.bias", "yolov4-tiny", 1e-5),
        ("model.77.anchors model.77.m.0.weight model.77.ia.0.implicit", "WongKinYiu/yolov7", 1e-3),
        ("model.0.conv.weight model.28.anchors model.28.anchor_grid", "yolov5", 1e-4),
    ],
)
def test_keys_that_tell_one_code_base(keys, name, eps):
    (base,) = fitting(keys.split(), {})
    assert name in base.name
    assert base.eps == eps


def test_entries_tell_the_archive_from_its_descendant():
    def decodings(entries):
        return {base.v5 for base in fitting(["module_list.0.Conv2d.weight"], entries)}

    assert decodings({}) == {False, True}
    assert decodings(TRAINED) == {False}
    assert decodings(WONG | {"epoch": -1}) == {True}
    assert fitting(["module_list.0.Conv2d.weight"], FROM_DARKNET) == [CONVERTED]
    assert fitting(["my_yolo_head.weight", "backbone.weight"], {"epoch": torch.ones(2)}) == []


@pytest.mark.parametrize(
    "body",
    [conv("relu"), conv() + "[shortcut] from=-2 activation=leaky"],
    ids=["relu", "shortcut"],
)
@pytest.mark.parametrize(("style", "entries", "head"), STYLES.values(), ids=STYLES)
def test_an_activation_that_was_trained_as_linear(here, style, entries, head, body):
    trained = re.sub(r"relu|(?<=from=-2 activation=)leaky", "linear", body)
    file = checkpoint(detector(trained, **head), style, entries)
    right = Path("net.cfg").read_text()
    advice = refusal(file, detector(body, **head), "makes this layer linear.*trust_cfg=True", **EPS)
    assert followed(advice, "net.cfg").read_text() == right
    assert converted(file, "followed.cfg", **EPS)


def test_trusting_the_cfg_says_what_it_overrode(here):
    file = checkpoint(detector(conv("relu") + conv("relu")), ERIK, {})
    done = harness.convert(file, cfg="net.cfg", output="a.weights", trust_cfg=True)
    (note,) = (note for note in done.notes if "--trust-cfg" in note)
    assert re.search(r"layer 3 .*activation=relu.* layers 4\.", note)


@pytest.mark.parametrize(
    ("style", "body", "cause"),
    [
        (ERIK, conv(more="pad=1 dilation=2"), Cause.OPERATION),
        (ERIK, conv(size=2), Cause.PADDING),
        (ERIK, "[upsample] stride=2 scale=2", Cause.OPERATION),
        (ERIK, "[sam] from=-1", Cause.OPERATION),
        (ERIK, conv() + "[route] layers=-1,-2 groups=2 group_id=1", Cause.OPERATION),
        (ERIK, "[maxpool] size=3 stride=1 padding=0", Cause.POOL_PADDING),
        (ERIK, "[maxpool] size=2 stride=1", Cause.POOL_PADDING),
        (ARCHIVE, "[maxpool] size=2 stride=1", Cause.POOL_PADDING),
        (ARCHIVE, "[route] layers=-1 groups=2 group_id=1", Cause.OPERATION),
        (ARCHIVE, conv(more="pad=1 stride_x=2"), Cause.STRIDE),
        (TIANXIAOMO, conv("swish"), Cause.ACTIVATION),
        (TIANXIAOMO, "[maxpool] size=3 stride=3", Cause.POOL_PADDING),
        (TIANXIAOMO, conv("relu") + "[shortcut] from=-2 activation=leaky", None),
        (TIANXIAOMO, "[maxpool] size=2 stride=1 [route] layers=-1 groups=2 group_id=1", None),
        (ARCHIVE, conv(size=2) + conv(more="pad=0") + "[maxpool] size=5 stride=1 [dropout]", None),
    ],
)
def test_what_a_code_base_does_otherwise(here, style, body, cause):
    path = detector(body)
    source = source_of(checkpoint(path, style, TRAINED), path, **EPS)
    assert [found.cause for found in source.differences] == ([cause] if cause else [])
    assert not source_of("model.pth", path, trust_cfg=True, **EPS).differences


@pytest.mark.parametrize("trained", ["mish", "linear"])
def test_the_statistics_tell_whether_this_version_knew_an_activation(here, trained):
    file = checkpoint(detector(conv(trained) + conv(trained)), ARCHIVE, TRAINED)
    source = source_of(file, detector(conv("mish") + conv("mish")), **EPS)
    if trained == "mish":
        assert not source.differences
        assert possible_epsilons(source)[0] == (1e-4,)
    else:
        assert [(found.cause, found.layer) for found in source.differences] == [
            (Cause.ACTIVATION, 3),
            (Cause.ACTIVATION, 4),
        ]


def test_a_bare_state_dict_may_decode_either_way(here):
    file = saved(tensors_for(detector(), ARCHIVE))
    advice = refusal(file, "net.cfg", "several code bases.*WongKinYiu.*trust_cfg=True", **EPS)
    as_wong = followed(advice, "net.cfg")
    assert read_network(as_wong).heads[0]["new_coords"]
    refusal(file, as_wong, "several code bases.*archive.*trust_cfg=True", **EPS)
    confirmed = {"trust_cfg": True} | EPS
    assert converted(file, as_wong, **confirmed) == converted(file, "net.cfg", **confirmed)


def test_a_file_converted_from_darknet_has_no_habits(here):
    path = detector(conv("relu") + "[maxpool] size=2 stride=1", "scale_x_y=1.05")
    source = source_of(checkpoint(path, ARCHIVE, FROM_DARKNET), path)
    assert not source.differences
    assert possible_epsilons(source)[0] == (1e-5,)
    assert Fact.DECODING not in source.claims


class Tiny(ShapesYolo):
    """The sample under the keys of bubbliiiing's YOLOv4-tiny, with three anchors a head."""

    def __init__(self):
        super().__init__()
        self.load_state_dict(state())
        del self.anchors
        for old, new in (("coarse", "yolo_headP5"), ("fine", "yolo_headP4")):
            head = self._modules.pop(old)
            head[1] = nn.Conv2d(head[1].in_channels, 24, 1)
            self.add_module(new, head)
            object.__setattr__(self, old, head)


def tiny_cfg(fine_mask="1,2,3", more=""):
    text = re.sub(
        r"anchors=.*", f"anchors=9,9,20,20,30,30,40,40,60,60,80,80{more}", CFG.read_text()
    )
    text = text.replace("filters=16", "filters=24").replace("num=4", "num=6")
    text = text.replace("mask=2,3", "mask=3,4,5").replace("mask=0,1", f"mask={fine_mask}")
    Path("tiny.cfg").write_text(text)
    return Path("tiny.cfg")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"more": "\nscale_x_y=1.05"}, "scale_x_y=1 at"), ({"fine_mask": "0,1,2"}, "mask=1,2,3 at")],
)
@pytest.mark.parametrize("given", ["checkpoint", "model", "both"])
def test_habits_about_boxes_count_with_a_model_too(here, given, change, message):
    model = Tiny().eval()
    file = None if given == "model" else saved(model.state_dict())
    options = {} if given == "checkpoint" else {"model": model if given == "model" else Tiny}
    advice = refusal(file, tiny_cfg(**change), message, **options)
    source = source_of(file, followed(advice, "tiny.cfg"), **options)
    assert not source.differences
    assert source.claims[Fact.DECODING].basis == Basis.READ


def test_export_is_told_options_instead_of_lines(here):
    anchors = [9, 9, 20, 20, 30, 30, 40, 40, 60, 60, 80, 80]
    options = {"model": Tiny().eval(), "size": (96, 96), "output": "out", "validate": False}
    with pytest.raises(harness.BadInput, match=r"Pass masks=\(\(3, 4, 5\), \(1, 2, 3\)\)"):
        harness.export(anchors=anchors, masks=[[3, 4, 5], [0, 1, 2]], **options)
    right = {"anchors": anchors, "masks": [[3, 4, 5], [1, 2, 3]]}
    with pytest.raises(harness.BadInput, match='Pass decode="v3", scale_xy=1'):
        harness.export(decode="v5", **right, **options)
    done = harness.export(decode="v3", scale_xy=1, **right, **options)
    assert [head["mask"] for head in read_network(done.cfg).heads] == [(3, 4, 5), (1, 2, 3)]


def test_bubbliiiings_yolov7_tiny_is_not_his_yolov4(here):
    names = {"coarse": "yolo_head_P3", "deep": "sppcspc", "lateral.0.0": "rep_conv_1.conv"}
    names["lateral.0.1"] = "rep_conv_1.bn"
    pattern = "|".join(names)
    file = saved({re.sub(pattern, lambda m: names[m[0]], k): v for k, v in state().items()})
    advice = refusal(file, CFG, "yolov7-tiny-pytorch decodes boxes differently")
    path = followed(advice, CFG)
    assert [(h["new_coords"], h["scale_x_y"]) for h in read_network(path).heads] == [(1, 2)] * 2
    assert possible_epsilons(source_of(file, path))[0] == (1e-3,)


def lone_class(entries, bias, scale):
    """The class filters have this bias, and a kernel of this size against PyTorch's first one."""
    tensors = tensors_for(detector(classes=1), ARCHIVE)
    tensors["module_list.4.Conv2d.weight"][5::6] = scale / math.sqrt(16)
    tensors["module_list.4.Conv2d.bias"][5::6] = bias
    return saved({"model": tensors} | entries)


@pytest.mark.parametrize(
    ("entries", "bias", "scale", "repaired"),
    [
        (TRAINED, -4.0, 0.9, True),
        (TRAINED, 0.0, 0.9, True),
        (TRAINED, 4.1, 0.9, False),  # a later version, which multiplies by it as darknet does
        (TRAINED, 0.5, 3.0, False),  # trained
        (FROM_DARKNET, -4.0, 0.9, False),
    ],
)
def test_a_lone_class_that_was_ignored_is_made_sure(here, entries, bias, scale, repaired):
    file = lone_class(entries, bias, scale)
    done = harness.convert(file, cfg="net.cfg", output="a.weights", **EPS)
    written = WeightsFile("a.weights").arrays(read_network("net.cfg").layers[4])
    expected = torch.load(file)["model"]["module_list.4.Conv2d.bias"]
    if repaired:
        expected[5::6] = 20
    assert written["bias"].tolist() == expected.tolist()
    assert written["kernel"][5::6].any() != repaired
    assert any("fixed at 1" in note for note in done.notes) == repaired


def test_the_epsilon_says_whether_an_untouched_lone_class_was_used(here):
    file = lone_class(TRAINED, 0.0, 0.9)
    refusal(file, "net.cfg", r"bn_eps")
    for eps, repaired in ((1e-5, True), (1e-4, False)):
        notes = source_of(file, "net.cfg", bn_eps=eps).notes
        assert any("fixed at 1" in note for note in notes) == repaired


def with_detect(implicit):
    """A one-class checkpoint that ends in YOLOv5's Detect, or in YOLOv7's."""
    tensors = tensors_for(detector(classes=1, **V5), ("model.{0}.conv", "model.{0}.bn"))
    tensors = {key.replace("4.conv", "4.m.0"): value for key, value in tensors.items()}
    tensors["model.4.m.0.bias"][5::6] = 4.1
    tensors["model.4.anchors"] = torch.tensor([[[10.0, 14], [23, 27]]]) / 8
    if implicit:
        tensors["model.4.im.0.implicit"] = torch.ones(1, 12, 1, 1)
    return saved(tensors)


@pytest.mark.parametrize("implicit", [False, True], ids=["yolov5", "yolov7"])
def test_yolov7_ignores_a_lone_class_and_yolov5_uses_it(here, implicit):
    source = source_of(with_detect(implicit), "net.cfg", **EPS)
    assert (source.params[4].arrays["bias"][5] == 20) == implicit
    assert source.claims[Fact.MASKS].basis == Basis.READ


def test_yolov5s_anchors_are_never_pixels(here):
    file = with_detect(implicit=False)
    right = Path("net.cfg").read_text()
    Path("cells.cfg").write_text(right.replace("10,14,23,27", "1.25,1.75,2.875,3.375"))
    advice = refusal(file, "cells.cfg", "gives this head 10,14,23,27", **EPS)
    assert followed(advice, "cells.cfg").read_text() == right
