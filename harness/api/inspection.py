"""What `inspect` returns, and how that is printed."""

from dataclasses import dataclass, field

from harness.formats.layer import dims
from harness.formats.weights import FLOAT_BYTES, HEADER

_LAYER_COLUMNS = ("layer", "line", "kind", "output", "byte", "arrays")
_TENSOR_COLUMNS = ("key", "shape", "type", "layer")


@dataclass(frozen=True)
class LayerInfo:
    """One layer of a cfg.

    Attributes:
        index: Its number, as darknet counts from 0.
        line: The line of the cfg where its section starts.
        kind: Its section's name, such as convolutional.
        shape: Its output's channels, height and width.
        offset: The byte of the .weights file where its arrays start, or None if it has none.
        arrays: The shape of each array by its name, in the file's order.
    """

    index: int
    line: int
    kind: str
    shape: tuple[int, ...]
    offset: int | None
    arrays: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of a checkpoint or a module.

    Attributes:
        key: Its key in the state dict.
        shape: Its shape.
        dtype: Its type, such as float32.
        layer: The cfg's layer that it belongs to, or None if there is none.
    """

    key: str
    shape: tuple[int, ...]
    dtype: str
    layer: int | None


@dataclass(frozen=True)
class WeightsInfo:
    """The size and the header of a .weights file.

    Attributes:
        size: The file's size in bytes.
        header_size: The header's size in bytes, which darknet takes from the version.
        version: The header's major, minor and revision numbers.
        seen: The number of images that training has seen.
    """

    size: int
    header_size: int
    version: tuple[int, int, int]
    seen: int


@dataclass
class Inspection:
    """What a file or a module holds. Printing it gives the command's table.

    Attributes:
        kind: What was inspected: cfg, weights, checkpoint or module.
        cfg: The cfg that was inspected or given, if any.
        input_shape: That cfg's input channels, height and width. None for a checkpoint or module.
        floats: The number of weights that the cfg needs. None for a checkpoint or module.
        layers: The cfg's layers. Empty for a checkpoint or module.
        runs_on: The forks that run the cfg. Empty for a checkpoint or module.
        weights: The size and header, for a .weights file.
        tensors: The tensors, for a checkpoint or module.
        notes: Sentences for the user, such as why a fork is left out.
        problem: Why the file does not fit the cfg or cannot be used. None if all is well.
    """

    kind: str
    cfg: str | None = None
    input_shape: tuple[int, ...] | None = None
    floats: int | None = None
    layers: list[LayerInfo] = field(default_factory=list, repr=False)
    runs_on: list[str] = field(default_factory=list)
    weights: WeightsInfo | None = None
    tensors: list[TensorInfo] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list)
    problem: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The headings of the printed table."""
        return _TENSOR_COLUMNS if self.tensors else _LAYER_COLUMNS

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The cells of the printed table: `tensors` or `layers` as text."""
        return [*map(_tensor_row, self.tensors), *map(_layer_row, self.layers)]

    def __str__(self) -> str:
        rows = self.rows
        lines = _aligned([self.columns, *rows]) if rows else []
        if self.input_shape and self.floats is not None:
            header_size = self.weights.header_size if self.weights else len(HEADER)
            lines.append(
                f"{len(self.layers)} layers on {dims(self.input_shape)}, with {self.floats:,} "
                f"weights in {header_size + FLOAT_BYTES * self.floats:,} bytes."
            )
        lines += self.notes
        if self.weights:
            lines.append(_weights_line(self.weights))
        if self.problem:
            lines.append(self.problem)
        elif self.cfg and self.kind != "cfg":
            lines.append(f"It fits {self.cfg}.")
        return "\n".join(lines)


def _layer_row(layer: LayerInfo) -> tuple[str, ...]:
    offset = "" if layer.offset is None else f"{layer.offset:,}"
    arrays = ", ".join(f"{name} {dims(shape)}" for name, shape in layer.arrays.items())
    return str(layer.index), str(layer.line), layer.kind, dims(layer.shape), offset, arrays


def _tensor_row(tensor: TensorInfo) -> tuple[str, ...]:
    layer = "" if tensor.layer is None else str(tensor.layer)
    return tensor.key, dims(tensor.shape), tensor.dtype, layer


def _aligned(table: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _weights_line(weights: WeightsInfo) -> str:
    version = ".".join(map(str, weights.version))
    floats = (weights.size - weights.header_size) / FLOAT_BYTES  # a fraction if it is cut off
    return (
        f"{weights.size:,} bytes: a {weights.header_size}-byte header with version {version} and "
        f"seen={weights.seen}, then {floats:,.12g} floats."
    )
