"""A detector's raw heads: the last convolutions, and the grids of candidate boxes they hold."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from harness.detection.heads import cells
from harness.formats.head_layout import FIRST_CLASS
from harness.tracing.heads.branches import branches_of, is_feature_map
from harness.tracing.lowering import movement
from harness.tracing.recording.record import Op, Trace, Value, ancestry

KERNELS = ("convolution", "addmm", "mm")  # the operations of convolutions and linear layers
_SCALINGS = ("native_batch_norm", "add", "mul")  # those of batch norms and implicit layers
_CORNER_MATRIX = (4, 4)  # YOLOv7 turns its rows of boxes into corners with a matrix of this shape


@dataclass(frozen=True)
class Grid:
    """One head's candidates, which are numbered by anchor, then row, then column."""

    anchors: int
    rows: int
    columns: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def size(self) -> int:
        """The number of candidates."""
        return self.anchors * self.cells


def raw_heads(trace: Trace) -> list[Value]:
    """Return the results of the last convolutions or linear layers, in the order of the outputs.

    A batch norm or an implicit layer that follows one counts as a part of it.
    """
    # There may be no output: the model's suppression left no box, or it went on in NumPy.
    ends = trace.outputs or [value for op in trace.ops for value in op.results]
    values = list(ancestry(ends))
    heads = _after_scalings(_last_kernels(values), values, trace.outputs)
    if not trace.outputs:
        return heads
    ancestries = [set(ancestry([output])) for output in trace.outputs]

    def first_output(head: Value) -> int:
        return [head in ancestors for ancestors in ancestries].index(True)

    return sorted(heads, key=first_output)


def _last_kernels(values: list[Value]) -> list[Value]:
    """Return the kernels' results that lead to no other kernel, in the order in which they ran."""
    kernels = [value for value in values if _is_kernel(value)]
    kernel_inputs = [operand for kernel in kernels for operand in kernel.op.inputs]
    last = set(kernels) - set(ancestry(kernel_inputs))
    return sorted(last, key=lambda value: value.op.number)


def _after_scalings(kernels: list[Value], values: list[Value], outputs: list[Value]) -> list[Value]:
    """Follow each kernel's result through the scalings after it, while nothing else reads it."""
    ops = {value.op for value in values}
    readers = Counter(operand for op in ops for operand in op.inputs)
    readers.update(outputs)
    scaled = {
        value.op.inputs[0]: value
        for value in values
        if value.op.name in _SCALINGS and len(value.op.inputs) == 1
    }
    heads = []
    for value in kernels:
        while readers[value] == 1 and value in scaled and scaled[value].shape == value.shape:
            value = scaled[value]
        heads.append(value)
    return heads


def _is_kernel(value: Value) -> bool:
    """Whether a layer made this, and not a step of decoding that happens to have a kernel."""
    op = value.op
    if op.name not in KERNELS:
        return False
    has_corner_matrix = op.name == "mm" and op.args["mat2"].shape == _CORNER_MATRIX
    makes_corners = has_corner_matrix and value.shape[0] > 1
    # YOLOv8 takes the mean of a distribution with one filter.
    takes_mean = value.shape[1] == 1 and movement.root(op.inputs[0]).op.name == "_softmax"
    return not makes_corners and not takes_mean


def ops_before(heads: list[Value]) -> set[Op]:
    """The operations that compute the heads."""
    return {value.op for value in ancestry(heads) if value.op.function}


def ops_after(trace: Trace, heads: list[Value]) -> list[Op]:
    """The operations that work on the heads' values, in the order in which they ran."""
    reached = {branch.op.number for branch in branches_of(heads)}
    found = []
    for op in trace.ops:
        if any(operand.op.number in reached for operand in op.inputs):
            reached.add(op.number)
            found.append(op)
    return found


def possible_entries(heads: list[Value]) -> list[int]:
    """Return each value of 5 + classes that divides the channels of all the heads."""
    if not heads or not all(is_feature_map(head) and head.shape[0] == 1 for head in heads):
        return []
    common = math.gcd(*(head.shape[1] for head in heads))
    return [entries for entries in range(FIRST_CLASS + 1, common + 1) if common % entries == 0]


def grids_of(heads: list[Value], entries: int) -> list[Grid]:
    """Return each head's grid, if a candidate has this many entries."""
    return [Grid(head.shape[1] // entries, head.shape[2], head.shape[3]) for head in heads]


def cell_positions(grids: list[Grid]) -> np.ndarray:
    """Return each candidate's column and row."""
    by_head = []
    for grid in grids:
        of_one_anchor = cells(grid.rows, grid.columns).reshape(-1, 2)
        by_head.append(np.tile(of_one_anchor, (grid.anchors, 1)))
    return np.vstack(by_head)


def grid_sides(grids: list[Grid]) -> np.ndarray:
    """Return, for each candidate, the number of columns and of rows in its grid."""
    sides = [(grid.columns, grid.rows) for grid in grids]
    return np.repeat(sides, [grid.size for grid in grids], axis=0)


def width_and_height(feature_map: Value) -> tuple[int, int]:
    _, _, height, width = feature_map.shape
    return width, height


def strides_of(trace: Trace, heads: list[Value]) -> np.ndarray:
    """Return the width and the height of each head's cells, in pixels."""
    return np.divide(width_and_height(trace.image), [width_and_height(head) for head in heads])
