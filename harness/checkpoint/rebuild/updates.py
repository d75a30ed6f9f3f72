"""Bring a module that older code pickled up to what today's code expects, as its loaders do."""

import inspect

import torch
from torch import nn

from harness.torch_private import drop_buffer

# Attributes that torch added after such models were saved, with the value that changes nothing.
_ADDED_SINCE: dict[type[nn.Module], dict[str, object]] = {
    nn.Upsample: {"recompute_scale_factor": None},
    nn.Hardswish: {"inplace": False},
    nn.GELU: {"approximate": "none"},
    nn.AvgPool2d: {"divisor_override": None},
}


def update(module: nn.Module) -> None:
    """Add the attributes that the module lacks, and clear the caches that it was saved with."""
    state = vars(module)
    for kind, defaults in _ADDED_SINCE.items():
        if isinstance(module, kind):
            state.update(defaults | state)
    is_anchor_head = hasattr(type(module), "_make_grid") and isinstance(state.get("grid"), list)
    if is_anchor_head:
        _update_anchor_head(module)
    if {"shape", "anchors", "strides"} <= state.keys():
        # Ultralytics' head keeps the last image's cell centres, which saving rounded to half.
        state["shape"] = None
    if type(module).__name__ == "AAttn" and "all_head_dim" not in state:
        # Ultralytics' area attention does this in its `__setstate__`, which we do not call.
        state["all_head_dim"] = state["head_dim"] * state["num_heads"]


def _update_anchor_head(head: nn.Module) -> None:
    """Make the head of YOLOv5, or of a relative, compute its grids anew."""
    state = vars(head)
    state.setdefault("inplace", True)
    # A saved grid is reused at its own size, though newer code expects it shifted by half a cell.
    state["grid"] = [torch.zeros(1) for _ in state["grid"]]
    # From v6.0 the head's number goes in, and its anchors come out with the grid.
    if "i" in inspect.signature(type(head)._make_grid).parameters:  # type: ignore[attr-defined]
        drop_buffer(head, "anchor_grid")
        state["anchor_grid"] = [torch.zeros(1) for _ in state["grid"]]
