"""A concatenation that feeds a head has no batch norm after it, but the head's weights show it."""

import re
from pathlib import Path

import pytest
import torch

import harness
from harness import BadInput
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.reference.module import Darknet
from harness.sources.weights import from_weights
from tests.support.common import CFG, CHECKPOINT, sample, saved, state
from tests.support.retrained import assert_computes, confirmed_mapping, edited_as_advised, fused

IN_ORDER, REVERSED = "-2,-1", "-1,-2"


def rejoined(cfg, layers):
    """The last head's input is cut in halves, which are joined again."""
    before, section, after = Path(cfg).read_text().rpartition("[convolutional]")
    routes = "[route] layers=-1 groups=2 group_id=0 [route] layers=-2 groups=2 group_id=1 "
    routes += f"[route] layers={layers} "
    Path("rejoined.cfg").write_text(before + routes.replace(" ", "\n") + section + after)
    return "rejoined.cfg"


def test_a_reversed_concatenation_before_a_head_is_refused_with_its_line(here):
    cfg = rejoined(CFG, REVERSED)
    with pytest.raises(BadInput, match=r"layer 22 \[route\].* opposite order") as refusal:
        harness.convert(CHECKPOINT, cfg=cfg, output="out.weights")
    advised = edited_as_advised(cfg, refusal.value)
    harness.convert(CHECKPOINT, cfg=advised, output="out.weights")
    assert_computes(sample(), advised)


def test_a_fused_checkpoints_head_shows_it_too(here, golden):
    net = read_network(rejoined(golden.cfg, REVERSED))
    params = read_params(WeightsFile(golden.weights), net)
    params = {index: own.fused() if own.normalised else own for index, own in params.items()}
    file = saved(Darknet(net, params).state_dict())
    with pytest.raises(BadInput, match="the weights of the head that follows"):
        harness.convert(file, cfg=net.file, output="out.weights")


def test_trust_cfg_overrides_the_heads_weights_and_says_so(here):
    cfg = rejoined(CFG, REVERSED)
    done = harness.convert(CHECKPOINT, cfg=cfg, output="out.weights", trust_cfg=True)
    assert any("overrode" in note and "opposite order" in note for note in done.notes)


@pytest.mark.parametrize("is_fused", [False, True])
def test_where_the_head_cannot_tell_the_concatenation_is_named_as_unproven(here, is_fused):
    tensors = fused(sample()).state_dict() if is_fused else state()
    tensors["fine.1.weight"] = torch.full_like(tensors["fine.1.weight"], -0.01)
    file = saved(tensors)
    cfg = rejoined(CFG, REVERSED)
    mapping = confirmed_mapping(file, cfg) if is_fused else None
    done = harness.convert(file, cfg=cfg, mapping=mapping, output="out.weights")
    (wiring,) = (claim for claim in done.assumed if claim.fact == "wiring")
    assert re.search(r"unproven.*: the order of the inputs of layer 22 \[route\]", wiring.detail)


@pytest.mark.parametrize(("layers", "causes"), [(IN_ORDER, []), (REVERSED, ["reversed-concat"])])
def test_a_published_file_shows_the_order_before_its_head(here, shared, layers, causes):
    stem = shared / "models/mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc-v2"
    net = read_network(rejoined(f"{stem}.cfg", layers))
    source = from_weights(WeightsFile(f"{stem}.weights"), net, [])
    assert [found.cause for found in source.differences] == causes
