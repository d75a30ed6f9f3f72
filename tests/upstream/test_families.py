"""docs/models.md says what really happens to each family, and nothing is exported wrongly."""

import pytest

from scripts import model_table
from tests.support.families import CLASSIFIERS, FAILED, SEGMENTERS, VALIDATED, assert_files_compute

FAMILIES = CLASSIFIERS + SEGMENTERS


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_family_is_exported_rightly_or_refused(tmp_path, family):
    attempt = family.attempt(tmp_path)
    assert attempt.result != FAILED, attempt.detail
    if attempt.export:
        assert_files_compute(attempt.model, attempt.export, family.shape)
        attempt.export.weights.unlink()  # together they would fill gigabytes
    assert not list(tmp_path.glob("*.weights"))
    assert family.row(attempt) == model_table.written_rows()[family.name]


def test_nine_in_ten_families_are_validated():
    """By the page, whose every row the test above holds to a run."""
    rows = model_table.written_rows()
    assert model_table.PAGE.read_text() == model_table.page(rows)
    validated = [family for family in FAMILIES if f"| {VALIDATED} |" in rows[family.name]]
    assert len(FAMILIES) >= 45
    assert len(validated) >= 0.9 * len(FAMILIES)
