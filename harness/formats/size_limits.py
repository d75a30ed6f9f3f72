"""The comment by which `export` records that a layer holds only for some sizes of its input map."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.errors import BadInput
from harness.formats import cfg
from harness.formats.layer import Layer

ONE_SIZE = 0  # the step of a limit that allows no other size
# As in "# 3: pool; only for a map of 16x12 in steps of 2". Exported cfgs depend on these words.
_MARK = re.compile(r"\s*#.*; only for a map of (\d{1,9})x(\d{1,9})(?: in steps of (\d{1,9}))?")


class WrongSize(BadInput):
    """An exported layer is given a map for which it does not compute what the model does."""


@dataclass(frozen=True)
class SizeLimit:
    """The map that a layer was written for. Each side may differ by a multiple of `step`."""

    height: int
    width: int
    step: int = ONE_SIZE

    @property
    def mark(self) -> str:
        """What is added to the comment above the layer."""
        steps = f" in steps of {self.step}" if self.step else ""
        return f"; only for a map of {self.width}x{self.height}{steps}"

    def require_fit(self, layer: Layer, shape: Sequence[int]) -> None:
        """Refuse an input of this shape, which ends in height and width, unless the layer holds."""
        height, width = shape[-2:]
        changes = [height - self.height, width - self.width]
        if self.step:
            changes = [change % self.step for change in changes]
        if not any(changes):
            return
        others = f", give or take multiples of {self.step}" if self.step else ""
        raise WrongSize(
            f"{layer.place()}: expected the map of {self.width}×{self.height} that `export` wrote "
            f"this layer for{others}, found {width}×{height}. The network would no longer compute "
            "what the model does. Keep the width and height that it was exported with, or export "
            "the model again with the --size that you need."
        )


def read_size_limits(text: str, layers: list[Layer]) -> dict[int, SizeLimit]:
    """Return the limit of each layer that has one, also if layers were renumbered by hand."""
    lines = cfg.split_lines(text)
    limits = {}
    for layer in layers:
        if found := _MARK.match(lines[layer.section.line - 2]):
            width, height, step = map(int, found.groups(ONE_SIZE))
            limits[layer.index] = SizeLimit(height, width, step)
    return limits
