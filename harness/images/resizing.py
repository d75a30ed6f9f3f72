"""Resize height × width × channels arrays as the engines do, down to their rounding.

OpenCV's two methods mirror imgproc/src/resize.cpp, since we cannot require its wheel.
"""

import numpy as np

Size = tuple[int, int]  # width, height
_ROWS = 0  # axes
_COLUMNS = 1
_FIXED_ONE = 1 << 11  # INTER_RESIZE_COEF_SCALE: the weight 1 for 8-bit pixels
_SLIVER = 1e-3  # of a pixel. computeResizeAreaTab leaves out any less than this


def corner_to_corner(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Mirrors image.c:resize_image: bilinear, from the first pixel's centre to the last one's."""
    resized = pixels
    for axis, length in enumerate(reversed(size)):
        last = pixels.shape[axis] - 1
        positions = np.linspace(0, last, length)
        before = positions.astype(int)
        after = np.minimum(before + 1, last)
        share = _along(axis, (positions - before).astype(np.float32))
        resized = resized.take(before, axis) * (1 - share) + resized.take(after, axis) * share
    return resized.round().astype(np.uint8) if pixels.dtype == np.uint8 else resized


def bilinear(pixels: np.ndarray, size: Size) -> np.ndarray:
    """OpenCV's INTER_LINEAR, which lines up the outer edges."""
    return _interpolated(pixels, size, by_area=False)


def averaged(pixels: np.ndarray, size: Size) -> np.ndarray:
    """OpenCV's INTER_AREA: each new pixel is the mean of what it covers."""
    width, height = size
    old_height, old_width, channels = pixels.shape
    if width > old_width or height > old_height:
        return _interpolated(pixels, size, by_area=True)
    if old_width % width or old_height % height:
        narrowed = _area_means(pixels, _COLUMNS, width)
        means = _area_means(narrowed, _ROWS, height)
    else:
        block_height = old_height // height
        block_width = old_width // width
        blocks = pixels.reshape(height, block_height, width, block_width, channels)
        sums = blocks.sum(1, np.float64).sum(2).astype(np.float32)
        if block_height == block_width == 2 and pixels.dtype == np.uint8 and channels != 2:
            return ((sums + 2) // 4).astype(np.uint8)  # its vector code rounds halves up
        means = sums * np.float32(1 / (block_height * block_width))
    return means.round().astype(np.uint8) if pixels.dtype == np.uint8 else means


def _along(axis: int, weights: np.ndarray) -> np.ndarray:
    """Reshape one weight for each row, or each column, so that it broadcasts against pixels."""
    return weights.reshape(-1, *[1] * (2 - axis))


def _area_means(pixels: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Shrink one axis to `length`. Each old pixel counts by how much of it a new one covers."""
    old_length = pixels.shape[axis]
    step = 1 / (length / old_length)  # in two divisions, to round as OpenCV does
    starts = np.arange(length) * step
    ends = np.minimum(starts + step, old_length)
    means = np.float32(0)
    for offset in range(int(step) + 2):
        index = starts.astype(int) + offset
        covered = np.minimum(index + 1, ends) - np.maximum(index, starts)
        weights = np.where(covered > _SLIVER, covered / (ends - starts), 0).astype(np.float32)
        means = means + pixels.take(index, axis, mode="clip") * _along(axis, weights)
    return np.asarray(means)


def _interpolated(pixels: np.ndarray, size: Size, by_area: bool) -> np.ndarray:
    """Blend each new pixel from four old ones, first across and then down.

    Bytes are blended in fixed point, as OpenCV does. `by_area` takes INTER_AREA's weights for
    enlarging.
    """
    left, across = _neighbours(pixels.shape[_COLUMNS], size[0], by_area)
    across[(left < 0) | (left >= pixels.shape[_COLUMNS] - 1)] = 0
    top, down = _neighbours(pixels.shape[_ROWS], size[1], by_area)
    is_fixed_point = pixels.dtype == np.uint8

    def weighted(values: np.ndarray, axis: int, weights: np.ndarray) -> np.ndarray:
        if is_fixed_point:
            weights = (weights * _FIXED_ONE).round().astype(np.int32)
        return values * _along(axis, weights)

    def blended_rows(index: np.ndarray) -> np.ndarray:
        rows = pixels.take(index, _ROWS, mode="clip")
        before = weighted(rows.take(left, _COLUMNS, mode="clip"), _COLUMNS, 1 - across)
        return before + weighted(rows.take(left + 1, _COLUMNS, mode="clip"), _COLUMNS, across)

    upper = blended_rows(top)
    lower = blended_rows(top + 1)
    if not is_fixed_point:
        return weighted(upper, _ROWS, 1 - down) + weighted(lower, _ROWS, down)
    # VResizeLinear drops the 22 bits of the two weights in three steps.
    upper = weighted(upper >> 4, _ROWS, 1 - down) >> 16
    lower = weighted(lower >> 4, _ROWS, down) >> 16
    return ((upper + lower + 2) >> 2).astype(np.uint8)


def _neighbours(old_length: int, length: int, by_area: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each new pixel, the old one before it and the share of the one after that."""
    zoom = length / old_length
    new = np.arange(length)
    if by_area:
        before = np.floor(new * (1 / zoom))
        share = (new + 1 - (before + 1) * zoom).astype(np.float32).clip(0) % 1
    else:
        positions = ((new + 0.5) * (1 / zoom) - 0.5).astype(np.float32)
        before = np.floor(positions)
        share = positions - before
    return before.astype(int), share
