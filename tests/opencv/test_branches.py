"""Heads without anchors, and heads in separate branches."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.support.branched import (
    ANCHORS,
    SIZE,
    anchored,
    branched,
    corners,
    distances,
    gaps_in_opencv,
    offsets,
)
from tests.support.common import ASTRONAUT, NEWER_ENGINE, passed

PIXELS = 0.05
SCORE = 1e-4
RAW_OPTIONS = {"anchors": np.ravel(ANCHORS), "masks": [[0, 1], [2, 3]]}
SHARED_SOFTMAX = partial(anchored, shared=True, softmax=True)


def exported(model, **options):
    return harness.export(
        model=model, size=SIZE, output="net", images=ASTRONAUT, **NEWER_ENGINE | options
    )


def checked(model, **options):
    return harness.check(model=model, cfg="net.cfg", images=ASTRONAUT, **NEWER_ENGINE | options)


def assert_exact(model, export, decode):
    assert passed(export.result)
    assert {"alexeyab", "hank", "opencv"} <= set(export.runs_on)
    pixels, score = gaps_in_opencv(model, export, decode)
    assert pixels < PIXELS
    assert score < SCORE


@pytest.mark.parametrize(
    ("channels", "decode"),
    [
        pytest.param((64, 3), distances, id="16 bins"),
        pytest.param((68, 1), distances, id="17 bins and one class"),
        pytest.param((64, 64), distances, id="as many classes as box channels"),
        pytest.param((4, 1, 3), offsets, id="offsets"),
        pytest.param((4, 1, 4), offsets, id="offsets and four classes"),
        pytest.param((8, 2, 6), partial(anchored, v5=False), id="anchors as in v3"),
        pytest.param((8, 2, 6), anchored, id="anchors as in v5"),
        pytest.param((8, 2, 6), partial(anchored, softmax=True), id="a softmax for each anchor"),
        pytest.param((8, 2, 6), SHARED_SOFTMAX, id="one softmax for a cell"),
    ],
)
def test_every_cell_has_the_models_own_box(here, channels, decode):
    model = branched(channels, decode)
    done = exported(model)
    assert_exact(model, done, decode)
    assert "box-decoding" not in [claim.fact for claim in done.assumed]
    assert done.cfg.read_text().startswith("# For inference only.")


@pytest.mark.parametrize("gain", [0, 10, 100])
def test_flat_and_very_sharp_distributions(here, gain):
    model = branched((64, 3), distances)
    with torch.no_grad():
        for box, _ in model.heads:
            box.weight *= gain
            box.bias *= gain
    assert_exact(model, exported(model), distances)


def test_corners_in_shares_beside_other_outputs(here):
    def output(boxes, scores):
        return {"scores": scores.mT, "boxes": corners(boxes) / torch.tensor(SIZE * 2)}

    model = branched((64, 3), distances, output)
    assert_exact(model, exported(model), distances)


def test_one_convolution_with_offsets(here):
    def decode(head, level):
        return offsets(*head.split([4, 1, 3], 1), level)

    model = branched((8,), decode)
    assert_exact(model, exported(model), decode)


@pytest.mark.parametrize(
    "change",
    [{"middle": 0.0}, {"first_bin": 1}, {"scores": lambda logits: logits.softmax(-1)}],
    ids=["from the cell's corner", "bins from 1", "softmax scores"],
)
def test_another_decoding_is_refused_and_raw_outputs_work(here, change):
    model = branched((64, 3), partial(distances, **change))
    with pytest.raises(harness.BadInput, match=r"cannot be compared.*export\(raw=True\)"):
        exported(model)
    done = exported(model, raw=True)
    assert passed(done.result)
    assert "(heads.1.0, 64×2×3)" in " ".join(done.notes)
    assert "[yolo]" not in done.cfg.read_text()
    assert passed(checked(model, weights="net.weights"))


def test_raw_branches_need_their_formulas_stated(here):
    model = branched((8, 2, 5))
    with pytest.raises(harness.BadInput, match="pass `anchors`"):
        exported(model)
    with pytest.raises(harness.BadInput, match=r'Add decode="v5".*Add softmax=True'):
        exported(model, **RAW_OPTIONS)
    done = exported(model, **RAW_OPTIONS, decode="v5", softmax=True)
    assert_exact(model, done, SHARED_SOFTMAX)
    assert passed(checked(model, weights="net.weights")).boxes_matched


def test_raw_branches_whose_classes_may_be_shared_need_the_count(here):
    model = branched((8, 2, 6))
    options = RAW_OPTIONS | {"decode": "v3", "softmax": False}
    with pytest.raises(harness.BadInput, match="attribute `nc` to 3 or 6"):
        exported(model, **options)
    model.nc = 3
    assert_exact(model, exported(model, **options), partial(anchored, v5=False))


def test_an_option_that_contradicts_the_model_is_refused(here):
    with pytest.raises(harness.BadInput, match="Leave out `anchors`: the model has no anchors"):
        exported(branched((64, 3), distances), anchors=[8, 8, 32, 32])
    with pytest.raises(harness.BadInput, match="softmax=False contradicts the model"):
        exported(branched((8, 2, 6), SHARED_SOFTMAX), softmax=False)


def test_a_later_check_finds_an_edited_cfg_and_a_damaged_decoding(here):
    model = branched((64, 3), distances)
    exported(model)
    assert passed(checked(model, weights="net.weights"))
    assert passed(harness.check("net.weights", cfg="net.cfg", images=ASTRONAUT, **NEWER_ENGINE))

    values = np.fromfile("net.weights", np.float32)
    values[-1] *= 1.5  # the last layer with weights belongs to the decoding
    values.tofile("damaged.weights")
    assert not checked(model, weights="damaged.weights")

    cfg = Path("net.cfg")
    cfg.write_text(cfg.read_text().replace("anchors=8,8", "anchors=9,9"))
    assert checked(model, weights="net.weights").cause == "anchors"


def test_empty_cells_get_a_low_objectness_so_that_darknet_need_not_sort_them(here):
    model = branched((64, 3), distances)
    with torch.no_grad():
        for _, classes in model.heads:
            classes.bias -= 12
    done = exported(model, engine="opencv", darknet=None)  # others print no such faint boxes
    assert_exact(model, done, distances)
    heads = harness.load(done.cfg, done.weights)(torch.rand(1, 3, *SIZE[::-1]))
    assert max(head[0, 4].median() for head in heads) < 0.005
