"""One layer of a network: what it reads, what it outputs and what it stores."""

import math
from dataclasses import dataclass, field
from typing import Any

from harness.errors import BadInput
from harness.formats.cfg import Section

Shape = tuple[int, int, int]  # channels, height, width
IMAGE = -1  # the source of layer 0


@dataclass
class Layer:
    index: int
    kind: str
    section: Section
    file: str
    options: dict[str, Any]  # every key that affects inference, typed, with defaults filled in
    sources: tuple[int, ...] = ()
    inputs: tuple[Shape, ...] = ()
    shape: Shape = (0, 0, 0)
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)  # in file order
    start: int = 0  # floats stored before this layer's

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def __str__(self) -> str:
        return f"layer {self.index} [{self.kind}]"

    @property
    def floats(self) -> int:
        return sum(math.prod(shape) for shape in self.arrays.values())

    @property
    def is_head(self) -> bool:
        return self.kind in ("yolo", "Gaussian_yolo", "region", "detection")

    def line(self, key: str = "") -> int:
        return self.section.lines.get(key, self.section.line)

    def place(self, key: str = "") -> str:
        return f"{self.file}, line {self.line(key)}, {self}"

    def require(self, condition: object, key: str, message: str) -> None:
        if not condition:
            raise BadInput(f"{self.place(key)}: {message}")


def dims(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "a scalar"
