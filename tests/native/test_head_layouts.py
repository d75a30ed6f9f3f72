"""Models whose heads do not hold what darknet reads there, and what they show of it."""

from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness.errors import BadInput
from tests.support.common import (
    CFG,
    CHECKPOINT,
    NAMES,
    SCENE,
    converted,
    passed,
    sample,
    saved,
    state,
)
from tests.support.decoders import Decoding, rows, with_attributes
from tests.support.retrained import fused

ANCHORS, ENTRIES = 2, 8


class Rearranging(nn.Module):
    def __init__(self, rearrange):
        super().__init__()
        self.body, self.rearrange = sample(), rearrange

    def forward(self, x):
        return [self.rearrange(head) for head in self.body(x)]


def by_anchor(head):
    return head.unflatten(1, (ANCHORS, ENTRIES))


def squashed_at(entries):
    def squash(head):
        head = by_anchor(head).clone()
        head[:, :, entries] = head[:, :, entries].sigmoid()
        return head

    return squash


AS_DARKNET = {
    "entries last": lambda head: by_anchor(head).permute(0, 1, 3, 4, 2),
    "channels last": lambda head: head.permute(0, 2, 3, 1),
    "rows": lambda head: head.permute(0, 2, 3, 1).reshape(1, -1, ENTRIES),
    "flat": lambda head: head.flatten(1),
    "box, objectness, classes": lambda head: by_anchor(head).split([4, 1, 3], 2),
    "centre, size, scores": lambda head: by_anchor(head).split([2, 2, 4], 2),
    "one tensor an anchor": lambda head: head.chunk(ANCHORS, 1),
    "a sigmoid on all but the sizes": squashed_at([0, 1, 4, 5, 6, 7]),
}
OTHERWISE = {
    "anchors within entries": lambda head: head.unflatten(1, (ENTRIES, ANCHORS)),
    "all objectness, all classes, all boxes": lambda head: head.split([2, 6, 8], 1),
    "objectness first": lambda head: by_anchor(head).split([1, 3, 4], 2),
    "reordered classes": lambda head: by_anchor(head)[:, :, [0, 1, 2, 3, 4, 7, 5, 6]],
    "reordered anchors": lambda head: by_anchor(head).flip(1),
    "a sigmoid on the first entry": squashed_at([0, 5, 6, 7]),
    "a sigmoid on the sizes": torch.sigmoid,
}


def checked(model, **options):
    return harness.check(model=model, cfg=CFG, images=SCENE, **options)


def exported(model, **options):
    return harness.export(model=model, size=(192, 192), output="net", images=SCENE, **options)


@pytest.mark.parametrize("name", AS_DARKNET)
def test_a_rearrangement_along_darknets_lines_passes(here, name):
    passed(checked(Rearranging(AS_DARKNET[name])))


@pytest.mark.parametrize("name", OTHERWISE)
def test_one_along_other_lines_fails(here, name):
    assert checked(Rearranging(OTHERWISE[name])).cause == "box-decoding"


def test_squashed_sizes_ask_for_the_decoding(here):
    with pytest.raises(BadInput, match=r'a sigmoid on the sizes.*decode="v5"'):
        exported(Rearranging(torch.sigmoid))
    assert exported(Rearranging(torch.sigmoid), decode="v5", validate=False).cfg.exists()


def test_classes_that_forward_reorders_are_refused_until_the_heads_are(here):
    model = Decoding(lambda heads: rows(heads)[..., [0, 1, 2, 3, 4, 7, 5, 6]])
    with pytest.raises(BadInput, match=r"set_classes\(model, keep=\[2, 0, 1\]\)"):
        exported(model)
    repaired = Decoding(body=harness.set_classes(sample(), keep=[2, 0, 1], anchors=ANCHORS))
    x = torch.rand(1, 3, 192, 192)
    assert torch.allclose(repaired.eval()(x), model.eval()(x), atol=1e-4)
    passed(exported(repaired))


def test_a_height_before_the_width_is_refused(here):
    with pytest.raises(BadInput, match="height before the width"):
        exported(Decoding(lambda heads: rows(heads)[..., [0, 1, 3, 2, 4, 5, 6, 7]]))


def test_other_scores_beside_the_factors_are_not_overlooked(here):
    with pytest.raises(BadInput, match="its scores are not"):
        exported(Decoding(lambda heads: rows(heads, lambda h: [*h.usual, h.scores.sqrt()])))
    best = Decoding(lambda heads: rows(heads, lambda h: [*h.usual, h.scores.amax(-1, True)]))
    passed(exported(best))


def test_an_attribute_for_the_centres_scale_counts(here):
    model = sample()
    model.scale_x_y = 2.0
    assert "--scale-xy" in exported(model).result.fix
    assert checked(model).cause == "box-decoding"
    exported(model, scale_xy=2.0, validate=False)
    assert "scale_x_y=2" in Path("net.cfg").read_text()


def test_heads_with_more_outputs_than_the_model_has_names(here):
    model = sample()
    model.class_names = ["face"]
    result = exported(model).result
    assert (result.cause, "model names 1" in result.message) == ("names", True)
    passed(exported(model, names=NAMES))


def test_small_anchors_beside_strides_may_be_pixels(here):
    model = sample()
    model.anchors = torch.tensor(model.anchors) / 3
    model.stride = torch.tensor([16.0, 8.0])
    with pytest.raises(BadInput, match="does not settle its unit"):
        exported(model, decode="v3")


@pytest.mark.parametrize("entries", [[4, 0, 1, 2, 3, 5, 6, 7], [5, 6, 7, 0, 1, 2, 3, 4]])
def test_another_order_shows_in_what_a_trained_head_gives(here, entries):
    tensors = state()
    order = torch.arange(ANCHORS * ENTRIES).view(ANCHORS, -1)[:, entries].flatten()
    for key in ("coarse.1.weight", "coarse.1.bias", "fine.1.weight", "fine.1.bias"):
        tensors[key] = tensors[key][order]
    assert harness.check(saved(tensors), cfg=CFG, images=SCENE).cause == "box-decoding"
    assert exported(fused(sample(tensors))).result.cause == "box-decoding"


def test_an_exported_cfg_remembers_what_forward_folded_in(here):
    model = sample()
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] * 0.9)
    done = exported(model)
    with pytest.raises(BadInput, match="folded more of the model into this layer"):
        converted(CHECKPOINT, done.cfg)
    assert converted(CHECKPOINT, done.cfg, model=model) == done.weights.read_bytes()


def test_an_attribute_for_the_number_of_classes_counts(here):
    model = sample()
    model.num_classes = 2
    assert "the model's attribute says 2" in exported(model).result.message


def test_a_checkpoint_with_anchors_is_not_exported_as_a_map(here):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 32, 1))
    checkpoint = saved({"model": model.state_dict(), "anchors": [[24, 24], [36, 36]]})
    with pytest.raises(BadInput, match="records anchors"):
        harness.export(checkpoint, model=model, size=(64, 64), output="net")


def test_anchors_in_shares_of_the_image_are_refused(here):
    with pytest.raises(BadInput, match="Expected `anchors` in pixels"):
        exported(with_attributes(), anchors=[0.1, 0.1, 0.2, 0.2, 0.3, 0.3, 0.4, 0.4])


@pytest.mark.parametrize("key", ["names", "class_names", "class_to_idx"])
def test_names_inside_a_wrapper_count_and_follow_set_classes(here, key):
    model = Decoding()
    names = NAMES.read_text().split()
    setattr(model.body, key, {n: names.index(n) for n in names} if "idx" in key else names)
    harness.set_classes(model, keep=[2, 0, 1], anchors=ANCHORS, size=(192, 192))
    assert exported(model, names=NAMES).result.cause == "names"
    passed(exported(model))
    assert Path("net.names").read_text().split() == ["triangle", "circle", "square"]


def test_an_exported_cfg_remembers_an_ignored_class(here):
    body = harness.set_classes(sample(), keep=[0], anchors=ANCHORS)
    done = exported(Decoding(body=body, classes=torch.ones_like))
    assert converted(saved(body.state_dict()), done.cfg) == done.weights.read_bytes()


def test_an_exported_cfg_remembers_the_input_options(here):
    done = exported(sample(), bgr=True)
    for options in {}, {"model": sample()}, {"std": 0.5}:
        with pytest.raises(BadInput, match="Pass bgr=True"):
            converted(CHECKPOINT, done.cfg, **options)
    assert converted(CHECKPOINT, done.cfg, bgr=True) == done.weights.read_bytes()
    harness.convert(done.weights, cfg=done.cfg, output="back.pth")
    passed(harness.check("back.pth", cfg=done.cfg, weights=done.weights, images=SCENE))
