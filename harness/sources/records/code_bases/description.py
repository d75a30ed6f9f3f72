"""How a code base is described: the keys that show it, and what it does whatever the cfg says."""

import re
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from typing import Self

# What most code bases took over from YOLOv3.
ONLY_LEAKY = frozenset({"leaky"})
YOLOV3_KINDS = frozenset({"maxpool", "upsample", "route", "shortcut"})
YOLOV3_MASKS = ((6, 7, 8), (3, 4, 5), (0, 1, 2))


class Padding(Enum):
    """How a cfg's convolution is padded. Darknet pads by size // 2 under pad=1."""

    AS_DARKNET = "as darknet does"
    CENTRED_IF_PAD = "by (size − 1) // 2 under `pad=1`"
    CENTRED = "by (size − 1) // 2, even under `pad=0`"


class LoneClass(Enum):
    """What becomes of the class output of a model with one class."""

    TRAINED = "trained"
    UNTRAINED = "not trained, yet used"  # darknet then computes the same scores
    IGNORED = "ignored"  # a box is scored by objectness alone


@dataclass(frozen=True)
class CfgReader:
    """How a code base builds its model from a cfg."""

    activations: frozenset[str]  # that it applies to a convolution. It takes others as linear.
    kinds: frozenset[str]  # of layers without weights that it computes as darknet does
    padding: Padding
    shortcut_activations: frozenset[str] = frozenset()
    centres_pools: bool = True  # by (size − 1) // 2, and with zeros at size 2 and stride 1
    takes_first_group: bool = False  # its only way to split a route's channels
    splits_after_joining: bool = False  # darknet splits each of a route's inputs


@dataclass(frozen=True)
class CodeBase:
    """One code base, over a period in which it behaved the same. The defaults are YOLOv3's."""

    name: str
    _: KW_ONLY
    period: str = ""

    # How it is recognised. The patterns are as `has_pattern` takes them.
    key_patterns: tuple[str, ...]  # each of these is in some key of the state dict
    absent_patterns: tuple[str, ...] = ()  # and none of these
    telltale_entry: str = ""  # at the top of its training checkpoints, and of no look-alike's

    # What its layers compute.
    eps: float = 1e-5  # of its batch norms
    reader: CfgReader | None = None  # None where it does not build its model from a cfg
    # Without a reader: each convolution's activation, by the first pattern that its key has.
    activations: dict[str, str] = field(default_factory=dict)
    declares_in_order: bool = False  # its state dict lists the modules as darknet's cfg does

    # How it makes boxes.
    v5: bool | None = False  # whether it decodes boxes as YOLOv5 does. None follows the cfg.
    scale: float | None = 1.0  # its scale_x_y. None follows the cfg.
    lone_class: LoneClass = LoneClass.TRAINED
    masks: tuple[tuple[int, ...], ...] = ()  # if they are fixed in its code, coarsest head first
    anchors: tuple[int, ...] = ()  # if they are fixed in its code
    anchors_in_cells: bool = False  # the unit of its buffer `anchors`
    anchor_free: bool = False  # only its own `forward` shows how it makes boxes

    # What it trains on.
    letterboxes: bool = False  # it always pads an image to a square, and never stretches it
    usual_size: int = 0  # the side of the images that its training script takes by default

    def __str__(self) -> str:
        return f"{self.name} ({self.period})" if self.period else self.name

    def with_activations(self, *activations: str) -> Self:
        """Return a later version, whose cfg reader knows these activations too."""
        assert self.reader
        known = self.reader.activations.union(activations)
        return replace(self, reader=replace(self.reader, activations=known))


def has_pattern(keys: str, pattern: str) -> bool:
    """Whether a regular expression matches in any of these keys, which are one to a line.

    The match may start after any dot, since a trainer may have added a prefix.
    """
    return bool(re.search(rf"(^|\.)({pattern})", keys, re.MULTILINE))
