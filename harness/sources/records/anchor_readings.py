"""Read a record of anchors, which says neither its unit nor which head each row is for."""

import itertools
import re
from collections.abc import Iterable

import numpy as np

from harness.checkpoint.units import HEAD
from harness.formats.decoding import anchors, mean_area
from harness.formats.layer import Layer
from harness.sources.records.anchor_records import (
    AnchorRecord,
    are_close,
)
from harness.sources.records.head_habits import coarsest_first, yolo_heads
from harness.sources.source import Source

ByHead = dict[int, np.ndarray]  # widths and heights, by the index of their head


def possible_units(source: Source, record: AnchorRecord, in_cells: bool) -> list[ByHead]:
    """Return what the record may be counted in, each as the pixels that 1 stands for in a head."""
    heads = yolo_heads(source.net)
    _, height, width = source.net.shape
    image = np.array([width, height])
    cells = {head.index: image / (head.shape[2], head.shape[1]) for head in heads}
    pixels = {head.index: np.ones(2) for head in heads}
    shares = {head.index: image for head in heads}
    if in_cells and record.name == "anchors" and record.owner:
        return [cells]
    if record.values.max() <= 1:
        return [shares, cells]
    return [pixels, cells]


def rows_by_head(source: Source, record: AnchorRecord) -> ByHead:
    """Return the record's rows for each head, where the keys show which head they belong to."""
    heads = yolo_heads(source.net)
    feeders = {  # the key of the convolution before each head
        head.index: source.params[head.input_indices[0]].key
        for head in heads
        if head.input_indices[0] in source.params
    }
    rows = _rows_of_detect(record.owner, feeders)
    has_a_row_each = sorted(rows.values()) == list(range(len(heads)))
    if has_a_row_each and len(record.pairs) % len(heads) == 0:
        table = record.pairs.reshape(len(heads), -1, 2)
        return {index: table[row] for index, row in rows.items()}
    nearest = _nearest_head(record.owner, feeders)
    for head in heads:
        if head.index == nearest and len(head["mask"]) == len(record.pairs):
            return {head.index: record.pairs}
    return {}


def _rows_of_detect(owner: str, feeders: dict[int, str]) -> dict[int, int]:
    """Return each head's row if `owner` is YOLOv5's Detect, which keeps row i for its m.i."""
    rows = {}
    for index, key in feeders.items():
        found = HEAD.fullmatch(key)
        if found and found[1] == f"{owner}.":
            rows[index] = int(found[2])
    return rows


def _nearest_head(owner: str, feeders: dict[int, str]) -> int | None:
    """Return the head whose convolution is nearest to this module in the tree, if only one is."""
    if len(feeders) == 1:
        return next(iter(feeders))
    # A model that is built from a cfg has its head right after the convolution, in one list.
    if listed := re.match(r"(.*module_list\.)(\d{1,9})(\.|$)", owner):
        before = f"{listed[1]}{int(listed[2]) - 1}."
        return next((index for index, key in feeders.items() if key.startswith(before)), None)
    depths = {index: _shared_depth(owner, key) for index, key in feeders.items()}
    nearest = [index for index, depth in depths.items() if depth == max(depths.values())]
    return nearest[0] if len(nearest) == 1 else None


def _shared_depth(first: str, second: str) -> int:
    """Count the modules, from the top, that two paths have in common."""
    steps = zip(first.split("."), second.split("."), strict=False)
    return len(list(itertools.takewhile(lambda step: step[0] == step[1], steps)))


def confirmed_heads(
    heads: list[Layer], record: AnchorRecord, rows: ByHead, unit: ByHead
) -> list[int]:
    """Return the heads whose anchors the record gives in this unit, or none if it contradicts any.

    `rows` is as `rows_by_head` returns it.
    """

    def agrees(head: Layer, pairs: np.ndarray) -> bool:
        return are_close(pairs * unit[head.index], anchors(head))

    if rows:
        all_agree = all(agrees(head, rows[head.index]) for head in heads if head.index in rows)
        return list(rows) if all_agree else []
    with_whole_record = [head.index for head in heads if agrees(head, record.pairs)]
    if with_whole_record:
        return with_whole_record
    for head in heads:
        if not any(agrees(head, pairs) for pairs in _possible_rows(head, record)):
            return []
    if _repeat_one_row(heads, record):
        return []
    return [head.index for head in heads]


def _possible_rows(head: Layer, record: AnchorRecord) -> list[np.ndarray]:
    """Return the parts of a table that may be this head's: any row, or what its mask picks."""
    pairs = record.pairs
    count = len(head["mask"])
    rows = [pairs[start : start + count] for start in range(0, len(pairs), count)]
    if record.is_flat and max(head["mask"]) < len(pairs):
        rows.append(pairs[list(head["mask"])])
    return rows


def _repeat_one_row(heads: list[Layer], record: AnchorRecord) -> bool:
    """Whether two heads have the same anchors, while some of the record's go unused."""
    by_head = [anchors(head) for head in heads]
    repeats = any(are_close(first, second) for first, second in itertools.combinations(by_head, 2))
    recorded = np.unique(record.pairs, axis=0)
    used = np.unique(np.vstack(by_head), axis=0)
    return repeats and len(recorded) > len(used)


def rows_by_size(heads: list[Layer], record: AnchorRecord) -> ByHead:
    """Return the likeliest reading of a whole table, or none if it does not divide evenly."""
    counts = {len(head["mask"]) for head in heads}
    if counts != {len(record.pairs) / len(heads)}:
        return {}
    return largest_to_coarsest(heads, record.pairs.reshape(len(heads), -1, 2))


def largest_to_coarsest(heads: list[Layer], rows: Iterable[np.ndarray]) -> ByHead:
    """Give each head a row of anchors as detectors do: the largest to the coarsest grid."""
    largest_first = sorted(rows, key=mean_area, reverse=True)
    return {head.index: row for head, row in zip(coarsest_first(heads), largest_first, strict=True)}
