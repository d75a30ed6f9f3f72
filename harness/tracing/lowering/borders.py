"""Borders other than zeros, which are the only padding that darknet's convolutions have.

The layer runs with zeros, and what that leaves out at each edge is added through a mask. Zero
padding also makes the masks: a kernel that looks past the edge of a map of ones sees a 0 there.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from harness.formats.params import Params
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node, Pads
from harness.tracing.recording.record import Op


@dataclass
class _Edge:
    """The first or last output along one axis, whose window overhangs by one cell."""

    outward: int  # -1 or 1, or 0 for all the outputs
    taps: np.ndarray  # a matrix that moves the overhanging tap to the cell that the border copies


def convolution_with_border(
    input_node: Node,
    origin: Op,
    params: Params,
    stride: tuple[int, int],
    pads: Pads,
    reach: int,
) -> Node:
    """Return a convolution whose border repeats the cells that lie `reach` cells further in.

    Each of `pads` is 0 or 1.
    """
    kernel = params.arrays["kernel"]
    plain = graph.convolution(input_node, origin, params, stride, pads)
    if plain.kind == "foreign":
        return plain
    if max(stride) > 1:  # whether the last window overhangs depends on the side's remainder
        plain.size_step = math.lcm(*stride)
    _, height, width = input_node.shape
    vertical = _edges(height, kernel.shape[2], stride[0], pads[2:], reach)
    horizontal = _edges(width, kernel.shape[3], stride[1], pads[:2], reach)
    ones = graph.ones_like(plain, origin)
    terms = [plain]
    for row, column in itertools.product(vertical, horizontal):
        if not row.outward and not column.outward:  # that term is the plain convolution
            continue
        moved_taps = row.taps @ kernel @ column.taps.T
        missing = graph.synthetic_conv(input_node, origin, moved_taps, stride=stride, pads=pads)
        mask = _edge_mask(ones, origin, len(kernel), row.outward, column.outward)
        terms.append(graph.product(mask, missing, origin))
    return graph.total(terms, origin)


def _edges(length: int, size: int, stride: int, pads: tuple[int, ...], reach: int) -> list[_Edge]:
    """Return an entry for the whole axis, and one for each end at which a window overhangs."""
    before, after = pads
    taps = np.eye(size, dtype=np.float32)
    edges = [_Edge(0, taps)]
    if before:
        edges.append(_Edge(-1, np.outer(taps[reach], taps[0])))
    last_window_reaches_the_end = (before + length + after - size) % stride == 0
    if after and last_window_reaches_the_end:
        edges.append(_Edge(1, np.outer(taps[-1 - reach], taps[-1])))
    return edges


def _edge_mask(ones: Node, origin: Op, channels: int, down: int, right: int) -> Node:
    """Return 1 where the neighbours in these directions all lie outside the map, and else 0."""
    kernel = np.zeros((channels, 1, 3, 3))
    if down:
        kernel[:, 0, 1 + down, 1] = -1
    if right:
        kernel[:, 0, 1, 1 + right] = -1
    return graph.synthetic_conv(
        ones, origin, kernel, bias=1.0, activation="relu", pads=(1, 1, 1, 1)
    )
