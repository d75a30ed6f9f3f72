"""What happens to the numbers when channels or classes change, in modules and in darknet files.

A *plan* lists, for each class of the result, the old class that it continues or NEW.
"""

from collections.abc import Sequence

import numpy as np

from harness.errors import BadInput, one_of

FILLS = ("zeros", "normal", "mean", "repeat")
NEW = -1  # in place of an old class or filter
# Standard deviations, meant to be small beside trained weights.
_NEW_CHANNEL_DEVIATION = 0.001
_NEW_FILTER_DEVIATION = 0.01
_UNDETECTED_LOGIT = -10.0  # a score of 0.00005, so that a detector's new class gives no boxes
MAX_COUNT = 100_000  # of channels or classes. More is taken for a mistake.


def adapt_kernel(
    kernel: np.ndarray, count: int | None, fill: str, order: Sequence[int] | None, seed: int
) -> np.ndarray:
    """Return a first convolution's kernel for `count` channels, after picking those in `order`."""
    one_of("fill", fill, FILLS)
    if order is not None:
        kernel = _picked_channels(kernel, order)
    old = kernel.shape[1]
    if count is None:
        count = old
    if not 0 < count <= MAX_COUNT:
        raise BadInput(f"Expected 1 to {MAX_COUNT:,} input channels, found {count}.")
    if count == 1:
        return kernel.sum(1, keepdims=True)
    if count <= old:
        gain = old / count if fill == "repeat" else 1
        return kernel[:, :count] * gain
    if fill == "repeat":  # each channel's copies add up to the original
        originals = np.arange(count) % old
        copies = np.bincount(originals)[originals, None, None]
        return kernel[:, originals] / copies.astype(kernel.dtype)
    extra = np.zeros((len(kernel), count - old, *kernel.shape[2:]), kernel.dtype)
    if fill == "normal":
        extra += np.random.default_rng(seed).normal(0, _NEW_CHANNEL_DEVIATION, extra.shape)
    elif fill == "mean":
        extra += kernel.mean(1, keepdims=True)
    return np.concatenate([kernel, extra], 1)


def _picked_channels(kernel: np.ndarray, order: Sequence[int]) -> np.ndarray:
    count = kernel.shape[1]
    if not order or not all(0 <= channel < count for channel in order):
        raise BadInput(f"Expected channel numbers below {count}, found {list(order)}.")
    return kernel[:, list(order)]


def adapt_statistic(
    values: Sequence[float], count: int, fill: str, order: Sequence[int] | None
) -> list[float]:
    """Return each channel's mean or deviation, to go with the kernel of `adapt_kernel`."""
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
    """Return the plan for `count` classes, which starts with the old ones in `keep`.

    Without `keep`, all classes stay if their number does, or if a detector grows. Otherwise none.
    """
    if keep is None:
        keeps_all = count is None or count == old or (detector and count > old)
        keep = range(old) if keeps_all else []
    if count is None:
        count = len(keep)
    if not all(0 <= number < old for number in keep) or len(set(keep)) < len(keep):
        raise BadInput(
            f"Expected distinct classes from 0 to {old - 1} to keep, found {list(keep)}."
        )
    fewest = max(1, len(keep))
    if not fewest <= count <= MAX_COUNT:
        raise BadInput(f"Expected {fewest} to {MAX_COUNT:,} classes, found {count}.")
    return list(keep) + [NEW] * (count - len(keep))


def plan_names(plan: list[int], old: Sequence[str], new: Sequence[str] = ()) -> list[str]:
    """Return a name for each class: its old one, the next of `new`, or else "class 3"."""
    unused = iter(new)
    names = []
    for number, old_class in enumerate(plan):
        name = ""
        if old_class == NEW:
            name = next(unused, "")
        elif old:
            name = old[old_class]
        names.append(name or f"class {number}")
    return names


def plan_filters(plan: list[int], old: int, anchors: int, box_entries: int) -> np.ndarray:
    """Return, for each filter of the changed head, the old filter that it continues or NEW.

    Each anchor had `box_entries` filters, which all stay, and then `old` for its classes.
    """
    class_filters = [NEW if old_class == NEW else box_entries + old_class for old_class in plan]
    first_anchor = np.array([*range(box_entries), *class_filters])
    starts = np.arange(anchors) * (box_entries + old)
    return np.hstack([np.where(first_anchor == NEW, NEW, first_anchor + start) for start in starts])


def pick_filters(
    role: str, array: np.ndarray, filters: np.ndarray, scores_boxes: bool, seed: int
) -> np.ndarray:
    """Return one of a head's arrays, with old filters as they were and new ones ready to train.

    `role` is the array's name in `Params`, and `filters` is from `plan_filters`. If the head
    `scores_boxes`, a new class starts with a score near 0 everywhere.
    """
    result = array[filters.clip(0)].copy()
    is_new = filters == NEW
    if role == "kernel" and not scores_boxes:
        generator = np.random.default_rng(seed)
        result[is_new] = generator.normal(0, _NEW_FILTER_DEVIATION, result[is_new].shape)
    else:
        logit = _UNDETECTED_LOGIT if scores_boxes else -0.0  # the sign keeps files' bytes stable
        initial = {"bias": logit, "beta": logit, "gamma": 1, "variance": 1}
        result[is_new] = initial.get(role, 0)
    return result
