"""The order of a head's channels."""

import pytest

from harness.formats.head_layout import GAUSSIAN_LAYOUT, PLAIN_LAYOUT


@pytest.mark.parametrize("layout", [PLAIN_LAYOUT, GAUSSIAN_LAYOUT])
def test_a_layout_gives_every_entry_one_meaning(layout):
    entries = list(range(layout.entry_count(3)))
    parts = [layout.box, layout.uncertainties, layout.objectness, layout.classes]
    claimed = [entry for part in parts if part for entry in entries[part]]
    assert sorted(claimed) == entries
    assert layout.class_count(2 * len(entries), anchor_count=2) == 3
