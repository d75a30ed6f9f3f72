"""Darknet clamps no box, so a model's clamp may only guard against overflow."""

import pytest

import harness
from harness.causes import Cause
from tests.support.common import ASTRONAUT, CFG, passed
from tests.support.decoders import Decoding, grows_as_v5

MATTERING = {
    "the logit": lambda logits: logits.clamp(max=2).exp(),
    "the size": lambda logits: logits.exp().clamp(max=7.5),
    "from below": lambda logits: logits.clamp(min=-2).exp(),
}


def checked(grow):
    return harness.check(model=Decoding(grow=grow).eval(), cfg=CFG, images=ASTRONAUT)


@pytest.mark.parametrize("grow", MATTERING.values(), ids=MATTERING)
def test_a_clamp_on_boxes_that_fit_the_image_fails(here, grow):
    result = checked(grow)
    assert result.cause == Cause.BOX_DECODING
    assert "clamp" in result.fix


def test_a_clamp_before_yolov5s_formula_is_not_exported(here):
    model = Decoding(grow=lambda logits: grows_as_v5(logits.clamp(max=2)), scale=2.0).eval()
    with pytest.raises(harness.BadInput, match="clamp"):
        harness.export(model=model, size=(192, 192), output="net", images=ASTRONAUT)


def test_a_guard_against_overflow_passes(here):
    passed(checked(lambda logits: logits.clamp(-4, 4).exp()))
