"""Where the boxes are in an output, and in which form and unit. No formula is assumed."""

import itertools
from dataclasses import dataclass

import numpy as np

from harness.detection.heads import cells
from harness.tracing.heads.boxes.columns import Columns, Role, with_role
from harness.tracing.heads.boxes.probe import Misordered, Unreadable
from harness.tracing.heads.grids import Grid

# In pixels. Beyond these, the sizes are in another unit than the centres.
_SMALLEST_ANCHOR = 0.5
_LARGEST_ANCHOR = 4096
_MOST_BOX_COLUMNS = 12  # the same boxes in three forms. Every pair of columns is tried.
_MATCH_SLACK = 1e-3  # of a cell. Float32's rounding of a box stays far below it.


@dataclass
class _Axis:
    """Two columns, and how they give a centre and a size along one axis."""

    first: np.ndarray
    second: np.ndarray
    weights: tuple[tuple[float, float], tuple[float, float]]  # of both: in the centre, in the size

    def read(self, flat: np.ndarray) -> np.ndarray:
        pairs = np.column_stack([flat[self.first], flat[self.second]]).astype(np.float64)
        if self.weights == _CENTRE_AND_SIZE:  # an infinite size must not reach the centre
            return pairs
        return pairs @ np.transpose(self.weights)


_CENTRE_AND_SIZE = ((1.0, 0.0), (0.0, 1.0))
_EDGE_AND_SIZE = ((1.0, 0.5), (0.0, 1.0))
_BOTH_EDGES = ((0.5, 0.5), (-1.0, 1.0))


@dataclass
class BoxPlaces:
    across: _Axis
    down: _Axis
    extent: np.ndarray  # the image's width and height in the output's unit, for each candidate

    @np.errstate(invalid="ignore")
    def read(self, flat: np.ndarray) -> np.ndarray:
        """Rows of centre x, centre y, width and height, as shares of the image."""
        x, width = self.across.read(flat).T
        y, height = self.down.read(flat).T
        return np.column_stack([x, y, width, height]) / np.tile(self.extent, 2)


def find_boxes(
    columns: Columns, at_rest: np.ndarray, grids: list[Grid], image: tuple[int, int]
) -> BoxPlaces:
    """`image` is a width and a height in pixels."""
    across = _find_axis(columns, at_rest, Role.X, Role.WIDTH)
    down = _find_axis(columns, at_rest, Role.Y, Role.HEIGHT)
    # A size is known only by the entry that moves it, so its place has to tell its axis.
    if (across.first[0] < down.first[0]) != (across.second[0] < down.second[0]):
        raise Misordered("height before the width", "Swap those two filters for each anchor")
    in_cells = grid_sides(grids)
    options = [BoxPlaces(across, down, extent) for extent in _extents(grids, image)]

    def cells_off(places: BoxPlaces) -> float:
        centres = places.read(at_rest)[:, :2] * in_cells
        return np.abs(centres - (cell_positions(grids) + 0.5)).max()

    best = min(options, key=cells_off)
    if not cells_off(best) <= 1:
        raise Unreadable("the boxes do not lie in their cells, as pixels, shares or cells")
    sizes = best.read(at_rest)[:, 2:] * image
    if not _SMALLEST_ANCHOR <= sizes.min() <= sizes.max() <= _LARGEST_ANCHOR:
        raise Unreadable("the boxes' sizes are not in the unit of their centres")
    return best


def match_boxes(
    columns: list[np.ndarray],
    flat: np.ndarray,
    wanted: np.ndarray,
    grids: list[Grid],
    image: tuple[int, int],
) -> BoxPlaces:
    """Where `flat` holds the `wanted` boxes, which are shares of the image, in some form."""
    in_cells = grid_sides(grids)

    def find(axis: int, extent: np.ndarray) -> _Axis | None:
        for pair in itertools.permutations(columns, 2):
            for weights in (_CENTRE_AND_SIZE, _BOTH_EDGES, _EDGE_AND_SIZE):
                option = _Axis(*pair, weights)
                gaps = option.read(flat) / extent[:, [axis]] - wanted[:, axis::2]
                if np.abs(gaps * in_cells[:, [axis]]).max() <= _MATCH_SLACK:
                    return option
        return None

    for extent in _extents(grids, image) if len(columns) <= _MOST_BOX_COLUMNS else ():
        if (across := find(0, extent)) and (down := find(1, extent)):
            return BoxPlaces(across, down, extent)
    raise Unreadable("its boxes are not the means of four distributions, as YOLOv8's are")


def _extents(grids: list[Grid], image: tuple[int, int]) -> list[np.ndarray]:
    """The image's size in pixels, in shares and in cells, for each candidate."""
    in_cells = grid_sides(grids)
    in_shares = np.ones_like(in_cells)
    return [in_shares * image, in_shares, in_cells]


def _find_axis(columns: Columns, at_rest: np.ndarray, centre: Role, size: Role) -> _Axis:
    # An edge moves with both the centre and the size.
    edges = sorted(with_role(columns, centre | size), key=lambda column: at_rest[column[0]])
    if len(edges) > 1:
        return _Axis(edges[0], edges[-1], _BOTH_EDGES)
    sizes = with_role(columns, size)
    if edges and sizes:
        return _Axis(edges[0], sizes[0], _EDGE_AND_SIZE)
    centres = with_role(columns, centre)
    if centres and sizes:
        return _Axis(centres[0], sizes[0], _CENTRE_AND_SIZE)
    raise Unreadable("it holds neither corners nor a centre and a size for each anchor and cell")


def cell_positions(grids: list[Grid]) -> np.ndarray:
    """Each candidate's column and row."""
    by_head = [np.tile(cells(g.rows, g.columns).reshape(-1, 2), (g.anchors, 1)) for g in grids]
    return np.vstack(by_head)


def grid_sides(grids: list[Grid]) -> np.ndarray:
    """The number of columns and of rows in each candidate's grid."""
    sides = [(grid.columns, grid.rows) for grid in grids]
    return np.repeat(sides, [grid.size for grid in grids], axis=0)
