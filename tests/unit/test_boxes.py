import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.detection import suppression as nms
from harness.detection.detections import Detections
from harness.detection.matching import pair


def boxes(seed, count):
    rng = np.random.default_rng(seed)
    places = rng.integers(0, 12, (count, 2)) / 12  # on a grid, so that many coincide
    sizes, scores = rng.choice([0.1, 0.2], (count, 2)), rng.choice([0.6, 0.7, 0.8], count)
    return np.column_stack([places, sizes, rng.integers(0, 3, count), scores])


def paired(rows, found, fate=nms.KEPT):
    return pair(
        Detections.from_rows(rows),
        np.full(len(rows), fate),
        Detections.from_rows(found),
        0.005,
        1e-3,
    )


@given(st.integers(0, 999), st.integers(1, 600))
def test_noise_and_order_do_not_matter(seed, count):
    rows, rng = boxes(seed, count), np.random.default_rng(seed)
    found = rng.permutation(rows + rng.normal(0, 1e-5, rows.shape) * [1, 1, 1, 1, 0, 1])
    assert (paired(rows, found).matched, paired(rows, found).unmatched) == (count, 0)
    assert paired(rows, found[1:]).unmatched == paired(rows[1:], found).unmatched == 1


@pytest.mark.parametrize(
    ("column", "change"), [*itertools.product((0, 1, 2, 3, 5), (0.01, np.nan)), (4, 1)]
)
def test_any_change_to_one_box_shows(column, change):
    rows = boxes(0, 50)
    found = rows.copy()
    found[7, column] += change
    assert paired(rows, found).unmatched == 2


def test_an_unsure_box_is_neither_failure_nor_evidence():
    rows = boxes(0, 5)
    for found in (rows, rows[:0]):
        pairing = paired(rows, found, nms.UNSURE)
        assert pairing.matched == pairing.unmatched == 0


@given(st.integers(0, 999), st.integers(1, 200))
def test_every_order_of_ties_lies_within_the_doubt(seed, count):
    rows = boxes(seed, count)
    fate = nms.suppress(Detections.from_rows(rows), 0.5, 1e-3)
    order = np.random.default_rng(seed).permutation(count)
    kept = nms.suppress(Detections.from_rows(rows[order]), 0.5) == nms.KEPT
    assert not (fate[order][kept] == nms.DROPPED).any()
    assert not (fate[order][~kept] == nms.KEPT).any()
