"""Transposed convolutions and bilinear upsampling, from darknet's nearest upsampling."""

import numpy as np

from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Op

# Darknet unfolds a square window for each output cell, so the cost grows with the factor's square.
LARGEST_BILINEAR_FACTOR = 16


def bilinear(source: Node, origin: Op, factor: int) -> Node:
    """As without align_corners: nearest upsampling, then a mean over `factor` cells each way."""
    reach = factor // 2
    weights = np.full(2 * reach + 1, 1 / factor)
    if factor % 2 == 0:  # the window ends in the middle of a cell
        weights[[0, -1]] /= 2
    node = graph.enlarged(source, origin, factor)
    ones = graph.ones_like(node, origin)
    for shape, pads in (((-1, 1), (0, 0, reach, reach)), ((1, -1), (reach, reach, 0, 0))):
        kernel = np.tile(weights.reshape(shape), (source.shape[0], 1, 1, 1))
        inside = graph.made_up(node, origin, kernel, pads=pads)
        # PyTorch repeats the edge, and so near the edge a cell still has the edge's value.
        share_outside = graph.made_up(ones, origin, -kernel, 1.0, pads=pads)
        node = graph.total([inside, graph.product(share_outside, node, origin)], origin)
    return node


def spaced(source: Node, origin: Op, factor: int) -> Node:
    """Each cell in the top left corner of a square block of zeros."""
    starts = _block_starts(_even_cells(graph.ones_like(source, origin), origin), origin, factor)
    both = np.ones((source.shape[0], 2, 1, 1))
    corners = graph.made_up(starts, origin, both, -1.0, "relu")
    return graph.product(corners, graph.enlarged(source, origin, factor), origin)


def _even_cells(ones: Node, origin: Op) -> Node:
    """Two channels of the same size: 1 in the even rows, and 1 in the even columns."""
    _, height, width = ones.shape
    if height % 2 == width % 2 == 0:
        halved = graph.made_up(ones, origin, np.full((1, 1, 2, 2), 0.25), stride=(2, 2))
        return _block_starts(_even_cells(halved, origin), origin, 2)
    # Adding 1 − 1 + 1 − … over the cells from here back to the edge leaves 1 or 0.
    reach = max(height, width) - 1
    size = 2 * reach + 1
    unfolded = size, size, height, width
    if not graph.fits(unfolded):
        what = f"a transposed convolution on {height}×{width} cells"
        node = graph.oversized(ones, (2, height, width), origin, what, unfolded)
        node.options["fix"] = "Choose a --size whose sides are multiples of 32."
        return node
    signs = (-1.0) ** np.arange(reach, -1, -1)
    kernel = np.zeros((2, 1, size, size))
    kernel[0, 0, : reach + 1, reach] = signs
    kernel[1, 0, reach, : reach + 1] = signs
    return graph.made_up(ones, origin, kernel, pads=(reach,) * 4)


def _block_starts(even: Node, origin: Op, factor: int) -> Node:
    """1 in every `factor`th row, and column, since only there does the enlarged `even` change."""
    change = np.zeros((2, 1, 3, 3))
    change[:, 0, 1, 1] = 1
    change[0, 0, 0, 1] = -1  # from the row above
    change[1, 0, 1, 0] = -1  # from the column to the left
    rises_and_falls = np.stack([change[0], -change[0], change[1], -change[1]])
    enlarged = graph.enlarged(even, origin, factor)
    steps = graph.made_up(enlarged, origin, rises_and_falls, None, "relu", pads=(1, 1, 1, 1))
    return graph.made_up(steps, origin, np.ones((2, 2, 1, 1)))
