"""Identify the formulas and the anchors that turn a head's logits into the model's boxes.

Boxes are rows of centre x, centre y, width and height, as shares of the image.
"""

from dataclasses import replace

import numpy as np

from harness.formats.decoding import Decoding
from harness.formats.head_layout import CENTRE, SIZE
from harness.tracing.heads.boxes.scores import sigmoid
from harness.tracing.heads.grids import Grid, cell_positions

# These have to allow for float32's rounding of a box, and still tell one formula from another.
_CENTRE_SLACK = 2e-3  # of a cell
_SIZE_SLACK = 2e-3  # of a size
_DIGITS = 5  # what float32's rounding leaves of a measured number


def identify_decodings(
    grids: list[Grid],
    image_size: tuple[int, int],
    baseline_boxes: np.ndarray,
    logits: np.ndarray,
    boxes: np.ndarray,
    softmax: bool,
) -> list[Decoding] | None:
    """Return each head's decoding, or None if we know none that makes `boxes` from `logits`.

    `baseline_boxes` are those for logits of 0, so their sizes are the anchors.
    """
    decodings = []
    start = 0
    for grid in grids:
        rows = slice(start, start + grid.size)
        start = rows.stop
        decoding = _head_decoding(grid, image_size, baseline_boxes[rows], logits[rows], boxes[rows])
        if decoding is None:
            return None
        decodings.append(replace(decoding, softmax=softmax))
    return decodings


def _head_decoding(
    grid: Grid,
    image_size: tuple[int, int],
    baseline_boxes: np.ndarray,
    logits: np.ndarray,
    boxes: np.ndarray,
) -> Decoding | None:
    """Return one head's decoding if it is YOLOv3's, YOLOv5's or YOLOX's, and otherwise None."""
    baseline_sizes = baseline_boxes[:, SIZE] * image_size
    anchors = baseline_sizes.reshape(grid.anchors, grid.cells, 2).mean(1)
    sizes_in_anchors = boxes[:, SIZE] * image_size / anchors.repeat(grid.cells, axis=0)
    size_logits = logits[:, SIZE]
    is_v5 = np.allclose(sizes_in_anchors, (2 * sigmoid(size_logits)) ** 2, rtol=_SIZE_SLACK)
    if not is_v5 and not np.allclose(sizes_in_anchors, np.exp(size_logits), rtol=_SIZE_SLACK):
        return None

    offsets = boxes[:, CENTRE] * (grid.columns, grid.rows) - cell_positions([grid])
    centre_logits = logits[:, CENTRE]
    scale = _centre_scale(centre_logits, offsets)
    is_linear = not is_v5 and np.allclose(offsets, centre_logits, rtol=0, atol=_CENTRE_SLACK)
    if scale is None and not is_linear:
        return None
    return Decoding(np.vectorize(_rounded)(anchors), scale or 1.0, is_v5, linear_centres=is_linear)


def _centre_scale(logits: np.ndarray, offsets: np.ndarray) -> float | None:
    """Return the scale_x_y for which offset = (sigmoid − ½) · scale_x_y + ½, if there is one."""
    centred = sigmoid(logits).astype(np.float64) - 0.5
    least_squares = (centred * (offsets - 0.5)).sum() / (centred**2).sum()
    scale = _rounded(least_squares)
    matches = np.allclose(centred * scale + 0.5, offsets, rtol=0, atol=_CENTRE_SLACK)
    return scale if matches and scale > 0 else None


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
