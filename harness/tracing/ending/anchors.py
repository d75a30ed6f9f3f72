"""An export's anchors and masks, from the user's options or the model's attributes.

Where those allow more than one meaning, the user is handed the options for each, to pick from.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.cfg import format_value
from harness.formats.decoding import Decoding, anchors_text, mean_area
from harness.tracing.heads.anchor_attributes import DeclaredAnchors, may_be_shared
from harness.tracing.heads.anchor_conventions import (
    Unit,
    coarser_is_larger,
    in_conventional_order,
    likely_units,
    mask_for,
    pixels_per,
)
from harness.tracing.heads.attributes import (
    Masks,
    consecutive_masks,
    masks_are_within,
    masks_match_channels,
)
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.loaded import FROM_ITS_CFG
from harness.tracing.recording.record import Value

_EVEN_SPLIT = Claim(Fact.MASKS, Basis.GUESSED, "an even split, the smallest on the finest grid")


class AmbiguousAnchors(BadInput):
    """The anchors or masks have more than one meaning. The message holds the options for each."""


@dataclass
class Anchors:
    """The anchors and masks to write, and what they rest on."""

    table: np.ndarray  # one (width, height) a row, in pixels
    masks: Masks  # each head's rows, in the model's order
    claims: list[Claim] = field(default_factory=list)

    @property
    def by_head(self) -> list[np.ndarray]:
        return [self.table[mask] for mask in self.masks]

    @property
    def options(self) -> str:
        """The command-line options that state these anchors and masks."""
        numbers = anchors_text(self.table)
        return f"--anchors {numbers} {_masks_option(self.masks)}"


def _masks_option(masks: Masks) -> str:
    return "--masks " + "/".join(format_value(mask) for mask in masks)


def in_one_table(by_head: list[np.ndarray]) -> Anchors:
    """Stack the heads' anchors in one table, from the smallest up as in darknet's own cfgs."""
    order = np.argsort([mean_area(anchors) for anchors in by_head], kind="stable")
    ascending = [by_head[position] for position in order]
    masks = consecutive_masks(ascending)
    rank_of_each_head = np.argsort(order)
    return Anchors(np.vstack(ascending), [masks[rank] for rank in rank_of_each_head])


def given_anchors(table: np.ndarray, masks: Masks, evidence: BoxEvidence) -> Anchors:
    """Return the table of --anchors, with the masks of --masks or else of the model."""
    claims = [Claim(Fact.ANCHORS, Basis.GIVEN, "from --anchors")]
    if masks:
        if len(masks) != len(evidence.heads) or not masks_are_within(masks, table):
            raise BadInput(
                f"Expected a mask for each of {len(evidence.heads)} heads, with numbers below "
                f"{len(table)}, found {_masks_option(masks)}. Correct it, or --anchors."
            )
        return Anchors(table, masks, [*claims, Claim(Fact.MASKS, Basis.GIVEN, "from --masks")])
    if evidence.decoder and evidence.decoder.heads:
        return Anchors(table, _measured_masks(table, evidence.decoder.heads), claims)
    if stated := _masks_from_attributes(table, evidence):
        claims.append(Claim(Fact.MASKS, Basis.READ, "from the model's attributes"))
        return Anchors(table, stated, claims)
    splits = _usual_splits(table, evidence.heads)
    if len(splits) > 1:
        raise AmbiguousAnchors(
            "The model does not say which anchors each of its heads uses. Add what your training "
            f"code has, for the heads in the model's order: {_either(map(_masks_option, splits))}."
        )
    return Anchors(table, splits[0], [*claims, _EVEN_SPLIT])


def _either(options: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(options))


def _measured_masks(table: np.ndarray, decodings: list[Decoding]) -> Masks:
    """Return the masks that pick each head's measured anchors from the user's table."""
    masks = [mask_for(table, decoding.anchors) for decoding in decodings]
    if not all(masks):
        own = in_one_table([decoding.anchors for decoding in decodings])
        raise BadInput(
            f"--anchors contradicts the model's own boxes, which need {own.options}. "
            "Leave it out, and those are written."
        )
    return masks


def _masks_from_attributes(table: np.ndarray, evidence: BoxEvidence) -> Masks | None:
    """Return the masks into the user's table that the model's attributes give, if they give any.

    Raises AmbiguousAnchors if they go against the convention, since they may be in another order
    than the heads.
    """
    options = _possible_masks(table, evidence)
    if not options:
        return None
    if evidence.declared and evidence.declared.cfg_heads:
        return options[0]
    for masks in options:
        if coarser_is_larger([table[mask] for mask in masks], evidence.heads):
            return masks
    as_listed = options[0]
    conventional = in_conventional_order(table, as_listed, evidence.heads)
    choices = _either(map(_masks_option, [conventional, as_listed]))
    raise AmbiguousAnchors(
        "The model's attributes, if they follow the order of its heads, put small anchors on "
        f"a coarse grid. Add what your training code has: {choices}."
    )


def _possible_masks(table: np.ndarray, evidence: BoxEvidence) -> list[Masks]:
    """Return the model's own masks, and those that find its anchors in the table in some unit."""
    options = [evidence.masks] if evidence.masks else []
    declared = evidence.declared
    if declared and declared.masks:
        for unit in Unit:
            by_head = _in_pixels(declared.table, declared.masks, unit, evidence)
            options.append([mask_for(table, anchors) for anchors in by_head])
    return [masks for masks in options if all(masks) and masks_are_within(masks, table)]


def _usual_splits(table: np.ndarray, heads: list[Value]) -> list[Masks]:
    """Return the masks with which models commonly divide such a table among their heads.

    If there is only one way, it is what nearly all models do, and the user need not be asked.
    """
    consecutive = _even_split(table, heads)
    as_listed = in_conventional_order(table, consecutive.tolist(), heads)
    smallest_first = np.argsort(table.prod(1), kind="stable").reshape(consecutive.shape)
    by_size = in_conventional_order(table, np.sort(smallest_first).tolist(), heads)
    splits = [as_listed]
    if by_size != as_listed:
        splits.append(by_size)

    has_equal_grids = len({head.shape[3] for head in heads}) < len(heads)
    if may_be_shared(table, heads):
        every_row = list(range(len(table)))
        splits.append([every_row] * len(heads))
    elif has_equal_grids:  # the convention cannot order them
        splits.append(as_listed[::-1])
    elif len(heads) == 2:
        splits.append(in_conventional_order(table, _yolov4_tiny_split(smallest_first), heads))
    return splits


def _even_split(table: np.ndarray, heads: list[Value]) -> np.ndarray:
    """Return a row of consecutive anchors for each head. Refuses a table that cannot be split."""
    if len(table) % len(heads):
        raise BadInput(
            f"Expected as many anchors for each of {len(heads)} heads, found {len(table)} in all. "
            "Pass --anchors in pixels, and --masks with each head's, such as 3,4,5/1,2,3."
        )
    split = np.arange(len(table)).reshape(len(heads), -1)
    if not masks_match_channels(split.tolist(), heads):
        channels = listed([head.shape[1] for head in heads])
        raise BadInput(
            f"Expected {split.shape[1]} × (5 + classes) channels in each head, found "
            f"{channels}. Check --anchors and --masks."
        )
    return split


def _yolov4_tiny_split(smallest_first: np.ndarray) -> Masks:
    """Turn an even split between two heads, such as 0,1,2 and 3,4,5, into 1,2,3 and 3,4,5.

    The fine head of YOLOv4-tiny skips the smallest anchor, and shares one with the coarse head.
    """
    small, large = smallest_first.tolist()
    shifted = [*small[1:], large[0]]
    return [sorted(shifted), sorted(large)]


def _in_pixels(
    table: np.ndarray, masks: Masks, unit: Unit, evidence: BoxEvidence
) -> list[np.ndarray]:
    """Return each head's anchors in pixels, if the table is in this unit."""
    factors = pixels_per(unit, evidence.trace, evidence.heads)
    return [table[mask] * factor for mask, factor in zip(masks, factors, strict=True)]


def read_anchors(declared: DeclaredAnchors, evidence: BoxEvidence) -> Anchors:
    """Return the attribute's anchors. Raises AmbiguousAnchors if its unit or order is in doubt."""
    if declared.cfg_heads and declared.masks:
        claims = [Claim(fact, Basis.READ, FROM_ITS_CFG) for fact in (Fact.ANCHORS, Fact.MASKS)]
        return Anchors(declared.table, declared.masks, claims)
    units = likely_units(declared)
    splits = [declared.masks] if declared.masks else _usual_splits(declared.table, evidence.heads)
    likeliest = in_one_table(_in_pixels(declared.table, splits[0], units[0], evidence))
    if len(units) == len(splits) == 1 and coarser_is_larger(likeliest.by_head, evidence.heads):
        claim = Claim(Fact.ANCHORS, Basis.READ, f"from the model's `{declared.name}`")
        masks_claim = replace(claim, fact=Fact.MASKS) if declared.masks else _EVEN_SPLIT
        return replace(likeliest, claims=[claim, masks_claim])
    offers = [_offer(declared, splits, unit, evidence) for unit in units]
    doubt = "its unit" if len(units) > 1 else "which anchors each head uses"
    raise AmbiguousAnchors(
        f"The model's `{declared.name}` does not settle {doubt}. Add what your training code "
        f"means by it: {'; '.join(offers)}."
    )


def _offer(
    declared: DeclaredAnchors, splits: list[Masks], unit: Unit, evidence: BoxEvidence
) -> str:
    """Return the options to pass if the attribute is in this unit, the conventional ones first."""

    def anchors_for(masks: Masks) -> Anchors:
        return in_one_table(_in_pixels(declared.table, masks, unit, evidence))

    choices = [anchors_for(masks) for masks in splits]
    if not declared.order_is_certain and not coarser_is_larger(choices[0].by_head, evidence.heads):
        conventional = in_conventional_order(declared.table, splits[0], evidence.heads)
        choices.insert(0, anchors_for(conventional))
    return f"if it is in {unit}, {_either(choice.options for choice in choices)}"
