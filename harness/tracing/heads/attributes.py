"""Read the numbers that a module keeps as attributes, under any of the usual names and types."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.tracing.heads.grids import grids_of, possible_entries
from harness.tracing.heads.loaded import cfg_scales
from harness.tracing.recording.model import whole_modules
from harness.tracing.recording.record import Value

MASK_NAMES = ("anchor_mask", "anchors_mask", "anchor_masks", "masks", "mask")
SCALE_NAMES = ("scale_x_y", "scale_xy")
_COUNT_NAMES = ("nc", "num_classes", "n_classes")
_MOST_NUMBERS = 512  # more than this is a box for every cell, as an SSD keeps

Masks = list[list[int]]  # for each head, the rows that it uses in a table of anchors


def declared_masks(module: nn.Module, heads: list[Value]) -> Masks | None:
    """Return a mask for each head, from the first module that lists them all."""
    for part in module.modules():
        masks = mask_attribute(part)
        if masks and len(masks) == len(heads) and masks_match_channels(masks, heads):
            return masks
    return None


def declared_scales(module: nn.Module) -> list[float]:
    """Return each value of scale_x_y that any module has, as an attribute or in its cfg."""
    stated = [getattr(part, name, None) for part in module.modules() for name in SCALE_NAMES]
    scales: set[float] = set()
    for value in [*stated, *cfg_scales(module)]:
        numbers = as_small_array(value)
        if numbers is not None:
            scales.update(map(float, numbers.flat))
    return sorted(scales)


def declared_classes(module: nn.Module) -> list[int]:
    """Return each number of classes that the model as a whole states."""
    found = [getattr(part, name, None) for part in whole_modules(module) for name in _COUNT_NAMES]
    return [count for count in found if type(count) is int]


def masks_match_channels(masks: Masks, heads: list[Value]) -> bool:
    """Whether some number of classes gives each head as many anchors as its mask has."""
    counts = [len(mask) for mask in masks]
    return any(
        counts == [grid.anchors for grid in grids_of(heads, entries)]
        for entries in possible_entries(heads)
    )


def masks_are_within(masks: Masks, table: np.ndarray) -> bool:
    """Whether the table has every row that the masks pick."""
    return all(max(mask) < len(table) for mask in masks)


def consecutive_masks(groups: list[np.ndarray]) -> Masks:
    """Return each group's rows in a table that stacks the groups."""
    stops = np.cumsum([len(group) for group in groups])
    return [list(range(stop - len(group), stop)) for group, stop in zip(groups, stops, strict=True)]


def anchor_attribute(part: nn.Module) -> list[np.ndarray]:
    """Return the (width, height) pairs in this module's own `anchors`, if it has any.

    A nested list gives a group for each of its items, and a flat list gives one group.
    """
    groups = _as_groups(getattr(part, "anchors", None))
    if any(group.size % 2 or group.min() <= 0 for group in groups):
        return []
    return [group.reshape(-1, 2) for group in groups]


def mask_attribute(part: nn.Module) -> Masks | None:
    """Return the masks in this module's own attributes. Other things go by those names too."""
    for name in MASK_NAMES:
        value = getattr(part, name, None)
        is_switch = isinstance(value, int | float)
        is_weights = isinstance(value, Tensor) and (
            value.is_floating_point() or value.dtype == torch.bool
        )
        if is_switch or is_weights:
            continue
        groups = _as_groups(value)
        if groups and all(map(_are_indices, groups)):
            return [group.astype(int).tolist() for group in groups]
    return None


def _are_indices(values: np.ndarray) -> bool:
    """Whether it is a flat list of distinct whole numbers from 0."""
    are_distinct = values.ndim == 1 and len(np.unique(values)) == len(values)
    return are_distinct and bool((values >= 0).all()) and not (values % 1).any()


def _as_groups(value: Any) -> list[np.ndarray]:
    """Return the items of a nested list or a dict of numbers, which may differ in length.

    A flat list is one group. Anything else gives no groups.
    """
    if isinstance(value, Mapping):
        value = list(value.values())
    regular = as_small_array(value)
    if regular is not None:
        return list(regular) if regular.ndim > 1 else [regular.ravel()]
    if not isinstance(value, list | tuple | nn.ParameterList):
        return []
    items = [as_small_array(item) for item in value]
    groups = [item for item in items if item is not None]
    return groups if len(groups) == len(items) else []


def as_small_array(value: Any) -> np.ndarray | None:
    """Return the value as an array, or None unless it is a few finite numbers in even rows."""
    if isinstance(value, Tensor):
        if value.numel() > _MOST_NUMBERS:
            return None
        value = value.detach().to("cpu", torch.float64).numpy()
    if not isinstance(value, list | tuple | range | np.ndarray | int | float):
        return None
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if 0 < array.size <= _MOST_NUMBERS and np.isfinite(array).all() else None
