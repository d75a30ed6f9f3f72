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
    """A layer that scores classes. It has anchors × (box_entries + classes × per_class) filters."""

    path: str
    anchors: int = 1
    box_entries: int = 0
    per_class: int = 1
    scores_boxes: bool = False  # as in a detector, where a new class must start with no boxes
    # The keys of later tensors with a value for each filter, as in a batch norm, and their roles.
    followers: dict[str, str] = field(default_factory=dict)


@dataclass
class Heads:
    """All the layers of a model that have to change with its classes."""

    classes: int
    layers: list[Head]  # none for a backbone
    is_detector: bool = False
    has_background: bool = False  # class 0 is where a softmax puts all that is no object

    @property
    def paths(self) -> list[str]:
        return [head.path for head in self.layers]


def width_of(layer: nn.Module) -> int:
    """Return the number of its outputs, or 0 for a kind of layer that cannot be a head."""
    if hasattr(layer, "weight"):
        for name in _WIDTHS:
            if hasattr(layer, name):
                return getattr(layer, name)
    return 0


def _plan_filters(head: Head, old: int, plan: list[int]) -> np.ndarray:
    """As `rules.plan_filters`, for a head that may have several filters for each class."""
    entries: list[int] = []
    for old_class in plan:
        if old_class == rules.NEW:
            entries += [rules.NEW] * head.per_class
        else:
            entries += range(old_class * head.per_class, (old_class + 1) * head.per_class)
    return rules.plan_filters(entries, old * head.per_class, head.anchors, head.box_entries)


def rebuild(module: nn.Module, head: Head, old: int, plan: list[int], seed: int) -> None:
    """Change a head from `old` classes to those of `plan`. All of it is trainable afterwards."""
    layer = module.get_submodule(head.path)
    if getattr(layer, "groups", 1) > 1:
        raise BadInput(f"{head.path}: a grouped last layer cannot change its classes.")
    filters = _plan_filters(head, old, plan)

    def pick(owner: nn.Module, name: str, role: str, axis: int) -> None:
        array = np.moveaxis(to_array(getattr(owner, name)), axis, 0)
        picked = rules.pick_filters(role, array, filters, head.scores_boxes, seed)
        replace_tensor(owner, name, np.moveaxis(picked, 0, axis), trainable=True)

    pick(layer, "weight", "kernel", axis=1 if getattr(layer, "transposed", False) else 0)
    if getattr(layer, "bias", None) is not None:
        pick(layer, "bias", "bias", axis=0)
    for name in _WIDTHS:
        if hasattr(layer, name):
            setattr(layer, name, len(filters))
    for key, role in head.followers.items():
        path, _, name = key.rpartition(".")
        owner = module.get_submodule(path)
        longest_axis = int(np.argmax(getattr(owner, name).shape))  # as in (1, filters, 1, 1)
        pick(owner, name, role, axis=longest_axis)
        if hasattr(owner, "num_features"):
            vars(owner)["num_features"] = len(filters)
