"""One layer of a network: what it reads, what it outputs and what it stores."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from harness.errors import BadInput
from harness.formats.cfg import Section

Shape = tuple[int, int, int]  # channels, height, width
IMAGE = -1  # stands for the network's input where a layer's index is expected
COLOUR_CHANNELS = 3  # red, green and blue
BATCH_AXES = 4  # of a batch of images or of maps: batch, channels, height and width
KERNEL_AXES = 4  # of a convolution: filters, channels, height and width


def bgr_order(channels: int) -> list[int]:
    """Return the channels with red and blue swapped. Any others stay in place, as in BGRA."""
    colours = min(channels, COLOUR_CHANNELS)
    return [*reversed(range(colours)), *range(colours, channels)]


@dataclass
class Layer:
    """A section after [net]. `layer["stride"]` gives one of its options."""

    index: int
    kind: str
    section: Section
    file: str
    options: dict[str, Any]  # every key that affects inference, typed, with defaults filled in
    input_indices: tuple[int, ...] = ()  # of the layers that it reads
    inputs: tuple[Shape, ...] = ()  # their shapes
    shape: Shape = (0, 0, 0)  # of its output
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)  # in file order
    start: int = 0  # floats stored before this layer's

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def __str__(self) -> str:
        return f"layer {self.index} [{self.kind}]"

    @property
    def floats(self) -> int:
        """How many values it stores in a .weights file."""
        return sum(math.prod(shape) for shape in self.arrays.values())

    @property
    def is_head(self) -> bool:
        return self.kind in ("yolo", "Gaussian_yolo", "region", "detection")

    def with_options(self, **options: object) -> "Layer":
        """Return a copy with these options changed. Its shapes are not worked out again."""
        return replace(self, options=self.options | options)

    def line(self, key: str = "") -> int:
        """Return the line of `key` in the cfg, or the header's if the section lacks that key."""
        return self.section.lines.get(key, self.section.line)

    def place(self, key: str = "") -> str:
        """Return the file, line and layer, with which a message starts."""
        return f"{self.file}, line {self.line(key)}, {self}"

    def require(self, condition: object, key: str, message: str) -> None:
        """Raise BadInput with `message`, at the line of `key`, unless `condition` holds."""
        if not condition:
            raise BadInput(f"{self.place(key)}: {message}")


def dims(shape: tuple[int, ...]) -> str:
    """Return a shape as in "3×416×416"."""
    return "×".join(map(str, shape)) or "a scalar"
