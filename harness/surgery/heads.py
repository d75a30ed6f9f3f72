"""The layers that hold a model's classes, and how their filters are rebuilt."""

from dataclasses import dataclass, field

import numpy as np
from torch import nn

from harness.errors import BadInput
from harness.surgery import rules
from harness.surgery.editing import replace_tensor, to_array

# The attribute that counts each kind's outputs. An embedding has a row for each class.
_WIDTHS = ("out_channels", "out_features", "num_embeddings")


@dataclass
class Head:
    """Its filters are anchors × (box_entries + classes × per_class)."""

    path: str
    anchors: int = 1
    box_entries: int = 0
    per_class: int = 1
    is_quiet: bool = False  # it scores a detector's boxes, so a new class starts with none
    # The keys of later tensors with a value for each filter, as in a batch norm, and their roles.
    followers: dict[str, str] = field(default_factory=dict)


@dataclass
class Heads:
    classes: int
    layers: list[Head]  # none for a backbone
    is_detector: bool = False
    has_background: bool = False  # class 0 is where a softmax puts all that is no object

    @property
    def paths(self) -> list[str]:
        return [head.path for head in self.layers]


def width_of(layer: nn.Module) -> int:
    """The number of its outputs. 0 for a kind of layer that cannot be a head."""
    has_kernel = hasattr(layer, "weight")
    return next((getattr(layer, n) for n in _WIDTHS if has_kernel and hasattr(layer, n)), 0)


def rebuild(module: nn.Module, head: Head, old: int, plan: list[int], seed: int) -> None:
    """Kept classes keep their filters. The whole layer is trainable afterwards."""
    layer = module.get_submodule(head.path)
    if getattr(layer, "groups", 1) > 1:
        raise BadInput(f"{head.path}: a grouped last layer cannot change its classes.")
    each = range(head.per_class)
    entries = [i * head.per_class + k if i >= 0 else -1 for i in plan for k in each]
    rows = rules.head_rows(entries, old * head.per_class, head.anchors, head.box_entries)

    def pick(owner: nn.Module, name: str, role: str, axis: int) -> None:
        array = np.moveaxis(to_array(getattr(owner, name)), axis, 0)
        picked = rules.pick_rows(role, array, rows, head.is_quiet, seed)
        replace_tensor(owner, name, np.moveaxis(picked, 0, axis), trainable=True)

    pick(layer, "weight", "kernel", axis=1 if getattr(layer, "transposed", False) else 0)
    if getattr(layer, "bias", None) is not None:
        pick(layer, "bias", "bias", axis=0)
    for name in _WIDTHS:
        if hasattr(layer, name):
            setattr(layer, name, len(rows))
    for key, role in head.followers.items():
        path, _, name = key.rpartition(".")
        owner = module.get_submodule(path)
        pick(owner, name, role, axis=int(np.argmax(getattr(owner, name).shape)))
        if hasattr(owner, "num_features"):
            vars(owner)["num_features"] = len(rows)
