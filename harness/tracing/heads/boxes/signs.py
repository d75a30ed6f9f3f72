"""Operations after a model's last convolutions that only a detector would run."""

import numpy as np
import torch
from torch import Tensor

from harness.tracing.heads.branches import is_feature_map
from harness.tracing.heads.grids import ops_after
from harness.tracing.recording.record import Op, Trace, Value

_SELECTIONS = ("nonzero", "masked_select", "nms")
_SPACING_SLACK = 1e-3  # of the step between cells' positions, to allow for their rounding


def box_making_op(trace: Trace, heads: list[Value]) -> Op | None:
    """Return the first operation that adds cells' positions to the heads, or picks among rows."""
    if not heads or not all(map(is_feature_map, heads)):
        return None
    sides = {side for head in heads for side in head.shape[2:] if side > 1}
    for op in ops_after(trace, heads):
        if selects_rows(op) or _adds_cell_positions(op, sides):
            return op
    return None


def selects_rows(op: Op) -> bool:
    """Whether it keeps only some rows, by their values, as a threshold or suppression does."""
    by_mask = op.name == "index" and any(value.dtype == torch.bool for value in op.inputs[1:])
    return by_mask or op.name in _SELECTIONS


def _adds_cell_positions(op: Op, sides: set[int]) -> bool:
    """Whether it adds a constant with one evenly spaced value for each row or column of a grid."""
    if op.name not in ("add", "sub"):
        return False
    constants = [arg for arg in op.args.values() if isinstance(arg, Tensor)]
    for constant in constants:
        values = np.unique(constant.numpy())
        if len(values) in sides:
            steps = np.diff(values)
            return np.allclose(steps, steps[0], rtol=_SPACING_SLACK)
    return False
