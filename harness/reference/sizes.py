"""Tensor sizes that a trace can keep as constants."""

from torch import Tensor


def sizes_of(x: Tensor) -> tuple[int, ...]:
    """Return every size but the batch's. As plain numbers, they become constants of a trace."""
    return tuple(int(size) for size in x.shape[1:])
