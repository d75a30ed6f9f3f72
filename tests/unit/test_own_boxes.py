"""What a module tells about its boxes: its own decoding, its attributes, and the options."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness import BadInput
from harness.facts import Basis, Fact
from harness.formats.decoding import anchors
from harness.formats.network import parse_network, read_network
from harness.sources.drafted import Draft, draft_source
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from harness.tracing.ending.head_options import HeadOptions
from harness.tracing.heads.boxes.decoder import find_decoder
from harness.tracing.heads.grids import raw_heads
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import trace
from harness.verify.sides import side_of
from tests.support import detectors
from tests.support.common import CFG
from tests.support.decoders import (
    COARSE,
    FINE,
    LAYOUTS,
    UNREADABLE,
    Decoding,
    Heads,
    grows_as_v5,
    offered,
    rows,
    with_attributes,
)
from tests.support.seeded import photos, seeded

SHAPE = (3, 192, 192)
TABLE = (24, 24, 36, 36, 52, 52, 72, 72)
BOX_FACTS = (Fact.ANCHORS, Fact.MASKS, Fact.DECODING)


def drafted(model, shape=SHAPE, **options):
    channels, height, width = shape
    draft = Draft("net.cfg", (width, height), channels, heads=HeadOptions(**options))
    return draft_source(SourceRequest(model=model), draft)


def against(model, text=None):
    net = parse_network(text, "net.cfg") if text else read_network(CFG)
    return read_source(SourceRequest(model=model), net)


def causes(source):
    return {difference.cause for difference in source.differences}


def bases(source):
    return [source.claims[fact].basis if fact in source.claims else None for fact in BOX_FACTS]


def anchors_of(source):
    return [[tuple(pair) for pair in anchors(head).tolist()] for head in source.net.heads]


def tiny(entries=7, **options):
    return seeded(lambda: Heads(**options), (3, 64, 64), entries=entries)


def refusal(model, shape=SHAPE, **options):
    with pytest.raises(BadInput) as caught:
        drafted(model, shape, **options)
    return str(caught.value)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_decoded_boxes_are_read_in_any_layout(layout):
    shape = (3, 64, 96)
    source = drafted(Decoding(layout), shape)
    assert anchors_of(source) == [COARSE, FINE]
    assert bases(source) == [Basis.PROVEN] * 3
    assert not source.differences

    x = photos(shape, 1)
    found = side_of(source, source.net).run(x, lambda *_: None)
    usual = Model(Decoding())(x)[0][0].numpy()
    np.testing.assert_allclose(found.boxes, usual[:, :4] / (96, 64, 96, 64), 1e-4, 1e-6)
    np.testing.assert_allclose(found.scores, usual[:, 4:5] * usual[:, 5:], 1e-4, 1e-9)


@settings(max_examples=15)
@given(
    st.sampled_from(sorted(LAYOUTS)),
    st.sampled_from([(32,), (32, 16), (8, 16, 32)]),
    st.integers(1, 4),
    st.sampled_from([1, 2, 7, 20]),
    st.sampled_from([(torch.exp, 1.0), (torch.exp, 1.05), (grows_as_v5, 2.0)]),
    st.sampled_from([(32, 32), (64, 96), (96, 32)]),
)
def test_any_decoder_is_measured(layout, strides, count, classes, formulas, size):
    sizes = [[(stride + 3 * i, 2 * stride - i) for i in range(count)] for stride in strides]
    model = Model(Decoding(LAYOUTS[layout], Heads(strides, count, classes), sizes, *formulas))
    traced = trace(model, (3, *size))
    decoder = find_decoder(model, traced, raw_heads(traced))
    assert sorted(head.anchors.tolist() for head in decoder.heads) == sorted(
        np.array(sizes).tolist()
    )
    assert {(head.v5, head.scale) for head in decoder.heads} == {
        (formulas[0] is grows_as_v5, formulas[1])
    }


@pytest.mark.parametrize("layout", UNREADABLE.values(), ids=UNREADABLE)
def test_boxes_that_cannot_be_read_are_refused(layout):
    model = Decoding(layout)
    assert "return the raw heads, or the decoded rows" in refusal(model)
    with pytest.raises(BadInput, match="return the raw heads, or the decoded rows"):
        against(model)
    model.layout = rows
    assert not against(model).differences
    model.layout = lambda heads: [head.raw for head in heads]
    assert not against(model).differences


def test_one_head_with_unreadable_boxes_is_not_taken_for_a_map():
    model = Decoding(UNREADABLE["other scores"], tiny(strides=[16], anchors=2), [FINE])
    assert "cannot be compared" in refusal(model)


def test_a_map_with_as_many_channels_as_a_head_stays_a_map():
    layers = nn.Conv2d(3, 21, 3), nn.Tanh(), nn.Upsample(scale_factor=2)
    source = drafted(nn.Sequential(*layers), (3, 16, 16))
    assert not source.net.heads
    assert "The output is a map" in source.notes[0]


@pytest.mark.parametrize(
    "layout",
    [
        lambda heads: [head.logits for head in heads],
        lambda heads: [head.raw.sigmoid() for head in heads],
        lambda heads: rows(heads, lambda head: [head.logits]),
    ],
)
def test_rearranged_heads_are_raw_heads(layout):
    source = against(Decoding(layout))
    assert source.binding.decoder is None
    assert bases(source) == [None] * 3
    assert source.claims[Fact.WIRING].basis == Basis.PROVEN


def test_clamped_heads_are_not_raw_heads():
    with pytest.raises(BadInput, match="cannot be compared"):
        against(Decoding(lambda heads: [head.raw.clamp(-5, 5) for head in heads]))


def test_an_unknown_formula_fails_with_no_image():
    assert causes(against(Decoding(grow=lambda logits: (logits / 2).exp()))) == {"box-decoding"}


def test_a_region_head_is_compared_with_the_models_decoding():
    body = tiny(strides=[16], anchors=2)
    yolo = drafted(Decoding(rows, body, [FINE])).net.text
    start = yolo[: yolo.index("[yolo]")] + "[region]\nclasses=2\nnum=2\n"
    model = Decoding(rows, body, [FINE], classes=lambda logits: logits.softmax(-1))
    right = against(model, start + "softmax=1\nanchors=1.5,1.5,2.25,2.25\n")
    assert not right.differences
    assert bases(right) == [Basis.PROVEN] * 3
    assert causes(against(model, start + "softmax=1\nanchors=24,24,36,36\n")) == {"anchors"}
    assert causes(against(model, start + "anchors=1.5,1.5,2.25,2.25\n")) == {"box-decoding"}
    assert causes(against(model, yolo)) == {"box-decoding"}
    assert "[region]" in refusal(model)


def _on_each_head(coarse, fine):
    model = with_attributes()
    vars(model.coarse).update(coarse)
    vars(model.fine).update(fine)
    return model


def _beside_strides():
    model = with_attributes(stride=torch.tensor([8.0, 16.0]))
    model.register_buffer("anchors", torch.tensor([FINE, COARSE]) / model.stride.view(2, 1, 1))
    return model


SETTLED = {
    "nested": lambda: with_attributes(anchors=[COARSE, FINE]),
    "flat rows": lambda: with_attributes(anchors=np.array([COARSE, FINE]).reshape(2, 4)),
    "dict": lambda: with_attributes(anchors={"large": COARSE, "small": FINE}),
    "flat, with masks": lambda: with_attributes(anchors=TABLE, anchors_mask=[[2, 3], [0, 1]]),
    "pairs, with masks": lambda: with_attributes(anchors=FINE + COARSE, masks=[(2, 3), (0, 1)]),
    "on each head": lambda: _on_each_head({"anchors": COARSE}, {"anchors": torch.tensor(FINE)}),
    "a mask on each head": lambda: _on_each_head(
        {"anchors": TABLE, "anchor_mask": [2, 3]}, {"anchors": TABLE, "anchor_mask": [0, 1]}
    ),
    "cells beside strides": _beside_strides,
}
UNSETTLED = {
    "smallest first": lambda: with_attributes(anchors=[FINE, COARSE]),
    "cells": lambda: with_attributes(anchors=[np.divide(COARSE, 16), np.divide(FINE, 8)]),
    "shares": lambda: with_attributes(anchors=np.divide([COARSE, FINE], 192).tolist()),
    "flat": lambda: with_attributes(anchors=TABLE),
    "masks smallest first": lambda: with_attributes(anchors=TABLE, anchor_mask=[[0, 1], [2, 3]]),
}


@pytest.mark.parametrize("build", SETTLED.values(), ids=SETTLED)
def test_a_settled_attribute_is_exported(build):
    source = drafted(build(), decode="v3")
    assert anchors_of(source) == [COARSE, FINE]
    assert bases(source) == [Basis.READ, Basis.READ, Basis.GIVEN]
    assert not source.differences


@pytest.mark.parametrize("build", UNSETTLED.values(), ids=UNSETTLED)
def test_an_unsettled_attribute_is_handed_back_to_confirm(build):
    source = drafted(build(), **offered(refusal(build()))[0])
    assert anchors_of(source) == [COARSE, FINE]
    assert bases(source)[1:] == [Basis.GIVEN, Basis.GUESSED]
    assert not source.differences


@pytest.mark.parametrize("build", UNSETTLED.values(), ids=UNSETTLED)
def test_every_reading_on_offer_is_accepted(build):
    for options in offered(refusal(build())):
        assert not drafted(build(), **options).differences


@pytest.mark.parametrize("build", (SETTLED | UNSETTLED).values(), ids=SETTLED | UNSETTLED)
def test_an_attribute_accepts_the_right_cfg_and_no_other_anchors(build):
    assert not against(build()).differences
    assert causes(against(build(), CFG.read_text().replace("72", "90"))) == {"anchors"}


@pytest.mark.parametrize("build", SETTLED.values(), ids=SETTLED)
def test_small_anchors_on_the_coarse_head_fail(build):
    swapped = re.sub(r"mask *= *(.*)", _other_mask, CFG.read_text())
    assert causes(against(build(), swapped)) == {"anchors"}


def _other_mask(match):
    return "mask=0,1" if "2" in match[1] else "mask=2,3"


def test_cells_copied_into_the_cfg_fail():
    in_cells = re.sub("anchors.*", "anchors=3,3,4.5,4.5,3.25,3.25,4.5,4.5", CFG.read_text())
    assert causes(against(_beside_strides(), in_cells)) == {"anchors"}


def test_anchors_on_more_modules_than_heads_raise_no_false_alarm():
    model = _on_each_head({"anchors": COARSE}, {"anchors": FINE})
    model.stem.anchors = COARSE
    assert not against(model).differences


def test_one_anchor_a_head_is_not_assumed_where_all_may_share_them():
    model = tiny(strides=(8, 16, 32))
    model.anchors = [(20, 20), (40, 40), (80, 80)]
    assert [len(choice["masks"][0]) for choice in offered(refusal(model))] == [1, 3]


def test_a_measured_decoder_overrules_a_stale_attribute():
    model = Decoding(body=with_attributes(anchors=[FINE, FINE]))
    assert not against(model).differences
    assert anchors_of(drafted(model)) == [COARSE, FINE]


def test_given_anchors_that_no_reading_of_the_attribute_gives_fail():
    model = with_attributes(anchors=[COARSE, FINE])
    other = {"anchors": (*TABLE[:6], 90, 90), "masks": ((2, 3), (0, 1))}
    (difference,) = drafted(model, **other).differences
    assert "Correct --anchors" in difference.fix
    del model.anchors
    assert not drafted(model, **other).differences


TINY_ANCHORS = (10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319)


def test_two_heads_need_masks_unless_the_model_has_them():
    model = tiny()
    choices = offered(refusal(model, anchors=TINY_ANCHORS))
    assert [choice["masks"] for choice in choices] == [
        ((3, 4, 5), (0, 1, 2)),
        ((3, 4, 5), (1, 2, 3)),
    ]
    source = drafted(model, anchors=TINY_ANCHORS, **choices[1])
    assert bases(source) == [Basis.GIVEN, Basis.GIVEN, Basis.GUESSED]

    model.anchors_mask = [[3, 4, 5], [1, 2, 3]]
    source = drafted(model, anchors=TINY_ANCHORS)
    assert [head["mask"] for head in source.net.heads] == [(3, 4, 5), (1, 2, 3)]
    assert bases(source)[1] == Basis.READ
    other = source.net.text.replace("mask=1,2,3", "mask=0,1,2")
    assert causes(against(model, other)) == {"anchors"}


def test_a_decoder_settles_the_masks():
    source = drafted(Decoding(), anchors=(9, 9, *TABLE))
    assert [head["mask"] for head in source.net.heads] == [(3, 4), (1, 2)]


def test_three_heads_split_the_anchors_evenly():
    source = drafted(tiny(strides=(8, 32, 16)), anchors=tuple(detectors.ANCHORS))
    assert [head["mask"] for head in source.net.heads] == [(0, 1, 2), (6, 7, 8), (3, 4, 5)]
    assert bases(source) == [Basis.GIVEN, Basis.GUESSED, Basis.GUESSED]


class _Implicit(Heads):
    def forward(self, x):
        return [head * torch.linspace(1, 2, 21).view(-1, 1, 1) for head in super().forward(x)]


@pytest.mark.parametrize(
    ("build", "sign"),
    [
        (lambda: Heads([16], activation=nn.SiLU), "SiLU"),
        (lambda: Heads([16], eps=1e-3), "epsilon"),
        (lambda: _Implicit([16]), "implicit"),
    ],
)
def test_raw_heads_of_the_yolov5_family_need_decode(build, sign):
    model = seeded(build, SHAPE, entries=7)
    assert re.search(f"{sign}.*--decode v5.*--decode v3", refusal(model, anchors=TABLE[:6]))
    source = drafted(model, anchors=TABLE[:6], decode="v5")
    assert (source.net.heads[0]["new_coords"], source.net.heads[0]["scale_x_y"]) == (1, 2)
    assert bases(source)[2] == Basis.GIVEN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": "v5"}, "--decode v5 contradicts"),
        ({"scale_xy": 1.1}, "--scale-xy 1.1 contradicts"),
        ({"anchors": (*TABLE[:6], 90, 90)}, "--anchors contradicts"),
        ({"masks": ((0, 1), (2, 3))}, "--masks picks from --anchors"),
        ({"anchors": TABLE, "masks": ((2, 3),)}, "a mask for each of 2 heads"),
        ({"anchors": TABLE, "masks": ((2, 4), (0, 1))}, "numbers below 4"),
        ({"anchors": TABLE, "masks": ((2, -1), (0, 1))}, "whole numbers from 0"),
        ({"anchors": TABLE[:7]}, "pairs"),
        *(({"scale_xy": bad}, "above 0") for bad in (0, -1, math.nan, math.inf)),
        *(({"anchors": (*TABLE[:7], bad)}, "above 0") for bad in (0, -1, math.nan, math.inf)),
    ],
)
def test_options_that_are_wrong_or_contradict_the_model(options, message):
    assert message in refusal(Decoding(), (3, 64, 64), **options)


@pytest.mark.parametrize("options", [{"decode": "v3"}, {"scale_xy": 1.0}, {"anchors": TABLE}])
def test_options_for_heads_do_not_apply_to_a_classifier(options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 12))
    assert "eave" in refusal(model, (3, 2, 2), **options)


def test_a_cfg_has_no_exponents():
    text = drafted(tiny(strides=[16]), anchors=(1e-4, 1, 2, 3, 4, 5), scale_xy=1e-7).net.text
    assert not re.search(r"=.*\de", text)
