"""Compare the cfg's anchors with those that a checkpoint records."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.load import Checkpoint
from harness.facts import Basis, Fact
from harness.formats.cfg import format_value
from harness.formats.decoding import anchors, anchors_text
from harness.formats.layer import Layer
from harness.sources.records.anchor_readings import (
    ByHead,
    confirmed_heads,
    largest_to_coarsest,
    possible_units,
    rows_by_head,
    rows_by_size,
)
from harness.sources.records.anchor_records import (
    AnchorRecord,
    anchor_records,
    are_close,
    settings_records,
)
from harness.sources.records.head_habits import (
    anchor_options,
    finer_head_with_larger_anchors,
    yolo_heads,
)
from harness.sources.source import Source

MOST_RECORDS = 200  # bounds the time that a file can take. A model has a few for each head


@dataclass
class _Findings:
    """What all the records show together. The sets hold indices of heads."""

    differences: dict[int | None, Difference] = field(default_factory=dict)  # each layer's first
    confirmed: set[int] = field(default_factory=set)  # some record has this head's anchors
    placed: set[int] = field(default_factory=set)  # and its key shows that they are this head's


def anchor_differences(source: Source, in_cells: bool) -> list[Difference]:
    """Return where the records contradict the cfg. If they confirm it, claim that on the source.

    `in_cells` says that the code base is known to keep `anchors` in cells.
    """
    heads = yolo_heads(source.net)
    if not heads or not source.checkpoint:
        return []
    findings = _compare_records(source, source.checkpoint, in_cells)
    if findings.differences or len(findings.confirmed) < len(heads):
        return list(findings.differences.values())
    are_all_placed = len(findings.placed) == len(heads)
    if not are_all_placed and (head := finer_head_with_larger_anchors(heads)):
        return [_swapped_masks(source, head)]
    source.claim(Fact.ANCHORS, Basis.READ, "as the checkpoint records them")
    if are_all_placed:
        source.claim(Fact.MASKS, Basis.READ, "the checkpoint records each head's anchors")
    return []


def _compare_records(source: Source, checkpoint: Checkpoint, in_cells: bool) -> _Findings:
    """Find which heads the checkpoint's records of anchors confirm, and which they contradict."""
    heads = yolo_heads(source.net)
    findings = _Findings()
    confirmed_by_model: set[int] = set()
    for record in itertools.islice(anchor_records(source, checkpoint), MOST_RECORDS):
        # Settings say how a run began. Training may have changed the model's own anchors since.
        if record.entry and len(confirmed_by_model) == len(heads):
            break
        units = possible_units(source, record, in_cells)
        rows = rows_by_head(source, record)
        confirmed = []
        for unit in units:
            confirmed += confirmed_heads(heads, record, rows, unit)
        if confirmed:
            findings.confirmed.update(confirmed)
            findings.placed.update(rows)
            if not record.entry:
                confirmed_by_model.update(confirmed)
        elif rows or record.name == "anchors":  # the others may be caches of any shape
            difference = _mismatch(source, record, rows or rows_by_size(heads, record), units)
            findings.differences.setdefault(difference.layer, difference)
    return findings


def records_anchors(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's settings list anchors, which shows that it is a detector."""
    return any(record.name == "anchors" for record in settings_records(checkpoint))


def _mismatch(
    source: Source, record: AnchorRecord, rows: ByHead, units: list[ByHead]
) -> Difference:
    """Describe a record that contradicts the cfg, in the unit that comes nearest to the cfg."""
    heads = yolo_heads(source.net)
    if not rows:
        message = (
            f"{heads[0].place('anchors')}: the checkpoint's {record.key} holds "
            f"{anchors_text(record.pairs)}, which are not the cfg's anchors in pixels or in cells."
        )
        fix = "Pass those as --anchors." if source.drafted else "Correct anchors in the cfg."
        return Difference(Cause.ANCHORS, heads[0].index, message, fix)

    ours = {head.index: anchors(head) for head in heads}

    def distance(unit: ByHead) -> float:
        ratios = [(rows[index] * unit[index]).mean() / ours[index].mean() for index in rows]
        return float(np.abs(np.log(ratios)).sum())

    with np.errstate(all="ignore"):
        unit = min(units, key=distance)
    wanted = {index: row * unit[index] for index, row in rows.items()}
    concerned = [head for head in heads if head.index in wanted]
    wrong = [head for head in concerned if not are_close(wanted[head.index], ours[head.index])]
    first = (wrong or concerned)[0]
    message = (
        f"{first.place('anchors')}: mask={format_value(first['mask'])} picks the anchors "
        f"{anchors_text(ours[first.index])}, and the checkpoint's {record.key} gives this head "
        f"{anchors_text(wanted[first.index])}. The weights are not at fault."
    )
    return Difference(Cause.ANCHORS, first.index, message, _fix(source, wanted))


def _swapped_masks(source: Source, fine: Layer) -> Difference:
    heads = yolo_heads(source.net)
    wanted = largest_to_coarsest(heads, map(anchors, heads))
    message = (
        f"{fine.place('mask')}: mask={format_value(fine['mask'])} gives this head larger ones of "
        "the checkpoint's anchors than a coarser head gets, so the masks look swapped."
    )
    return Difference(Cause.ANCHORS, fine.index, message, _fix(source, wanted))


def _fix(source: Source, wanted: ByHead) -> str:
    """Word the options, or the changes to the cfg, that give the heads the wanted anchors."""
    heads = yolo_heads(source.net)
    if source.drafted:
        return f"Pass {anchor_options(heads, wanted)}."
    changes = [
        _change(head, wanted[head.index])
        for head in heads
        if head.index in wanted and not are_close(wanted[head.index], anchors(head))
    ]
    return f"Set {', '.join(changes)}."


def _change(head: Layer, wanted: np.ndarray) -> str:
    """Word another mask if the cfg lists these anchors, or else other anchors for the same mask."""
    table = np.reshape(head["anchors"], (-1, 2)).astype(float)
    if len(wanted) != len(head["mask"]):
        return f"the head at line {head.line()} to use {anchors_text(wanted)}"
    mask = [_index_in(table, pair) for pair in wanted]
    if None not in mask:
        return f"mask={format_value(mask)} at line {head.line('mask')}"
    table[list(head["mask"])] = wanted
    return f"anchors={anchors_text(table)} at line {head.line('anchors')}"


def _index_in(table: np.ndarray, pair: np.ndarray) -> int | None:
    return next((index for index, row in enumerate(table) if are_close(row, pair)), None)
