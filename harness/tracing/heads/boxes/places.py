"""Find which columns of a flat output hold the boxes, and in which form and unit.

The form is a centre and a size, an edge and a size, or both edges. The unit is pixels, cells or
shares of the image. An `image_size` is a width and a height in pixels.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.formats.head_layout import CENTRE, SIZE
from harness.tracing.heads.boxes.columns import Columns, Role, columns_with_role
from harness.tracing.heads.boxes.errors import Misordered, Unreadable
from harness.tracing.heads.grids import Grid, cell_positions, grid_sides

# In pixels. An anchor beyond these is taken to be in another unit than the centres.
_SMALLEST_ANCHOR = 0.5
_LARGEST_ANCHOR = 4096
# In cells, from the middle of its cell, at the baseline. YOLOX's centres are half a cell away.
_FURTHEST_CENTRE = 1
_MOST_BOX_COLUMNS = 12  # the same boxes in three forms. It is a limit because every pair is tried.
_MATCH_SLACK = 1e-3  # of a cell. Float32's rounding of a box stays far below it.


class _Form(NamedTuple):
    """How two numbers give a box's centre and its size along one axis, as weights for the two."""

    centre: tuple[float, float]
    size: tuple[float, float]


_CENTRE_AND_SIZE = _Form(centre=(1.0, 0.0), size=(0.0, 1.0))
_EDGE_AND_SIZE = _Form(centre=(1.0, 0.5), size=(0.0, 1.0))
_BOTH_EDGES = _Form(centre=(0.5, 0.5), size=(-1.0, 1.0))


@dataclass
class _Axis:
    """The two columns that describe the boxes along one axis."""

    first: np.ndarray
    second: np.ndarray
    form: _Form

    def read(self, output: np.ndarray) -> np.ndarray:
        """Return a centre and a size for each candidate, in the output's unit."""
        pairs = np.column_stack([output[self.first], output[self.second]]).astype(np.float64)
        if self.form == _CENTRE_AND_SIZE:  # 0 times an infinite size would make the centre NaN
            return pairs
        return pairs @ np.transpose(self.form)


@dataclass
class BoxPlaces:
    """Where a flat output has its boxes, and their unit."""

    horizontal: _Axis
    vertical: _Axis
    extent: np.ndarray  # the image's width and height in the output's unit, for each candidate

    @np.errstate(invalid="ignore")
    def read(self, output: np.ndarray) -> np.ndarray:
        """Return rows of centre x, centre y, width and height, as shares of the image."""
        x, width = self.horizontal.read(output).T
        y, height = self.vertical.read(output).T
        return np.column_stack([x, y, width, height]) / np.tile(self.extent, 2)


def locate_boxes_by_role(
    columns: Columns, baseline_output: np.ndarray, grids: list[Grid], image_size: tuple[int, int]
) -> BoxPlaces:
    """Find the boxes without assuming a formula.

    The columns' roles give the form. The unit is the one that puts each centre in its own cell.
    """
    horizontal = _axis_by_role(columns, baseline_output, Role.X, Role.WIDTH)
    vertical = _axis_by_role(columns, baseline_output, Role.Y, Role.HEIGHT)
    _require_width_before_height(horizontal, vertical)
    sides = grid_sides(grids)
    cell_middles = cell_positions(grids) + 0.5

    def centre_error(places: BoxPlaces) -> float:
        centres_in_cells = places.read(baseline_output)[:, CENTRE] * sides
        return np.abs(centres_in_cells - cell_middles).max()

    extents = _possible_extents(grids, image_size)
    best = min((BoxPlaces(horizontal, vertical, extent) for extent in extents), key=centre_error)
    if not centre_error(best) <= _FURTHEST_CENTRE:  # this refuses NaN too
        raise Unreadable("the boxes do not lie in their cells, as pixels, shares or cells")
    anchors = best.read(baseline_output)[:, SIZE] * image_size
    if not _SMALLEST_ANCHOR <= anchors.min() <= anchors.max() <= _LARGEST_ANCHOR:
        raise Unreadable("the boxes' sizes are not in the unit of their centres")
    return best


def _axis_by_role(columns: Columns, baseline_output: np.ndarray, centre: Role, size: Role) -> _Axis:
    """Pick the columns for one axis. An edge is known by depending on both centre and size."""
    edges = columns_with_role(columns, centre | size)
    edges.sort(key=lambda column: baseline_output[column[0]])
    if len(edges) > 1:
        return _Axis(edges[0], edges[-1], _BOTH_EDGES)
    sizes = columns_with_role(columns, size)
    if edges and sizes:
        return _Axis(edges[0], sizes[0], _EDGE_AND_SIZE)
    centres = columns_with_role(columns, centre)
    if centres and sizes:
        return _Axis(centres[0], sizes[0], _CENTRE_AND_SIZE)
    raise Unreadable("it holds neither corners nor a centre and a size for each anchor and cell")


def _require_width_before_height(horizontal: _Axis, vertical: _Axis) -> None:
    """Refuse heads whose third entry is the height.

    No value shows that a size is a width. So we expect the output to have its sizes in the same
    order as its centres.
    """
    x_comes_first = horizontal.first[0] < vertical.first[0]
    width_comes_first = horizontal.second[0] < vertical.second[0]
    if x_comes_first != width_comes_first:
        raise Misordered("height before the width", "Swap those two filters for each anchor")


def locate_known_boxes(
    columns: list[np.ndarray],
    output: np.ndarray,
    expected: np.ndarray,
    grids: list[Grid],
    image_size: tuple[int, int],
) -> BoxPlaces:
    """Find the `expected` boxes in `output`, by trying each unit, pair of columns and form.

    `expected` has rows of centre x, centre y, width and height, as shares of the image.
    """
    sides = grid_sides(grids)

    def matching_axis(axis: int, extent: np.ndarray) -> _Axis | None:
        centres_and_sizes = expected[:, axis::2]
        for first, second in itertools.permutations(columns, 2):
            for form in (_CENTRE_AND_SIZE, _BOTH_EDGES, _EDGE_AND_SIZE):
                option = _Axis(first, second, form)
                errors = option.read(output) / extent[:, [axis]] - centres_and_sizes
                if np.abs(errors * sides[:, [axis]]).max() <= _MATCH_SLACK:
                    return option
        return None

    if len(columns) <= _MOST_BOX_COLUMNS:
        for extent in _possible_extents(grids, image_size):
            horizontal = matching_axis(0, extent)
            if horizontal and (vertical := matching_axis(1, extent)):
                return BoxPlaces(horizontal, vertical, extent)
    raise Unreadable("its boxes are not the means of four distributions, as YOLOv8's are")


def _possible_extents(grids: list[Grid], image_size: tuple[int, int]) -> list[np.ndarray]:
    """Return the image's size in pixels, in shares and in cells, with a row for each candidate."""
    in_cells = grid_sides(grids)
    in_shares = np.ones_like(in_cells)
    in_pixels = in_shares * image_size
    return [in_pixels, in_shares, in_cells]
