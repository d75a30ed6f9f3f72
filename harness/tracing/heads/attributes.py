"""The anchors and masks that a module keeps as attributes, in any of the usual spellings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.tracing.heads.grids import grids_of, possible_entries
from harness.tracing.heads.loaded import CfgHead, cfg_heads, cfg_scales
from harness.tracing.recording.model import whole_modules
from harness.tracing.recording.record import Trace, Value

MASK_NAMES = ("anchor_mask", "anchors_mask", "anchor_masks", "masks", "mask")
SCALE_NAMES = ("scale_x_y", "scale_xy")
_COUNT_NAMES = ("nc", "num_classes", "n_classes")
_MOST_NUMBERS = 512  # more than this is a box for every cell, as an SSD keeps

Masks = list[list[int]]


@dataclass
class Declared:
    """What the attributes say. They say neither their unit, nor as a rule their order."""

    name: str  # such as "model.24.anchors"
    table: np.ndarray  # one (width, height) a row
    masks: Masks | None  # each head's rows, taking the listing to follow the model's heads
    is_tied: bool = False  # each head has a module of its own, so the order is certain
    beside_strides: bool = False  # a tensor beside a tensor of strides, as in YOLOv5
    is_in_cells: bool = False  # for certain
    cfg_heads: Sequence[CfgHead] = ()  # those of a module from `load`. The table is then in pixels


def declared_anchors(module: nn.Module, trace: Trace, heads: list[Value]) -> Declared | None:
    """None unless some attribute fits the heads' channels."""
    if not possible_entries(heads):
        return None
    if stated := cfg_heads(module, heads):
        return _in_a_cfg(stated)
    holders = {
        name: part for name, part in module.named_modules() if _anchor_rows(part) is not None
    }
    found = [_on_each_head(holders, trace, heads)]
    found += [_on_one_module(name, part, module, trace, heads) for name, part in holders.items()]
    for declared in found:
        if declared and declared.masks and _pick_from(declared.table, declared.masks, heads):
            return declared
    return _pooled(holders, heads)


def _in_a_cfg(heads: list[CfgHead]) -> Declared:
    """With the cfg's own table and masks, unless each head has another table."""
    layers = [head.layer for head in heads]
    if all(layer.kind == "yolo" and layer["anchors"] == layers[0]["anchors"] for layer in layers):
        table = np.reshape(layers[0]["anchors"], (-1, 2)).astype(float)
        masks = [list(layer["mask"]) for layer in layers]
    else:
        by_head = [head.decoding.anchors for head in heads]
        table = np.vstack(by_head)
        masks = consecutive_masks(by_head)
    return Declared("anchors", table, masks, is_tied=True, cfg_heads=heads)


def _pooled(holders: dict[str, nn.Module], heads: list[Value]) -> Declared | None:
    """All the anchors that any module has, with no word on which head uses which."""
    groups = [group for part in holders.values() for group in _anchor_rows(part) or []]
    pairs = list(dict.fromkeys(tuple(pair) for group in groups for pair in group))
    if len(pairs) < len(heads):
        return None
    return Declared(_label(next(iter(holders))), np.array(pairs), None)


def _label(module_name: str) -> str:
    return f"{module_name}.anchors".lstrip(".")


def declared_masks(module: nn.Module, heads: list[Value]) -> Masks | None:
    """A mask for each head, from the first module that lists them all."""
    for part in module.modules():
        masks = _masks(part)
        if masks and len(masks) == len(heads) and fit_channels(masks, heads):
            return masks
    return None


def declared_scales(module: nn.Module) -> list[float]:
    """Each value of `scale_x_y` that any module has."""
    found = [_numbers(getattr(part, n, None)) for part in module.modules() for n in SCALE_NAMES]
    found += [_numbers(scale) for scale in cfg_scales(module)]
    return sorted({float(v) for values in found if values is not None for v in values.flat})


def declared_classes(module: nn.Module) -> list[int]:
    """Each number of classes that the model as a whole states."""
    found = [getattr(part, name, None) for part in whole_modules(module) for name in _COUNT_NAMES]
    return [count for count in found if type(count) is int]


def fit_channels(masks: Masks, heads: list[Value]) -> bool:
    counts = [len(mask) for mask in masks]
    return any(
        counts == [grid.anchors for grid in grids_of(heads, entries)]
        for entries in possible_entries(heads)
    )


def strides_of(trace: Trace, heads: list[Value]) -> np.ndarray:
    """The width and the height of each head's cells, in pixels."""
    grids = [head.shape[:1:-1] for head in heads]
    return np.divide(trace.image.shape[:1:-1], grids)


def _pick_from(table: np.ndarray, masks: Masks, heads: list[Value]) -> bool:
    return max(map(max, masks)) < len(table) and fit_channels(masks, heads)


def may_be_shared(table: np.ndarray, heads: list[Value]) -> bool:
    """Whether what looks like one anchor for each head may be the same anchors for all."""
    everything = list(range(len(table)))
    return len(table) == len(heads) > 1 and fit_channels([everything] * len(heads), heads)


def _on_one_module(
    name: str, part: nn.Module, root: nn.Module, trace: Trace, heads: list[Value]
) -> Declared:
    groups = _anchor_rows(part) or []
    declared = Declared(_label(name), np.vstack(groups), None)
    if masks := declared_masks(part, heads) or declared_masks(root, heads):
        declared.masks = masks
    elif len(groups) == len(heads) and not may_be_shared(declared.table, heads):
        declared.masks = consecutive_masks(groups)
    stride = getattr(part, "stride", None)
    if declared.masks and isinstance(stride, Tensor) and isinstance(part.anchors, Tensor):
        order = _order_by_stride(stride.flatten().tolist(), trace, heads)
        if order is not None:
            declared.masks = [declared.masks[position] for position in order]
            declared.beside_strides = True
            is_yolov5s = hasattr(part, "nl") and hasattr(part, "na")  # as its Detect counts them
            too_small_for_pixels = declared.table.max() < float(stride.min())
            declared.is_in_cells = is_yolov5s or bool(too_small_for_pixels)
    return declared


def _on_each_head(
    holders: dict[str, nn.Module], trace: Trace, heads: list[Value]
) -> Declared | None:
    """From modules that each hold one head's anchors, or the whole table and one mask."""
    groups = {name: _own_anchors(part) for name, part in holders.items()}
    # A module around the others holds the whole table.
    names = [name for name in holders if not any(_is_within(other, name) for other in holders)]
    if len(names) != len(heads) or len(heads) < 2:
        return None
    stated = [_numbers(getattr(holders[name], "stride", None)) for name in names]
    strides = [float(stride.flat[0]) for stride in stated if stride is not None]
    order = _order_by_use(names, trace, heads) or _order_by_stride(strides, trace, heads)
    chosen = [groups[names[position]] for position in order or range(len(names))]
    masks = consecutive_masks(chosen)
    return Declared(_label(names[0]), np.vstack(chosen), masks, is_tied=bool(order))


def _is_within(inner: str, outer: str) -> bool:
    return inner != outer and (not outer or inner.startswith(f"{outer}."))


def _own_anchors(part: nn.Module) -> np.ndarray:
    table = np.vstack(_anchor_rows(part) or [])
    masks = _masks(part)
    if masks and len(masks) == 1 and max(masks[0]) < len(table):
        return table[masks[0]]
    return table


def _order_by_use(names: list[str], trace: Trace, heads: list[Value]) -> list[int] | None:
    """For each head, the module that computes it or reads it."""
    order = []
    for head in heads:
        users = [head.op.module, *(op.module for op in trace.ops if head in op.inputs)]
        order += [
            position
            for position, name in enumerate(names)
            if any(user == name or _is_within(user, name) for user in users)
        ]
    return order if sorted(order) == list(range(len(heads))) else None


def _order_by_stride(strides: list[float], trace: Trace, heads: list[Value]) -> list[int] | None:
    """For each head, the position of its stride."""
    if len(strides) != len(heads):
        return None
    actual = strides_of(trace, heads)[:, 0]
    order = np.abs(np.subtract.outer(actual, strides)).argmin(1).tolist()
    return order if len(set(order)) == len(heads) else None


def consecutive_masks(groups: list[np.ndarray]) -> Masks:
    """Each group's rows in a table that stacks them."""
    stops = np.cumsum([len(group) for group in groups])
    return [list(range(stop - len(group), stop)) for group, stop in zip(groups, stops, strict=True)]


def _anchor_rows(part: nn.Module) -> list[np.ndarray] | None:
    """The pairs in its `anchors`: a group for each item of a nested list, or one of them all."""
    groups = _groups(getattr(part, "anchors", None))
    if not groups or any(group.size % 2 or group.min() <= 0 for group in groups):
        return None
    return [group.reshape(-1, 2) for group in groups]


def _masks(part: nn.Module) -> Masks | None:
    for name in MASK_NAMES:
        value = getattr(part, name, None)
        is_switch = isinstance(value, int | float)
        is_weights = isinstance(value, Tensor) and (
            value.is_floating_point() or value.dtype == torch.bool
        )
        groups = None if is_switch or is_weights else _groups(value)
        if groups and all(_are_indices(group) for group in groups):
            return [group.astype(int).tolist() for group in groups]
    return None


def _are_indices(values: np.ndarray) -> bool:
    is_list = values.ndim == 1 and len(np.unique(values)) == len(values)
    return is_list and bool((values >= 0).all()) and not (values % 1).any()


def _groups(value: Any) -> list[np.ndarray] | None:
    """The items of a nested list, which may differ in length. A flat list is one group."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if (whole := _numbers(value)) is not None:
        return list(whole) if whole.ndim > 1 else [whole.ravel()]
    if not isinstance(value, list | tuple | nn.ParameterList):
        return None
    items = [_numbers(item) for item in value]
    groups = [item for item in items if item is not None]
    return groups if len(groups) == len(items) else None


def _numbers(value: Any) -> np.ndarray | None:
    """None for anything but a small, regular array of finite numbers."""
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
