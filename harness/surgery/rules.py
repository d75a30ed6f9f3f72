"""What happens to the numbers. Modules and darknet files both go through these."""

from collections.abc import Sequence

import numpy as np

from harness.errors import BadInput, one_of

FILLS = ("zeros", "normal", "mean", "repeat")
NOISE = 0.001
QUIET = -10.0  # a new class's logit: a score of 0.00005
MAX_COUNT = 100_000  # of channels or classes


def refit_kernel(
    kernel: np.ndarray, count: int | None, fill: str, order: Sequence[int] | None, seed: int
) -> np.ndarray:
    """A first convolution's kernel for `count` input channels, after picking those in `order`."""
    old = kernel.shape[1]
    one_of("fill", fill, FILLS)
    if order is not None and not (order and all(0 <= i < old for i in order)):
        raise BadInput(f"Expected channel numbers below {old}, found {list(order)}.")
    kernel = kernel if order is None else kernel[:, list(order)]
    old = kernel.shape[1]
    count = old if count is None else count
    if not 0 < count <= MAX_COUNT:
        raise BadInput(f"Expected 1 to {MAX_COUNT:,} input channels, found {count}.")
    if count == 1:
        return kernel.sum(1, keepdims=True)
    if count <= old:
        return kernel[:, :count] * (old / count if fill == "repeat" else 1)
    if fill == "repeat":  # each channel's copies add up to the original
        sources = np.arange(count) % old
        return kernel[:, sources] / np.bincount(sources)[sources, None, None].astype(kernel.dtype)
    extra = np.zeros((len(kernel), count - old, *kernel.shape[2:]), kernel.dtype)
    if fill == "normal":
        extra += np.random.default_rng(seed).normal(0, NOISE, extra.shape)
    elif fill == "mean":
        extra += kernel.mean(1, keepdims=True)
    return np.concatenate([kernel, extra], 1)


def refit_statistic(
    values: Sequence[float], count: int, fill: str, order: Sequence[int] | None
) -> list[float]:
    """Each channel's mean or deviation, to go with the kernel that `refit_kernel` makes."""
    kept = list(values) if order is None else [values[i] for i in order]
    average = sum(kept) / len(kept)
    if count == 1:
        return [average]
    if fill == "repeat":
        return [kept[i % len(kept)] for i in range(count)]
    return kept[:count] + [average] * (count - len(kept))


def plan_classes(
    old: int, count: int | None, keep: Sequence[int] | None, detector: bool
) -> list[int]:
    """For each new class, the old one that it continues or -1.

    Without `keep`, a detector that grows keeps its classes, and anything else starts afresh.
    """
    if keep is None:
        keep = range(old) if count is None or count == old or (detector and count > old) else []
    count = len(keep) if count is None else count
    if not all(0 <= i < old for i in keep) or len(set(keep)) < len(keep):
        raise BadInput(
            f"Expected distinct classes from 0 to {old - 1} to keep, found {list(keep)}."
        )
    if not max(1, len(keep)) <= count <= MAX_COUNT:
        raise BadInput(f"Expected {max(1, len(keep))} to {MAX_COUNT:,} classes, found {count}.")
    return [*keep, *[-1] * (count - len(keep))]


def plan_names(plan: list[int], old: Sequence[str], new: Sequence[str] = ()) -> list[str]:
    fresh = iter(new)
    names = (next(fresh, "") if i < 0 else old[i] if old else "" for i in plan)
    return [name or f"class {number}" for number, name in enumerate(names)]


def head_rows(plan: list[int], old: int, anchors: int, fixed: int) -> np.ndarray:
    """For each new filter of a head, the old one or -1. `fixed` entries precede the classes."""
    one = np.array([*range(fixed), *(i + fixed if i >= 0 else -1 for i in plan)])
    return np.hstack([np.where(one < 0, -1, one + a * (fixed + old)) for a in range(anchors)])


def pick_rows(name: str, array: np.ndarray, rows: np.ndarray, quiet: bool, seed: int) -> np.ndarray:
    """One of a last layer's arrays, with old filters as they were and new ones ready to train."""
    result, new = array[rows.clip(0)].copy(), rows < 0
    if name == "kernel" and not quiet:
        result[new] = np.random.default_rng(seed).normal(0, 0.01, result[new].shape)
    else:
        start = {"bias": QUIET * quiet, "beta": QUIET * quiet, "gamma": 1, "variance": 1}
        result[new] = start.get(name, 0)
    return result
