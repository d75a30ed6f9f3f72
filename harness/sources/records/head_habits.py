"""Find where a code base makes boxes otherwise than the cfg says."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from harness.causes import Cause, Difference
from harness.formats.cfg import format_value
from harness.formats.decoding import (
    Decoding,
    anchors,
    anchors_text,
    decoding_differences,
    mean_area,
)
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.records.code_bases import CodeBase
from harness.sources.source import Source


def yolo_heads(net: Network) -> list[Layer]:
    return [head for head in net.heads if head.kind == "yolo"]


def coarsest_first(heads: list[Layer]) -> list[Layer]:
    return sorted(heads, key=lambda head: head.shape[2])


def finer_head_with_larger_anchors(heads: list[Layer]) -> Layer | None:
    """Return a head that has larger anchors than a coarser one, which suggests swapped masks.

    Detectors give their largest anchors to the coarsest grid.
    """
    for coarse, fine in itertools.pairwise(coarsest_first(heads)):
        is_larger = mean_area(anchors(fine)) > mean_area(anchors(coarse))
        if is_larger and fine.shape[2] > coarse.shape[2]:
            return fine
    return None


def anchor_options(heads: list[Layer], wanted: Mapping[int, np.ndarray]) -> str:
    """Return the options of `export` that give these heads, by index, these anchors."""
    tables = [wanted.get(head.index, anchors(head)) for head in heads]
    numbers = itertools.count()
    masks = [[next(numbers) for _ in table] for table in tables]
    return (
        f"--anchors {anchors_text(np.vstack(tables))} --masks {'/'.join(map(format_value, masks))}"
    )


def head_habits(source: Source, base: CodeBase, who: str) -> Iterator[Difference]:
    """Yield where the code base's decoding, anchors or masks are not the cfg's.

    `who` is how the messages name the code base.
    """
    heads = yolo_heads(source.net)
    for head in heads:
        yield from _other_decoding(source, head, base, who)
    counts = [len(head["mask"]) for head in coarsest_first(heads)]
    if not heads or counts != [len(mask) for mask in base.masks]:
        return  # it has no fixed masks, or its code was changed
    in_order = zip(coarsest_first(heads), base.masks, strict=True)
    masks = {head.index: mask for head, mask in in_order}
    if base.anchors:
        yield from _other_anchors(source, masks, base, who)
    else:
        yield from _other_masks(source, masks, who)


def _other_decoding(source: Source, head: Layer, base: CodeBase, who: str) -> Iterator[Difference]:
    """Yield where this head's formulas for boxes are not those that the code base has."""
    wanted = Decoding.of(source.net, head)
    if base.v5 is not None:
        wanted = replace(wanted, v5=base.v5)
    if base.scale is not None:
        wanted = replace(wanted, scale=base.scale)
    for difference in decoding_differences(source.net, head, wanted, who):
        if source.drafted:
            options = f"--decode {'v5' if wanted.v5 else 'v3'} --scale-xy {wanted.scale:g}"
            yield replace(difference, fix=f"Pass {options}.")
        else:
            yield difference


def _other_anchors(
    source: Source, masks: dict[int, tuple[int, ...]], base: CodeBase, who: str
) -> Iterator[Difference]:
    """Yield the heads whose anchors are not those that are fixed in the code base."""
    heads = yolo_heads(source.net)
    table = np.reshape(base.anchors, (-1, 2))
    wanted = {index: table[list(mask)] for index, mask in masks.items()}
    for head in heads:
        if np.allclose(anchors(head), wanted[head.index]):
            continue
        message = f"{head.place('anchors')}: {who} has other anchors written into its code."
        fix = (
            f"Set anchors={format_value(base.anchors)} and mask={format_value(masks[head.index])} "
            "there."
        )
        if source.drafted:
            fix = f"Pass {anchor_options(heads, wanted)}."
        yield Difference(Cause.ANCHORS, head.index, message, fix)


def _other_masks(
    source: Source, masks: dict[int, tuple[int, ...]], who: str
) -> Iterator[Difference]:
    """Yield the heads whose mask is not the one that is fixed in the code base."""
    heads = yolo_heads(source.net)
    if _picks_as_masks_would(heads, masks):
        return
    for head in heads:
        mask = masks[head.index]
        if tuple(head["mask"]) == mask:
            continue
        message = (
            f"{head.place('mask')}: the cfg has mask={format_value(head['mask'])}, and {who} gives "
            f"this head the anchors {format_value(mask)}."
        )
        fix = f"Set mask={format_value(mask)} at line {head.line('mask')}."
        if source.drafted:
            fix = f"Pass --masks {'/'.join(format_value(masks[other.index]) for other in heads)}."
        yield Difference(Cause.ANCHORS, head.index, message, fix)


def _picks_as_masks_would(heads: list[Layer], masks: dict[int, tuple[int, ...]]) -> bool:
    """Whether the cfg only lists the anchors in another way, and gives each head the same ones."""
    table: dict[int, tuple[float, ...]] = {}
    for head in heads:
        for number, anchor in zip(masks[head.index], map(tuple, anchors(head)), strict=True):
            if table.setdefault(number, anchor) != anchor:
                return False
    is_in_order = all(list(head["mask"]) == sorted(head["mask"]) for head in heads)
    is_distinct = len(set(table.values())) == len(table)
    return is_in_order and is_distinct and not finer_head_with_larger_anchors(heads)
