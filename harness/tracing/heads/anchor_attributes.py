"""Find the anchors that a model keeps as attributes, and which head uses which of them.

A *holder* is a module with an `anchors` attribute. Code bases have a holder for each head, or one
for all heads, as YOLOv5's Detect is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from harness.tracing.heads.attributes import (
    Masks,
    anchor_attribute,
    as_small_array,
    consecutive_masks,
    declared_masks,
    mask_attribute,
    masks_are_within,
    masks_match_channels,
)
from harness.tracing.heads.grids import possible_entries, strides_of
from harness.tracing.heads.loaded import CfgHead, cfg_heads
from harness.tracing.recording.record import Trace, Value

_Holders = dict[str, nn.Module]  # by path


@dataclass
class DeclaredAnchors:
    """What the attributes say. They say neither their unit, nor as a rule their order."""

    name: str  # such as "model.24.anchors"
    table: np.ndarray  # one (width, height) a row
    masks: Masks | None  # each head's rows, taking the listing to follow the model's heads
    order_is_certain: bool = False  # each head has a module or a cfg section of its own
    beside_strides: bool = False  # a tensor beside a tensor of strides, as in YOLOv5
    is_in_cells: bool = False  # for certain
    cfg_heads: Sequence[CfgHead] = ()  # those of a module from `load`. The table is then in pixels


def declared_anchors(module: nn.Module, trace: Trace, heads: list[Value]) -> DeclaredAnchors | None:
    """Return the anchors that the model states for these heads, or None if it states none.

    They have masks only if the attributes give some that match the heads' channels.
    """
    if not possible_entries(heads):
        return None
    if sections := cfg_heads(module, heads):
        return _from_cfg(sections)
    holders = {path: part for path, part in module.named_modules() if anchor_attribute(part)}
    options = [_from_a_holder_per_head(holders, trace, heads)]
    for path, holder in holders.items():
        options.append(_from_one_holder(path, holder, module, trace, heads))
    for declared in options:
        if declared and _has_usable_masks(declared, heads):
            return declared
    return _pooled(holders, heads)


def may_be_shared(table: np.ndarray, heads: list[Value]) -> bool:
    """Whether what looks like one anchor for each head may be the same anchors for all."""
    if len(heads) < 2 or len(table) != len(heads):
        return False
    every_row = list(range(len(table)))
    return masks_match_channels([every_row] * len(heads), heads)


def _has_usable_masks(declared: DeclaredAnchors, heads: list[Value]) -> bool:
    masks = declared.masks
    if not masks:
        return False
    return masks_are_within(masks, declared.table) and masks_match_channels(masks, heads)


def _from_cfg(sections: list[CfgHead]) -> DeclaredAnchors:
    """Return the cfg's own table and masks, or a stack of the heads' anchors if tables differ."""
    layers = [section.layer for section in sections]
    if all(layer.kind == "yolo" and layer["anchors"] == layers[0]["anchors"] for layer in layers):
        table = np.reshape(layers[0]["anchors"], (-1, 2)).astype(float)
        masks = [list(layer["mask"]) for layer in layers]
    else:
        by_head = [section.decoding.anchors for section in sections]
        table = np.vstack(by_head)
        masks = consecutive_masks(by_head)
    return DeclaredAnchors("anchors", table, masks, order_is_certain=True, cfg_heads=sections)


def _from_a_holder_per_head(
    holders: _Holders, trace: Trace, heads: list[Value]
) -> DeclaredAnchors | None:
    """Read modules that each hold one head's anchors, or the whole table and one mask."""
    # A holder around other holders has the whole table, and belongs to no one head.
    paths = [path for path in holders if not any(_is_within(other, path) for other in holders)]
    if len(paths) != len(heads) or len(heads) < 2:
        return None
    stated = [as_small_array(getattr(holders[path], "stride", None)) for path in paths]
    strides = [float(stride.flat[0]) for stride in stated if stride is not None]
    order = _order_by_use(paths, trace, heads) or _order_by_stride(strides, trace, heads)
    by_head = [_own_anchors(holders[path]) for path in paths]
    if order:
        by_head = [by_head[position] for position in order]
    return DeclaredAnchors(
        _attribute_name(paths[0]),
        np.vstack(by_head),
        consecutive_masks(by_head),
        order_is_certain=bool(order),
    )


def _from_one_holder(
    path: str, holder: nn.Module, model: nn.Module, trace: Trace, heads: list[Value]
) -> DeclaredAnchors:
    """Read a module as if it held the anchors of all the heads."""
    name = _attribute_name(path)
    groups = anchor_attribute(holder)
    table = np.vstack(groups)
    masks = declared_masks(holder, heads) or declared_masks(model, heads)
    if not masks and len(groups) == len(heads) and not may_be_shared(table, heads):
        masks = consecutive_masks(groups)

    # YOLOv5 and its kin keep a tensor of strides too, which says whose each group is.
    strides = getattr(holder, "stride", None)
    if not (masks and isinstance(strides, Tensor) and isinstance(holder.anchors, Tensor)):
        return DeclaredAnchors(name, table, masks)
    order = _order_by_stride(strides.flatten().tolist(), trace, heads)
    if order is None:
        return DeclaredAnchors(name, table, masks)
    is_yolov5_detect = hasattr(holder, "nl") and hasattr(holder, "na")  # its layers and anchors
    is_too_small_for_pixels = bool(table.max() < float(strides.min()))
    return DeclaredAnchors(
        name,
        table,
        [masks[position] for position in order],
        beside_strides=True,
        is_in_cells=is_yolov5_detect or is_too_small_for_pixels,
    )


def _pooled(holders: _Holders, heads: list[Value]) -> DeclaredAnchors | None:
    """Return all the distinct anchors that any holder has, with no masks."""
    groups = [group for holder in holders.values() for group in anchor_attribute(holder)]
    pairs = list(dict.fromkeys(tuple(pair) for group in groups for pair in group))
    if len(pairs) < len(heads):
        return None
    first_path = next(iter(holders))
    return DeclaredAnchors(_attribute_name(first_path), np.array(pairs), masks=None)


def _attribute_name(path: str) -> str:
    return f"{path}.anchors".lstrip(".")


def _is_within(inner: str, outer: str) -> bool:
    """Whether the module at path `inner` is inside that at `outer`. The model's path is empty."""
    return inner != outer and (not outer or inner.startswith(f"{outer}."))


def _own_anchors(holder: nn.Module) -> np.ndarray:
    """Return the anchors of one head's holder: those that its one mask picks, or else all."""
    table = np.vstack(anchor_attribute(holder))
    masks = mask_attribute(holder)
    if masks and len(masks) == 1 and masks_are_within(masks, table):
        return table[masks[0]]
    return table


def _order_by_use(paths: list[str], trace: Trace, heads: list[Value]) -> list[int] | None:
    """Return, for each head, the position in `paths` of the module that computes or reads it."""
    order = []
    for head in heads:
        readers = [op.module for op in trace.ops if head in op.inputs]
        users = [head.op.module, *readers]
        for position, path in enumerate(paths):
            if any(user == path or _is_within(user, path) for user in users):
                order.append(position)
    return order if sorted(order) == list(range(len(heads))) else None


def _order_by_stride(strides: list[float], trace: Trace, heads: list[Value]) -> list[int] | None:
    """Return, for each head, the position of the nearest stride, unless two heads share one."""
    if len(strides) != len(heads):
        return None
    actual = strides_of(trace, heads)[:, 0]
    distances = np.abs(np.subtract.outer(actual, strides))
    order = distances.argmin(1).tolist()
    return order if len(set(order)) == len(heads) else None
