"""What an `anchors` attribute may mean, since it says neither its unit nor its order."""

from enum import StrEnum

import numpy as np

from harness.formats.decoding import ANCHOR_SLACK, mean_area
from harness.tracing.heads.anchor_attributes import DeclaredAnchors
from harness.tracing.heads.attributes import Masks
from harness.tracing.heads.grids import strides_of, width_and_height
from harness.tracing.recording.record import Trace, Value

# The largest number that an anchor is taken to have in each unit. These are judgements.
LARGEST_SHARE = 1.5  # an anchor is hardly ever larger than the image
_MOST_CELLS = 32  # 1,024 pixels on the usual coarsest grid
_MOST_CELLS_BESIDE_STRIDES = 64  # where YOLOv5's habit speaks for cells


class Unit(StrEnum):
    PIXELS = "pixels"
    CELLS = "cells"
    SHARES = "shares of the image"


def likely_units(declared: DeclaredAnchors) -> list[Unit]:
    """Return the units that the numbers' size allows, the likeliest first.

    If there is only one, the user need not be asked.
    """
    if declared.cfg_heads:
        return [Unit.PIXELS]
    largest = declared.table.max()
    if declared.is_in_cells and largest <= _MOST_CELLS:
        return [Unit.CELLS]
    if largest <= LARGEST_SHARE:
        return [Unit.SHARES, Unit.CELLS]
    most_cells = _MOST_CELLS_BESIDE_STRIDES if declared.beside_strides else _MOST_CELLS
    if largest <= most_cells:
        return [Unit.CELLS, Unit.PIXELS]
    return [Unit.PIXELS]


def pixels_per(unit: Unit, trace: Trace, heads: list[Value]) -> np.ndarray:
    """Return the width and the height of one unit in pixels, for each head."""
    if unit == Unit.CELLS:
        return strides_of(trace, heads)
    size = width_and_height(trace.image) if unit == Unit.SHARES else (1, 1)
    return np.tile(size, (len(heads), 1))


def coarser_is_larger(by_head: list[np.ndarray], heads: list[Value]) -> bool:
    """Whether each coarser grid has larger anchors, which is the convention of published YOLOs."""
    columns = np.array([head.shape[3] for head in heads])
    areas = np.array([mean_area(anchors) for anchors in by_head])
    # Both have an element for each pair of heads.
    is_coarser = columns[:, None] < columns
    is_larger = areas[:, None] > areas
    return bool(is_larger[is_coarser].all())


def in_conventional_order(table: np.ndarray, masks: Masks, heads: list[Value]) -> Masks:
    """Return the same masks, reordered so that the finest grid has the smallest anchors."""
    smallest_first = sorted(masks, key=lambda mask: mean_area(table[mask]))
    finest_first = sorted(heads, key=lambda head: -head.shape[3])
    return [smallest_first[finest_first.index(head)] for head in heads]


def mask_for(table: np.ndarray, anchors: np.ndarray) -> list[int]:
    """Return the mask that picks `anchors` from the table. It is empty if the table lacks one."""
    is_equal = np.isclose(anchors[:, None], table, rtol=ANCHOR_SLACK).all(2)
    has_them_all = is_equal.any(1).all()
    return is_equal.argmax(1).tolist() if has_them_all else []
