"""Transposed convolutions and bilinear upsampling, from darknet's nearest upsampling."""

import numpy as np

from harness.formats.size_limits import ONE_SIZE
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node, Pads
from harness.tracing.recording.record import Op

# Darknet unfolds a square window for each output cell, so the cost grows with the factor's square.
LARGEST_BILINEAR_FACTOR = 16


def bilinear(input_node: Node, origin: Op, factor: int) -> Node:
    """Return bilinear upsampling without align_corners.

    That is nearest upsampling, and then a mean over `factor` cells along each axis.
    """
    reach = factor // 2
    weights = np.full(2 * reach + 1, 1 / factor)
    if factor % 2 == 0:  # the window ends in the middle of a cell
        weights[[0, -1]] /= 2
    node = graph.enlarged(input_node, origin, factor)
    ones = graph.ones_like(node, origin)
    node = _blurred(node, ones, origin, weights[:, None], pads=(0, 0, reach, reach))
    return _blurred(node, ones, origin, weights[None, :], pads=(reach, reach, 0, 0))


def _blurred(node: Node, ones: Node, origin: Op, window: np.ndarray, pads: Pads) -> Node:
    """Blur each channel of an enlarged map, as if its edge were repeated, which PyTorch does."""
    kernel = np.tile(window, (node.shape[0], 1, 1, 1))
    inside = graph.synthetic_conv(node, origin, kernel, pads=pads)
    share_outside = graph.synthetic_conv(ones, origin, -kernel, bias=1.0, pads=pads)
    # A cell whose window overhangs is so near the edge that it has the edge's value itself.
    outside = graph.product(share_outside, node, origin)
    return graph.total([inside, outside], origin)


def spaced(input_node: Node, origin: Op, factor: int) -> Node:
    """Return the map with each cell in the top left corner of a square block of zeros."""
    even = _even_cells(graph.ones_like(input_node, origin), origin)
    starts = _block_starts(even, origin, factor)
    # relu(row + column − 1) is 1 only where a block's first row meets its first column.
    row_plus_column = np.ones((input_node.shape[0], 2, 1, 1))
    corners = graph.synthetic_conv(starts, origin, row_plus_column, bias=-1.0, activation="relu")
    return graph.product(corners, graph.enlarged(input_node, origin, factor), origin)


def _even_cells(ones: Node, origin: Op) -> Node:
    """Return two masks of the same size as `ones`: of the even rows, and of the even columns."""
    _, height, width = ones.shape
    if height % 2 == width % 2 == 0:
        halved = graph.synthetic_conv(ones, origin, np.full((1, 1, 2, 2), 0.25), stride=(2, 2))
        return _block_starts(_even_cells(halved, origin), origin, 2)
    return _even_cells_by_counting(ones, origin)


def _even_cells_by_counting(ones: Node, origin: Op) -> Node:
    """Do as `_even_cells` on a map that cannot be halved, with a kernel that spans all of it.

    Adding 1 − 1 + 1 − … over the cells from here back to the edge leaves 1 or 0.
    """
    _, height, width = ones.shape
    reach = max(height, width) - 1
    size = 2 * reach + 1
    unfolded = (size, size, height, width)  # darknet holds every cell's window at once
    if not graph.is_affordable(unfolded):
        what = f"a transposed convolution on {height}×{width} cells"
        node = graph.oversized(ones, (2, height, width), origin, what, unfolded)
        node.options["fix"] = "Choose a --size whose sides are multiples of 32."
        return node
    signs = (-1.0) ** np.arange(reach, -1, -1)
    kernel = np.zeros((2, 1, size, size))
    kernel[0, 0, : reach + 1, reach] = signs
    kernel[1, 0, reach, : reach + 1] = signs
    node = graph.synthetic_conv(ones, origin, kernel, pads=(reach,) * 4)
    node.size_step = ONE_SIZE
    return node


def _block_starts(even: Node, origin: Op, factor: int) -> Node:
    """Return two masks, `factor` times as large: of each block's first row, and first column.

    Only there does the enlarged `even` change.
    """
    change = np.zeros((2, 1, 3, 3))
    change[:, 0, 1, 1] = 1
    change[0, 0, 0, 1] = -1  # from the row above
    change[1, 0, 1, 0] = -1  # from the column to the left
    rises_and_falls = np.stack([change[0], -change[0], change[1], -change[1]])
    enlarged = graph.enlarged(even, origin, factor)
    steps = graph.synthetic_conv(
        enlarged, origin, rises_and_falls, activation="relu", pads=(1, 1, 1, 1)
    )
    return graph.synthetic_conv(steps, origin, np.ones((2, 2, 1, 1)))
