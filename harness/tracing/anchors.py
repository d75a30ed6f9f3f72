"""Where an export's anchors come from: the options, the model's own decoding, or its attributes."""

import math
from collections.abc import Sequence

import numpy as np

from harness.errors import BadInput
from harness.formats.decoding import Decoding
from harness.tracing.emit import Heads
from harness.tracing.heads import declared_anchors, find_decoder, raw_heads
from harness.tracing.model import Model
from harness.tracing.record import Trace, Value


def find_ends(
    model: Model,
    trace: Trace,
    anchors: Sequence[float],
    masks: Sequence[Sequence[int]],
    decode: str | None,
    scale: float | None,
) -> tuple[list[Value], Heads | None, str]:
    """Where to cut the graph, any [yolo] sections to put there, and how they were found."""
    ends = raw_heads(trace)
    if found := _find_heads(model, trace, ends, anchors, masks, decode, scale):
        return ends, *found
    if len(trace.outputs) != 1 or decode or scale:
        raise BadInput(
            f"Found no anchors for the model's {len(trace.outputs)} outputs. For a YOLO, pass "
            "--anchors. Any other model has to return one tensor."
        )
    is_map = math.prod(trace.outputs[0].shape[2:]) > 1
    return trace.outputs, None, "The output is a map. For a YOLO head, pass --anchors." * is_map


def _find_heads(
    model: Model,
    trace: Trace,
    ends: list[Value],
    anchors: Sequence[float],
    masks: Sequence[Sequence[int]],
    decode: str | None,
    scale: float | None,
) -> tuple[Heads, str] | None:
    """The [yolo] sections and how they were found, or None if nothing suggests a detector."""
    decoder = find_decoder(model, trace, ends)
    v5 = decode == "v5"
    scale = scale or (2.0 if v5 else 1.0)
    assumed = "" if decode else " Boxes are taken to decode as in YOLOv3; --decode v5 changes that."
    if decoder and not decoder.heads:
        raise BadInput(
            f"{trace.outputs[decoder.positions[0]].op.place()}: no [yolo] section decodes boxes as "
            "this model does, so no target can take it."
        )
    if anchors or masks:
        table = np.reshape(anchors, (-1, 2)).astype(float) if len(anchors) % 2 == 0 else np.zeros(0)
        chosen = [list(mask) for mask in masks] or _by_size(table, ends)
        valid = all(mask and 0 <= min(mask) <= max(mask) < len(table) for mask in chosen)
        if len(chosen) != len(ends) or not valid:
            raise BadInput(
                f"Expected pairs of numbers in --anchors and a mask for each of {len(ends)} heads, "
                f"found {len(anchors)} numbers and the masks {chosen}. Correct them, or --masks."
            )
        given = [Decoding(table[mask], scale, v5) for mask in chosen]
        if decoder and decoder.heads and not decode:
            given, assumed = decoder.heads, ""
        return Heads(table, chosen, given), f"The anchors come from the options.{assumed}"
    if decoder and decoder.heads:
        return _listed(decoder.heads), "Anchors and box decoding were measured on the model."
    if all(len(end.shape) == 4 for end in ends) and (
        declared := declared_anchors(model.module, len(ends))
    ):
        heads = _listed([Decoding(table, scale, v5) for table in declared])
        return heads, f"The anchors come from the model's `anchors` attribute.{assumed}"
    return None


def _by_size(table: np.ndarray, ends: list[Value]) -> list[list[int]]:
    """As in darknet's own cfgs, the finest grid takes the smallest anchors."""
    if not ends or not table.size or len(table) % len(ends):
        return []
    finest_first = sorted(ends, key=lambda end: -end.shape[-1])
    shares = np.argsort(table.prod(-1), kind="stable").reshape(len(ends), -1)
    return [sorted(shares[finest_first.index(end)].tolist()) for end in ends]


def _listed(decodings: list[Decoding]) -> Heads:
    ascending = sorted(decodings, key=lambda decoding: decoding.anchors.prod(1).mean())
    starts = np.cumsum([0, *(len(decoding.anchors) for decoding in ascending)])
    masks = {id(d): list(range(starts[i], starts[i + 1])) for i, d in enumerate(ascending)}
    table = np.vstack([decoding.anchors for decoding in ascending])
    return Heads(table, [masks[id(decoding)] for decoding in decodings], decodings)
