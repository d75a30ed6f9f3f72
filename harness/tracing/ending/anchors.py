"""An export's anchors and masks: given, measured, or read. A guess is handed back to confirm."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.cfg import spell
from harness.formats.decoding import Decoding
from harness.tracing.heads.attributes import (
    Declared,
    Masks,
    consecutive_masks,
    fit_channels,
    may_be_shared,
)
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.loaded import FROM_ITS_CFG
from harness.tracing.heads.readings import (
    Unit,
    by_convention,
    coarser_is_larger,
    likely_units,
    mean_area,
    pixels_per,
    rows_in,
)
from harness.tracing.recording.record import Value

_EVEN_SPLIT = Claim(Fact.MASKS, Basis.GUESSED, "an even split, the smallest on the finest grid")


class Unsettled(BadInput):
    """There is more than one reading. The message holds the options for each."""


@dataclass
class Anchors:
    table: np.ndarray  # one (width, height) a row, in pixels
    masks: Masks  # each head's rows, in the model's order
    claims: list[Claim] = field(default_factory=list)

    @property
    def by_head(self) -> list[np.ndarray]:
        return [self.table[mask] for mask in self.masks]

    @property
    def options(self) -> str:
        numbers = spell(self.table.round(4).ravel().tolist())
        return f"--anchors {numbers} {_masks_option(self.masks)}"


def _masks_option(masks: Masks) -> str:
    return "--masks " + "/".join(spell(mask) for mask in masks)


def tabled(by_head: list[np.ndarray]) -> Anchors:
    """One table for all heads, from the smallest anchors up as in darknet's own cfgs."""
    order = np.argsort([mean_area(anchors) for anchors in by_head], kind="stable")
    ascending = [by_head[position] for position in order]
    masks = consecutive_masks(ascending)
    return Anchors(np.vstack(ascending), [masks[rank] for rank in np.argsort(order)])


def given_anchors(table: np.ndarray, masks: Masks, evidence: BoxEvidence) -> Anchors:
    """From --anchors, and from --masks unless that is empty."""
    claims = [Claim(Fact.ANCHORS, Basis.GIVEN, "from --anchors")]
    if masks:
        if len(masks) != len(evidence.heads) or max(map(max, masks)) >= len(table):
            raise BadInput(
                f"Expected a mask for each of {len(evidence.heads)} heads, with numbers below "
                f"{len(table)}, found {_masks_option(masks)}. Correct it, or --anchors."
            )
        return Anchors(table, masks, [*claims, Claim(Fact.MASKS, Basis.GIVEN, "from --masks")])
    if evidence.decoder and evidence.decoder.heads:
        return Anchors(table, _measured_masks(table, evidence.decoder.heads), claims)
    if masks := _declared_masks(table, evidence) or []:
        claims.append(Claim(Fact.MASKS, Basis.READ, "from the model's attributes"))
        return Anchors(table, masks, claims)
    splits = _usual_splits(table, evidence.heads)
    if len(splits) > 1:
        raise Unsettled(
            "The model does not say which anchors each of its heads uses. Add what your training "
            f"code has, for the heads in the model's order: {_either(map(_masks_option, splits))}."
        )
    return Anchors(table, splits[0], [*claims, _EVEN_SPLIT])


def _either(options: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(options))


def _measured_masks(table: np.ndarray, decodings: list[Decoding]) -> Masks:
    masks = [rows_in(table, decoding.anchors) or [] for decoding in decodings]
    if not all(masks):
        own = tabled([decoding.anchors for decoding in decodings])
        raise BadInput(
            f"--anchors contradicts the model's own boxes, which need {own.options}. "
            "Leave it out, and those are written."
        )
    return masks


def _declared_masks(table: np.ndarray, evidence: BoxEvidence) -> Masks | None:
    """Those of the model's attributes, if their order follows the convention."""
    readings = [evidence.masks or []]
    if (declared := evidence.declared) and declared.masks:
        for unit in Unit:
            by_head = _in_pixels(declared.table, declared.masks, unit, evidence)
            readings.append([rows_in(table, anchors) or [] for anchors in by_head])
    usable = [
        masks for masks in readings if masks and all(masks) and max(map(max, masks)) < len(table)
    ]
    if declared and declared.cfg_heads and usable:
        return usable[0]
    for masks in usable:
        if coarser_is_larger([table[mask] for mask in masks], evidence.heads):
            return masks
    if usable:
        choices = [by_convention(table, usable[0], evidence.heads), usable[0]]
        options = _either(map(_masks_option, choices))
        raise Unsettled(
            "The model's attributes, if they follow the order of its heads, put small anchors on "
            f"a coarse grid. Add what your training code has: {options}."
        )
    return None


def _usual_splits(table: np.ndarray, heads: list[Value]) -> list[Masks]:
    """The ways in which a table is commonly dealt out. One alone is what nearly all models do."""
    if len(table) % len(heads):
        raise BadInput(
            f"Expected as many anchors for each of {len(heads)} heads, found {len(table)} in all. "
            "Pass --anchors in pixels, and --masks with each head's, such as 3,4,5/1,2,3."
        )
    in_turn = np.arange(len(table)).reshape(len(heads), -1)
    if not fit_channels(in_turn.tolist(), heads):
        channels = listed([head.shape[1] for head in heads])
        raise BadInput(
            f"Expected {in_turn.shape[1]} × (5 + classes) channels in each head, found "
            f"{channels}. Check --anchors and --masks."
        )
    as_listed = by_convention(table, in_turn.tolist(), heads)
    smallest_first = np.argsort(table.prod(1), kind="stable").reshape(in_turn.shape)
    by_size = by_convention(table, np.sort(smallest_first).tolist(), heads)
    splits = [as_listed] if as_listed == by_size else [as_listed, by_size]
    if may_be_shared(table, heads):
        splits.append([list(range(len(table)))] * len(heads))
    elif len({head.shape[3] for head in heads}) < len(heads):  # the convention cannot order them
        splits.append(as_listed[::-1])
    elif len(heads) == 2:
        # The fine head of YOLOv4-tiny skips the smallest anchor, and shares one with the coarse.
        shifted = [np.sort(smallest_first.ravel()[1 : 1 + in_turn.shape[1]]), smallest_first[1]]
        splits.append(by_convention(table, np.sort(shifted).tolist(), heads))
    return splits


def _in_pixels(
    table: np.ndarray, masks: Masks, unit: Unit, evidence: BoxEvidence
) -> list[np.ndarray]:
    factors = pixels_per(unit, evidence.trace, evidence.heads)
    return [table[mask] * factor for mask, factor in zip(masks, factors, strict=True)]


def read_anchors(declared: Declared, evidence: BoxEvidence) -> Anchors:
    """From an attribute, if its unit and its order are settled."""
    if declared.cfg_heads and declared.masks:
        claims = [Claim(fact, Basis.READ, FROM_ITS_CFG) for fact in (Fact.ANCHORS, Fact.MASKS)]
        return Anchors(declared.table, declared.masks, claims)
    units = likely_units(declared)
    splits = [declared.masks] if declared.masks else _usual_splits(declared.table, evidence.heads)
    readings = {
        unit: [_reading(declared.table, masks, unit, evidence) for masks in splits]
        for unit in units
    }
    likeliest = readings[units[0]][0]
    is_conventional = coarser_is_larger(likeliest.by_head, evidence.heads)
    if len(units) == len(splits) == 1 and is_conventional:
        claim = Claim(Fact.ANCHORS, Basis.READ, f"from the model's `{declared.name}`")
        masks_claim = replace(claim, fact=Fact.MASKS) if declared.masks else _EVEN_SPLIT
        likeliest.claims = [claim, masks_claim]
        return likeliest
    offers = []
    for unit, choices in readings.items():
        if not declared.is_tied and not coarser_is_larger(choices[0].by_head, evidence.heads):
            masks = by_convention(declared.table, splits[0], evidence.heads)
            choices.insert(0, _reading(declared.table, masks, unit, evidence))
        offers.append(f"if it is in {unit}, {_either(choice.options for choice in choices)}")
    doubt = "its unit" if len(units) > 1 else "which anchors each head uses"
    raise Unsettled(
        f"The model's `{declared.name}` does not settle {doubt}. Add what your training code "
        f"means by it: {'; '.join(offers)}."
    )


def _reading(table: np.ndarray, masks: Masks, unit: Unit, evidence: BoxEvidence) -> Anchors:
    return tabled(_in_pixels(table, masks, unit, evidence))
