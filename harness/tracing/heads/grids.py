"""A detector's raw heads: the last convolutions, and the grids of candidate boxes they hold."""

import math
from collections import Counter
from dataclasses import dataclass

from harness.tracing.heads.branches import branches_of
from harness.tracing.lowering import movement
from harness.tracing.recording.record import Op, Trace, Value, ancestry

KERNELS = ("convolution", "addmm", "mm")
_SCALINGS = ("native_batch_norm", "add", "mul")
# The entries of one candidate, in darknet's order. The classes come last.
X, Y, WIDTH, HEIGHT, OBJECTNESS, FIRST_CLASS = range(6)


@dataclass(frozen=True)
class Grid:
    """One head's candidates, which are numbered by anchor, then row, then column."""

    anchors: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.anchors * self.rows * self.columns


def raw_heads(trace: Trace) -> list[Value]:
    """The last convolutions, with any scaling such as an implicit layer, in the output's order."""
    # The model's own suppression may have left no box, or it may have gone on in NumPy.
    ends = trace.outputs or [value for op in trace.ops for value in op.results]
    values = list(ancestry(ends))
    kernels = [value for value in values if _is_kernel(value)]
    inner = set(ancestry([source for value in kernels for source in value.op.inputs]))
    readers = Counter(source for op in {value.op for value in values} for source in op.inputs)
    readers.update(trace.outputs)
    after = {v.op.inputs[0]: v for v in values if v.op.name in _SCALINGS and len(v.op.inputs) == 1}
    heads = []
    for value in sorted(set(kernels) - inner, key=lambda value: value.op.number):
        while readers[value] == 1 and value in after and after[value].shape == value.shape:
            value = after[value]
        heads.append(value)
    if not trace.outputs:
        return heads
    parts = [set(ancestry([end])) for end in ends]
    return sorted(heads, key=lambda head: [head in part for part in parts].index(True))


def _is_kernel(value: Value) -> bool:
    """Whether a layer made this, and not a step of decoding that happens to have a kernel."""
    op = value.op
    if op.name not in KERNELS:
        return False
    # YOLOv7 turns its rows of boxes into corners with a 4×4 matrix.
    makes_corners = op.name == "mm" and op.args["mat2"].shape == (4, 4) and value.shape[0] > 1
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
        if any(source.op.number in reached for source in op.inputs):
            reached.add(op.number)
            found.append(op)
    return found


def possible_entries(heads: list[Value]) -> list[int]:
    """Each value of 5 + classes that all the heads' channels allow."""
    if not heads or any(len(head.shape) != 4 or head.shape[0] != 1 for head in heads):
        return []
    common = math.gcd(*(head.shape[1] for head in heads))
    return [entries for entries in range(FIRST_CLASS + 1, common + 1) if common % entries == 0]


def grids_of(heads: list[Value], entries: int) -> list[Grid]:
    return [Grid(head.shape[1] // entries, head.shape[2], head.shape[3]) for head in heads]
