"""What an `anchors` attribute may mean, since it says neither its unit nor its order."""

from enum import StrEnum

import numpy as np

from harness.formats.decoding import ANCHOR_SLACK
from harness.tracing.heads.attributes import Declared, Masks, strides_of
from harness.tracing.recording.record import Trace, Value

MOST_SHARE = 1.5  # an anchor is hardly ever larger than the image
_MOST_CELLS = 32  # 1,024 pixels on the usual coarsest grid
_MOST_CELLS_BESIDE_STRIDES = 64  # where YOLOv5's habit speaks for cells


class Unit(StrEnum):
    PIXELS = "pixels"
    CELLS = "cells"
    SHARES = "shares of the image"


def likely_units(declared: Declared) -> list[Unit]:
    """Those that the numbers' size allows, the likeliest first. One alone is settled."""
    if declared.cfg_heads:
        return [Unit.PIXELS]
    largest = declared.table.max()
    if declared.is_in_cells and largest <= _MOST_CELLS:
        return [Unit.CELLS]
    if largest <= MOST_SHARE:
        return [Unit.SHARES, Unit.CELLS]
    if largest <= (_MOST_CELLS_BESIDE_STRIDES if declared.beside_strides else _MOST_CELLS):
        return [Unit.CELLS, Unit.PIXELS]
    return [Unit.PIXELS]


def pixels_per(unit: Unit, trace: Trace, heads: list[Value]) -> np.ndarray:
    """For each head, the width and the height of one unit."""
    if unit == Unit.CELLS:
        return strides_of(trace, heads)
    side = trace.image.shape[:1:-1] if unit == Unit.SHARES else (1, 1)
    return np.tile(side, (len(heads), 1))


def mean_area(anchors: np.ndarray) -> float:
    return float(anchors.prod(1).mean())


def coarser_is_larger(by_head: list[np.ndarray], heads: list[Value]) -> bool:
    """The convention of all published YOLOs: the coarser a grid, the larger its anchors."""
    sides = np.array([head.shape[3] for head in heads])
    areas = np.array([mean_area(anchors) for anchors in by_head])
    is_coarser = sides[:, None] < sides
    return bool((areas[:, None] > areas)[is_coarser].all())


def by_convention(table: np.ndarray, masks: Masks, heads: list[Value]) -> Masks:
    """The same masks, dealt out so that the finest grid has the smallest anchors."""
    smallest_first = sorted(masks, key=lambda mask: mean_area(table[mask]))
    finest_first = sorted(heads, key=lambda head: -head.shape[3])
    return [smallest_first[finest_first.index(head)] for head in heads]


def rows_in(table: np.ndarray, anchors: np.ndarray) -> list[int] | None:
    """The mask that picks `anchors` from the table, if it has them all."""
    equal = np.isclose(anchors[:, None], table, ANCHOR_SLACK).all(2)
    return equal.argmax(1).tolist() if equal.any(1).all() else None
