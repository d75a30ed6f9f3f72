"""Which formulas made some boxes. It does not matter where they were found."""

import numpy as np

from harness.formats.decoding import Decoding
from harness.tracing.heads.boxes.places import cell_positions
from harness.tracing.heads.boxes.scores import sigmoid
from harness.tracing.heads.grids import Grid

_CENTRE_SLACK = 2e-3  # of a cell
_SIZE_SLACK = 2e-3  # of a size
_DIGITS = 5  # what float32's rounding leaves of a measured number


def fit_decodings(
    grids: list[Grid],
    image: tuple[int, int],
    resting: np.ndarray,
    logits: np.ndarray,
    boxes: np.ndarray,
    softmax: bool,
) -> list[Decoding] | None:
    """Each head's decoding, or None if we know none that makes `boxes` from `logits`.

    Boxes are shares of the image. `resting` are those for logits of 0, so they are the anchors.
    """
    decodings = []
    start = 0
    for grid in grids:
        rows = slice(start, start + grid.size)
        start = rows.stop
        anchors = (resting[rows, 2:] * image).reshape(grid.anchors, -1, 2).mean(1)
        cell_count = grid.rows * grid.columns
        growth = boxes[rows, 2:] * image / anchors.repeat(cell_count, axis=0)
        offsets = boxes[rows, :2] * (grid.columns, grid.rows) - cell_positions([grid])
        scale = _centre_scale(logits[rows, :2], offsets)
        v5 = _grows_as_v5(logits[rows, 2:4], growth)
        is_linear = v5 is False and np.allclose(offsets, logits[rows, :2], 0, _CENTRE_SLACK)
        if v5 is None or (scale is None and not is_linear):
            return None
        anchors = np.vectorize(_rounded)(anchors)
        decodings.append(Decoding(anchors, scale or 1.0, v5, softmax, linear_centres=is_linear))
    return decodings


def _centre_scale(logits: np.ndarray, offsets: np.ndarray) -> float | None:
    """The scale_x_y for which offset = (sigmoid − ½) · scale_x_y + ½, if there is one."""
    centred = sigmoid(logits).astype(np.float64) - 0.5
    scale = _rounded((centred * (offsets - 0.5)).sum() / (centred**2).sum())
    fits = np.allclose(centred * scale + 0.5, offsets, rtol=0, atol=_CENTRE_SLACK)
    return scale if fits and scale > 0 else None


def _grows_as_v5(logits: np.ndarray, growth: np.ndarray) -> bool | None:
    """None if the sizes grow neither as in YOLOv5 nor as in YOLOv3."""
    if np.allclose(growth, (2 * sigmoid(logits)) ** 2, _SIZE_SLACK):
        return True
    if np.allclose(growth, np.exp(logits), _SIZE_SLACK):
        return False
    return None


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
