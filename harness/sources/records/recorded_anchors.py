"""Hold the cfg's anchors against those that a checkpoint records, wherever it keeps them."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.settings import numbers_in
from harness.checkpoint.units import HEAD
from harness.checkpoint.unpickle import attributes, small_array
from harness.facts import Basis, Fact
from harness.formats.cfg import spell
from harness.formats.decoding import anchors
from harness.formats.layer import Layer
from harness.sources.records.head_habits import (
    anchor_options,
    coarsest_first,
    finer_head_with_larger_anchors,
    yolo_heads,
)
from harness.sources.records.pickled import own_modules
from harness.sources.source import Source

NAMES = ("anchors", "anchor_vec", "anchor_wh", "anchor_grid")
MOST_NUMBERS = 256  # a larger tensor is a grid of boxes, and no list of anchors
MOST_RECORDS = 200
TOLERANCE = 2e-3  # half precision keeps a number to one part in 2048, and may round it twice
Picks = dict[int, np.ndarray]  # anchors, by the index of their head


@dataclass(frozen=True)
class Record:
    owner: str  # the path of the module that holds it
    name: str
    values: np.ndarray
    entry: str = ""  # the path of the settings that hold it, if they are not at the top

    @property
    def key(self) -> str:
        return ".".join(filter(None, (self.entry, self.owner, self.name)))

    @property
    def pairs(self) -> np.ndarray:
        return self.values.reshape(-1, 2)

    @property
    def is_flat(self) -> bool:
        """One list, as in a cfg, instead of a list for each head."""
        shape = self.values.squeeze().shape
        return len(shape) == 1 or shape[1:] == (2,)


def anchor_differences(source: Source, in_cells: bool) -> list[Difference]:
    """`in_cells` says that the code base is known to keep `anchors` in cells."""
    heads = yolo_heads(source.net)
    if not heads or not source.checkpoint:
        return []
    found: dict[int | None, Difference] = {}
    placed: set[int] = set()
    covered: set[int] = set()
    confirmed_by_model: set[int] = set()
    for record in itertools.islice(_records(source, source.checkpoint), MOST_RECORDS):
        # Settings say how a run began. Training may have fitted the model's own anchors since.
        if record.entry and len(confirmed_by_model) == len(heads):
            break
        units = _units(source, record, in_cells)
        tied = _tied(source, record)
        fitting = [index for unit in units for index in _fitting(heads, record, tied, unit)]
        if fitting:
            covered.update(fitting)
            placed.update(tied)
            if not record.entry:
                confirmed_by_model.update(fitting)
        elif tied or record.name == "anchors":  # the others may be caches of any shape
            difference = _misfit(source, record, tied, units)
            found.setdefault(difference.layer, difference)
    if found or len(covered) < len(heads):
        return list(found.values())
    if len(placed) < len(heads) and (head := finer_head_with_larger_anchors(heads)):
        return [_swapped(source, head)]
    source.claim(Fact.ANCHORS, Basis.READ, "as the checkpoint records them")
    if len(placed) == len(heads):
        source.claim(Fact.MASKS, Basis.READ, "the checkpoint records each head's anchors")
    return []


def records_anchors(checkpoint: Checkpoint) -> bool:
    return any(record.name == "anchors" for record in _settings_records(checkpoint))


def _records(source: Source, checkpoint: Checkpoint) -> Iterator[Record]:
    """The model's own come first."""
    own = own_modules(source)
    for record in itertools.chain(_model_records(checkpoint), _settings_records(checkpoint)):
        # What the user's module holds too is judged with the module.
        held = small_array(getattr(own.get(record.owner), record.name, None), MOST_NUMBERS)
        is_judged = record.name == "anchors" or bool(source.binding and source.binding.decoder)
        if not (is_judged and held is not None and _close(held, record.values)):
            yield record


def _model_records(checkpoint: Checkpoint) -> Iterator[Record]:
    things: dict[tuple[str, str], object] = {}
    for path, module in checkpoint.modules.items():
        state = attributes(module)
        for holder in (state, attributes(state.get("_buffers"))):
            things |= {(path, name): holder[name] for name in NAMES if name in holder}
    for key, tensor in checkpoint.tensors.items():
        owner, _, name = key.rpartition(".")
        if name in NAMES:
            things[owner, name] = tensor
    for (owner, name), thing in things.items():
        values = small_array(thing, MOST_NUMBERS)
        if values is not None and _are_sizes(values):
            yield Record(owner, name, values)


def _settings_records(checkpoint: Checkpoint) -> Iterator[Record]:
    for entry, settings in checkpoint.settings.items():
        for name in NAMES:
            values = numbers_in(settings.get(name), MOST_NUMBERS)
            if values is not None and _are_sizes(values):
                yield Record("", name, values, entry)


def _are_sizes(values: np.ndarray) -> bool:
    """Not a count of anchors, a placeholder of zeros or the corners of boxes."""
    in_pairs = values.size > 0 and values.size % 2 == 0
    return in_pairs and bool(np.isfinite(values).all() and (values > 0).all())


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, TOLERANCE)


def _units(source: Source, record: Record, in_cells: bool) -> list[Picks]:
    """What the numbers may be counted in, as each head's width and height of 1 in pixels."""
    heads = yolo_heads(source.net)
    image = np.array(source.net.shape[:0:-1])
    cells = {head.index: image / head.shape[:0:-1] for head in heads}
    pixels = {head.index: np.ones(2) for head in heads}
    shares = {head.index: image for head in heads}
    if in_cells and record.name == "anchors" and record.owner:
        return [cells]
    if record.values.max() <= 1:
        return [shares, cells]
    return [pixels, cells]


def _tied(source: Source, record: Record) -> Picks:
    """The record's rows for each head, where the keys show which head they belong to."""
    heads = yolo_heads(source.net)
    feeders = {
        head.index: source.params[head.sources[0]].key
        for head in heads
        if head.sources[0] in source.params
    }
    outputs = {index: HEAD.fullmatch(key) for index, key in feeders.items()}
    # YOLOv5's Detect keeps row i for its convolution m.i.
    rows = {
        i: int(found[2]) for i, found in outputs.items() if found and found[1] == f"{record.owner}."
    }
    if sorted(rows.values()) == list(range(len(heads))) and len(record.pairs) % len(heads) == 0:
        table = record.pairs.reshape(len(heads), -1, 2)
        return {index: table[row] for index, row in rows.items()}
    sized = {head.index for head in heads if len(head["mask"]) == len(record.pairs)}
    index = _own_head(record.owner, feeders)
    return {index: record.pairs} if index is not None and index in sized else {}


def _own_head(owner: str, feeders: dict[int, str]) -> int | None:
    """The head whose convolution is nearest to this module in the tree, if only one is."""
    if len(feeders) == 1:
        return next(iter(feeders))
    if listed := re.match(r"(.*module_list\.)(\d{1,9})(\.|$)", owner):
        before = f"{listed[1]}{int(listed[2]) - 1}."
        return next((index for index, key in feeders.items() if key.startswith(before)), None)
    shared = {index: _shared_depth(owner, key) for index, key in feeders.items()}
    nearest = [index for index in shared if shared[index] == max(shared.values())]
    return nearest[0] if len(nearest) == 1 else None


def _shared_depth(first: str, second: str) -> int:
    """How many modules, from the top, two paths have in common."""
    steps = zip(first.split("."), second.split("."), strict=False)
    return len(list(itertools.takewhile(lambda step: step[0] == step[1], steps)))


def _fitting(heads: list[Layer], record: Record, tied: Picks, unit: Picks) -> list[int]:
    """The heads that the record confirms in this unit. Empty unless all of it is accounted for."""

    def fits(head: Layer, pairs: np.ndarray) -> bool:
        return _close(pairs * unit[head.index], anchors(head))

    if tied:
        agree = all(fits(head, tied[head.index]) for head in heads if head.index in tied)
        return list(tied) if agree else []
    pairs = record.pairs
    if alone := [head.index for head in heads if fits(head, pairs)]:
        return alone
    for head in heads:
        count = len(head["mask"])
        readings = [pairs[start : start + count] for start in range(0, len(pairs), count)]
        if record.is_flat and max(head["mask"]) < len(pairs):
            readings.append(pairs[list(head["mask"])])
        if not any(fits(head, reading) for reading in readings):
            return []
    repeats = any(_close(anchors(a), anchors(b)) for a, b in itertools.combinations(heads, 2))
    leaves_some_out = len(np.unique(pairs, axis=0)) > len(
        np.unique(np.vstack([anchors(head) for head in heads]), axis=0)
    )
    return [] if repeats and leaves_some_out else [head.index for head in heads]


def _by_size(heads: list[Layer], record: Record) -> Picks:
    """The likeliest reading of a whole table: the coarsest head takes the largest anchors."""
    counts = {len(head["mask"]) for head in heads}
    if counts != {len(record.pairs) / len(heads)}:
        return {}
    rows = sorted(record.pairs.reshape(len(heads), -1, 2), key=lambda row: -row.prod(1).mean())
    return {head.index: row for head, row in zip(coarsest_first(heads), rows, strict=True)}


def _misfit(source: Source, record: Record, tied: Picks, units: list[Picks]) -> Difference:
    heads = yolo_heads(source.net)
    rows = tied or _by_size(heads, record)
    if not rows:
        message = (
            f"{heads[0].place('anchors')}: the checkpoint's {record.key} holds "
            f"{_spelled(record.pairs)}, which are not the cfg's anchors in pixels or in cells."
        )
        fix = "Pass those as --anchors." if source.drafted else "Correct anchors in the cfg."
        return Difference(Cause.ANCHORS, heads[0].index, message, fix)

    ours = {head.index: anchors(head) for head in heads}

    def distance(unit: Picks) -> float:
        sizes = [(rows[index] * unit[index]).mean() / ours[index].mean() for index in rows]
        return float(np.abs(np.log(sizes)).sum())

    with np.errstate(all="ignore"):
        unit = min(units, key=distance)
    wanted = {index: row * unit[index] for index, row in rows.items()}
    concerned = [head for head in heads if head.index in wanted]
    wrong = [head for head in concerned if not _close(wanted[head.index], ours[head.index])]
    first = (wrong or concerned)[0]
    message = (
        f"{first.place('anchors')}: mask={spell(first['mask'])} picks the anchors "
        f"{_spelled(ours[first.index])}, and the checkpoint's {record.key} gives this head "
        f"{_spelled(wanted[first.index])}. The weights are not at fault."
    )
    return Difference(Cause.ANCHORS, first.index, message, _fix(source, wanted))


def _swapped(source: Source, fine: Layer) -> Difference:
    heads = yolo_heads(source.net)
    tables = sorted(map(anchors, heads), key=lambda table: -table.prod(1).mean())
    wanted = {head.index: t for head, t in zip(coarsest_first(heads), tables, strict=True)}
    message = (
        f"{fine.place('mask')}: mask={spell(fine['mask'])} gives this head larger ones of the "
        "checkpoint's anchors than a coarser head gets, so the masks look swapped."
    )
    return Difference(Cause.ANCHORS, fine.index, message, _fix(source, wanted))


def _fix(source: Source, wanted: Picks) -> str:
    heads = yolo_heads(source.net)
    if source.drafted:
        return f"Pass {anchor_options(heads, wanted)}."
    changes = [
        _change(head, wanted[head.index])
        for head in heads
        if head.index in wanted and not _close(wanted[head.index], anchors(head))
    ]
    return f"Set {', '.join(changes)}."


def _change(head: Layer, wanted: np.ndarray) -> str:
    """Another mask if the cfg lists these anchors, and else other anchors under the same mask."""
    table = np.reshape(head["anchors"], (-1, 2)).astype(float)
    places = [[i for i, row in enumerate(table) if _close(row, pair)] for pair in wanted]
    if len(wanted) != len(head["mask"]):
        return f"the head at line {head.line()} to use {_spelled(wanted)}"
    if all(places):
        return f"mask={spell([found[0] for found in places])} at line {head.line('mask')}"
    table[list(head["mask"])] = wanted
    return f"anchors={_spelled(table)} at line {head.line('anchors')}"


def _spelled(pairs: np.ndarray) -> str:
    return spell(pairs.astype(float).round(4).ravel().tolist())
