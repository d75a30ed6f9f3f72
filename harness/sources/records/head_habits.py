"""Where a code base makes boxes otherwise than the cfg says."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from harness.causes import Cause, Difference
from harness.formats.cfg import spell
from harness.formats.decoding import Decoding, anchors, decoding_differences
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.records.code_bases import CodeBase
from harness.sources.source import Source


def yolo_heads(net: Network) -> list[Layer]:
    return [head for head in net.heads if head.kind == "yolo"]


def coarsest_first(heads: list[Layer]) -> list[Layer]:
    return sorted(heads, key=lambda head: head.shape[2])


def finer_head_with_larger_anchors(heads: list[Layer]) -> Layer | None:
    """Detectors give their largest anchors to the coarsest grid, so this shows swapped masks."""
    for coarse, fine in itertools.pairwise(coarsest_first(heads)):
        is_larger = anchors(fine).prod(1).mean() > anchors(coarse).prod(1).mean()
        if is_larger and fine.shape[2] > coarse.shape[2]:
            return fine
    return None


def anchor_options(heads: list[Layer], wanted: Mapping[int, np.ndarray]) -> str:
    """The options of `export` that give these heads, by index, these anchors."""
    tables = [wanted.get(head.index, anchors(head)) for head in heads]
    numbers = itertools.count()
    masks = [[next(numbers) for _ in table] for table in tables]
    values = np.vstack(tables).astype(float).round(4).ravel().tolist()
    return f"--anchors {spell(values)} --masks {'/'.join(map(spell, masks))}"


def head_habits(source: Source, base: CodeBase, who: str) -> Iterator[Difference]:
    """`who` is how the messages name the code base."""
    heads = yolo_heads(source.net)
    for head in heads:
        yield from _decoding(source, head, base, who)
    counts = [len(head["mask"]) for head in coarsest_first(heads)]
    if heads and counts == [len(mask) for mask in base.masks]:  # else its code was changed
        in_order = zip(coarsest_first(heads), base.masks, strict=True)
        masks = {head.index: mask for head, mask in in_order}
        yield from (_fixed_anchors if base.anchors else _masks)(source, masks, base, who)


def _decoding(source: Source, head: Layer, base: CodeBase, who: str) -> Iterator[Difference]:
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


def _fixed_anchors(
    source: Source, masks: dict[int, tuple[int, ...]], base: CodeBase, who: str
) -> Iterator[Difference]:
    heads = yolo_heads(source.net)
    table = np.reshape(base.anchors, (-1, 2))
    wanted = {index: table[list(mask)] for index, mask in masks.items()}
    for head in heads:
        if np.allclose(anchors(head), wanted[head.index]):
            continue
        message = f"{head.place('anchors')}: {who} has other anchors written into its code."
        fix = f"Set anchors={spell(base.anchors)} and mask={spell(masks[head.index])} there."
        if source.drafted:
            fix = f"Pass {anchor_options(heads, wanted)}."
        yield Difference(Cause.ANCHORS, head.index, message, fix)


def _masks(
    source: Source, masks: dict[int, tuple[int, ...]], base: CodeBase, who: str
) -> Iterator[Difference]:
    heads = yolo_heads(source.net)
    if _picks_as_masks_would(heads, masks):
        return
    for head in heads:
        mask = masks[head.index]
        if tuple(head["mask"]) == mask:
            continue
        message = (
            f"{head.place('mask')}: the cfg has mask={spell(head['mask'])}, and {who} gives this "
            f"head the anchors {spell(mask)}."
        )
        fix = f"Set mask={spell(mask)} at line {head.line('mask')}."
        if source.drafted:
            fix = f"Pass --masks {'/'.join(spell(masks[other.index]) for other in heads)}."
        yield Difference(Cause.ANCHORS, head.index, message, fix)


def _picks_as_masks_would(heads: list[Layer], masks: dict[int, tuple[int, ...]]) -> bool:
    """A cfg may list the anchors in another way, and still give each head the same ones."""
    table: dict[int, tuple[float, ...]] = {}
    for head in heads:
        for number, anchor in zip(masks[head.index], map(tuple, anchors(head)), strict=True):
            if table.setdefault(number, anchor) != anchor:
                return False
    is_in_order = all(list(head["mask"]) == sorted(head["mask"]) for head in heads)
    is_distinct = len(set(table.values())) == len(table)
    return is_in_order and is_distinct and not finer_head_with_larger_anchors(heads)
