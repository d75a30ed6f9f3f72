"""A detector's raw heads, and how the model turns them into boxes."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from harness.formats.decoding import Decoding
from harness.formats.layer import Shape
from harness.reference.boxes import Candidates, cells
from harness.tracing.model import Model
from harness.tracing.record import Op, Trace, Value, ancestry, run

KERNELS = ("convolution", "addmm", "mm")
_SCALINGS = ("native_batch_norm", "add", "mul")
_SIGMOID_1 = 1 / (1 + math.exp(-1))


def raw_heads(trace: Trace) -> list[Value]:
    """The last convolutions, with any scaling such as an implicit layer, in the output's order."""
    ends = trace.outputs or trace.ops[-1].inputs  # its own suppression may have left no box
    values = list(ancestry(ends))
    kernels = [value for value in values if value.op.name in KERNELS]
    inner = set(ancestry([source for value in kernels for source in value.op.inputs]))
    readers = Counter(source for op in {value.op for value in values} for source in op.inputs)
    readers.update(ends)
    after = {v.op.inputs[0]: v for v in values if v.op.name in _SCALINGS and len(v.op.inputs) == 1}
    heads = []
    for value in sorted(set(kernels) - inner, key=lambda value: value.op.number):
        while readers[value] == 1 and value in after and after[value].shape == value.shape:
            value = after[value]
        heads.append(value)
    parts = [set(ancestry([end])) for end in ends]
    return sorted(heads, key=lambda head: [head in part for part in parts].index(True))


@dataclass
class Decoder:
    """What a model that decodes its own boxes returns: rows of box, objectness and classes."""

    positions: list[int]  # which of its outputs
    entries: int
    corners: bool = False  # x1, y1, x2, y2 instead of centre and size
    unit: tuple[int, int] = (1, 1)
    multiplied: bool = False  # the class scores already include the objectness
    ignores_class: bool = False
    heads: list[Decoding] | None = None  # None where no [yolo] section decodes like it

    def rows(self, outputs: list[Tensor]) -> np.ndarray:
        rows = np.vstack(
            [outputs[i].reshape(-1, self.entries).double().numpy() for i in self.positions]
        )
        if self.corners:
            rows[:, :4] = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])
        rows[:, :4] /= self.unit * 2
        return rows

    def candidates(self, outputs: list[Tensor]) -> Candidates:
        rows = self.rows(outputs)
        return Candidates(rows[:, :4], rows[:, 5:] * (1 if self.multiplied else rows[:, 4:5]))


def find_decoder(model: Model, trace: Trace, heads: list[Value]) -> Decoder | None:
    """Put known numbers in the heads' place and read the anchors and formulas off the result."""
    image: Shape = trace.image.shape[1:]  # type: ignore[assignment]
    if not heads or any(len(head.shape) != 4 for head in heads):
        return None
    total = sum(math.prod(head.shape) for head in heads)
    decoded = [(i, y) for i, y in enumerate(trace.outputs) if y not in heads and y.shape]
    groups = [[item] for item in decoded]
    groups += [
        [item for item in decoded if item[1].shape[-1] == y.shape[-1]] for _, y in decoded[:1]
    ]
    for group in groups:
        entries = group[0][1].shape[-1]
        whole = sum(math.prod(y.shape) for _, y in group) == total
        if whole and entries > 5 and all(head.shape[1] % entries == 0 for head in heads):
            decoder = Decoder([i for i, _ in group], entries)
            return decoder if _fit(decoder, model, image, heads) else None
    return None


def _fit(decoder: Decoder, model: Model, image: Shape, heads: list[Value]) -> bool:
    grids = [(head.shape[1] // decoder.entries, *head.shape[2:]) for head in heads]
    sizes = [math.prod(grid) for grid in grids]
    # Every cell gets its own objectness, which tells where its row ends up.
    logits = torch.linspace(-2, 2, sum(sizes))
    marks = dict(zip((head.op.number for head in heads), logits.split(sizes), strict=True))

    def probe(box: float) -> list[Tensor]:
        def plant(op: Op, results: list[Tensor]) -> None:
            if op.number in marks:
                y = results[0][0].unflatten(0, (-1, decoder.entries))
                y[:, :4], y[:, 4], y[:, 5:] = box, marks[op.number].view_as(y[:, 4]), -1

        return run(model, torch.zeros(1, *image), plant, dry=True)

    def ordered(outputs: list[Tensor]) -> np.ndarray:
        rows = decoder.rows(outputs)
        return rows[np.argsort(rows[:, 4])]

    zero = probe(0)
    rows, first = ordered(zero), math.prod(grids[0][1:])
    if not np.allclose(rows[:, 4], logits.sigmoid(), atol=1e-5):
        return False
    decoder.corners = not np.allclose(rows[:first, 2:4], rows[0, 2:4], 1e-3)
    decoder.unit = (image[2], image[1]) if ordered(zero)[:, :2].max() > 2 else (1, 1)
    at_zero, at_one = ordered(zero), ordered(probe(1))
    objectness, scores = at_zero[:, 4], at_zero[:, 5]
    decoder.multiplied = np.allclose(scores / objectness, scores[0] / objectness[0], 1e-4)
    chance = scores[0] / objectness[0] if decoder.multiplied else scores[0]
    decoder.ignores_class = decoder.entries == 6 and abs(chance - 1) < 1e-4
    exact, found = decoder.ignores_class or abs(chance - (1 - _SIGMOID_1)) < 1e-4, []
    stops = np.cumsum(sizes)[:-1]
    for (n, h, w), *pair in zip(
        grids, np.split(at_zero, stops), np.split(at_one, stops), strict=True
    ):
        before, after = (part.reshape(n, h, w, -1) for part in pair)
        if not np.allclose(before[..., :2] * (w, h), cells(h, w) + 0.5, atol=1e-2):
            return False
        scales = (after - before)[..., :2] * (w, h) / (_SIGMOID_1 - 0.5)
        growth, scale = after[..., 2:4] / before[..., 2:4], round(float(scales.mean()), 4)
        v5 = np.allclose(growth, 4 * _SIGMOID_1**2, 1e-3)
        exact = (
            exact and np.allclose(scales, scale, 1e-2) and (v5 or np.allclose(growth, math.e, 1e-3))
        )
        found.append(Decoding(before[..., 2:4].mean((1, 2)) * image[:0:-1], scale, bool(v5)))
    decoder.heads = found if exact else None
    return True


def declared_anchors(module: nn.Module, count: int) -> list[np.ndarray] | None:
    """Each head's anchors in pixels, from an `anchors` attribute that lists them by head."""
    for part in module.modules():
        try:
            table = [np.asarray(row, float).reshape(-1, 2) for row in part.anchors]  # type: ignore[union-attr]
            stride = np.broadcast_to(np.asarray(getattr(part, "stride", 1), float), len(table))
        except (AttributeError, TypeError, ValueError, RuntimeError):
            continue
        # YOLOv5 keeps a tensor in cells, beside the strides.
        unit = stride if isinstance(part.anchors, Tensor) else np.ones(len(table))
        if len(table) == count and all(len(row) > 1 for row in table):
            return [row * factor for row, factor in zip(table, unit, strict=True)]
    return None
