"""All that a module tells about its boxes, and where a cfg's heads depart from it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from harness.causes import Cause, Difference
from harness.facts import Basis, Claim, Fact
from harness.formats.cfg import spell
from harness.formats.decoding import Decoding, decoding_differences, same_anchors
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.heads.attributes import (
    Declared,
    Masks,
    declared_anchors,
    declared_classes,
    declared_masks,
    declared_scales,
)
from harness.tracing.heads.boxes.decoder import Decoder, find_decoder
from harness.tracing.heads.boxes.layout import Layout, read_layouts
from harness.tracing.heads.boxes.probe import Probe
from harness.tracing.heads.branches import raw_joining
from harness.tracing.heads.grids import possible_entries
from harness.tracing.heads.layers import adds_layers, is_expressible, section_decoding
from harness.tracing.heads.raw_evidence import (
    class_differences,
    layout_differences,
    scale_differences,
)
from harness.tracing.heads.readings import (
    Unit,
    by_convention,
    coarser_is_larger,
    likely_units,
    pixels_per,
    rows_in,
)
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value

KNOWN_FORMULAS = (
    "Use an input size that the model's strides divide, and decode as YOLOv3, YOLOv5, YOLOv8 or "
    "YOLOX does. Or use `export --raw`, and decode the outputs in your own code."
)


@dataclass
class BoxEvidence:
    trace: Trace
    heads: list[Value]  # raw, in the model's order
    decoder: Decoder | None = None
    declared: Declared | None = None
    masks: Masks | None = None  # from an attribute, even where there are no anchors beside it
    layouts: list[Layout] = field(default_factory=list)  # if it returns its heads rearranged
    scales: list[float] = field(default_factory=list)  # from `scale_x_y` attributes
    classes: list[int] = field(default_factory=list)  # from attributes such as `nc`
    order_is_given: bool = False  # the user's --masks settle which head takes which anchors
    is_drafted: bool = False  # the cfg's anchors and masks come from options, and not from a file


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)


def gather_evidence(
    model: Model, trace: Trace, convolutions: list[Value], classes: int | None = None
) -> BoxEvidence:
    """What the model was measured to do overrules its attributes, which may be stale.

    `convolutions` are its last ones, and `classes` is a cfg's number of them.
    """
    if decoder := find_decoder(model, trace, convolutions):
        return BoxEvidence(trace, decoder.raw_heads, decoder)
    counts = declared_classes(model.module)
    heads = raw_joining(convolutions, counts or [classes or 0]) or convolutions
    declared = declared_anchors(model.module, trace, heads)
    evidence = BoxEvidence(trace, heads, None, declared, declared_masks(model.module, heads))
    evidence.classes = counts
    evidence.scales = declared_scales(model.module)
    if possible_entries(heads) and trace.returned != convolutions:
        evidence.layouts = read_layouts(Probe(model, trace, heads))
    return evidence


def weigh_heads(net: Network, layers: list[Layer], evidence: BoxEvidence) -> Findings:
    """`layers` are the cfg's heads, in the order of the model's."""
    findings = _weigh(net, layers, evidence)
    findings.differences = [
        replace(found, fix=_anchors_fix(evidence)) if found.cause == Cause.ANCHORS else found
        for found in findings.differences
    ]
    findings.differences += layout_differences(net, layers, evidence.layouts, evidence.is_drafted)
    findings.differences += class_differences(layers, evidence.classes)
    findings.differences += scale_differences(net, layers, evidence.scales, evidence.is_drafted)
    return findings


def _anchors_fix(evidence: BoxEvidence) -> str:
    if evidence.is_drafted and evidence.decoder:
        return "Leave out --anchors and --masks, and the model's own are written."
    what = "--anchors or --masks" if evidence.is_drafted else "anchors or mask in the cfg"
    if evidence.decoder:
        return f"Correct {what}."
    return f"Correct {what}. If training did not use the attribute, correct or remove that."


def _weigh(net: Network, layers: list[Layer], evidence: BoxEvidence) -> Findings:
    if evidence.decoder:
        return _against_decoder(net, layers, evidence.decoder)
    if any(layer.kind == "detection" for layer in layers):  # it has no anchors
        return Findings()
    if evidence.declared:
        return _against_anchors(net, layers, evidence, evidence.declared)
    if evidence.masks:
        return _against_masks(layers, evidence, evidence.masks)
    return Findings()


def _against_decoder(net: Network, layers: list[Layer], decoder: Decoder) -> Findings:
    detail = "compared with the model's own boxes"
    facts = (Fact.ANCHORS, Fact.MASKS, Fact.DECODING)
    findings = Findings(claims=[Claim(fact, Basis.PROVEN, detail) for fact in facts])
    if decoder.heads is None:
        first = net.heads[0]
        message = f"{first.place()}: no head of darknet's decodes boxes as this model does."
        findings.differences.append(
            Difference(Cause.BOX_DECODING, first.index, message, KNOWN_FORMULAS)
        )
        return findings
    for layer, head, wanted in zip(layers, decoder.raw_heads, decoder.heads, strict=True):
        if adds_layers(head, wanted) and is_expressible(head, wanted):
            wanted = section_decoding(wanted)
        if decoder.scores.ignores_class:  # the softmax of a single class ignores it as well
            wanted = replace(wanted, softmax=Decoding.of(net, layer).softmax)
        findings.differences += decoding_differences(net, layer, wanted, "the model")
    return findings


def _against_anchors(
    net: Network, layers: list[Layer], evidence: BoxEvidence, declared: Declared
) -> Findings:
    """The cfg is right if it is any reasonable reading of the attribute."""
    found = [Decoding.of(net, layer).anchors for layer in layers]
    is_conventional = coarser_is_larger(found, evidence.heads)
    any_order = evidence.order_is_given or (is_conventional and not declared.is_tied)
    likely = likely_units(declared)
    for unit in dict.fromkeys([*likely, Unit.CELLS]):  # huge objects may need many cells
        factors = pixels_per(unit, evidence.trace, evidence.heads)
        in_unit = [anchors / factor for anchors, factor in zip(found, factors, strict=True)]
        as_listed = _is_as_listed(in_unit, declared)
        if as_listed or (any_order and _is_in_some_order(in_unit, declared)):
            claim = Claim(Fact.ANCHORS, Basis.READ, f"from the model's `{declared.name}`")
            claims = [claim] if likely == [unit] else []
            if claims and declared.masks and as_listed and is_conventional:
                claims.append(replace(claim, fact=Fact.MASKS))
            return Findings(claims=claims)
    return Findings(list(_anchor_differences(net, layers, evidence, declared)))


def _is_as_listed(by_head: list[np.ndarray], declared: Declared) -> bool:
    if declared.masks:
        listed = [declared.table[mask] for mask in declared.masks]
        return all(map(same_anchors, by_head, listed))
    return same_anchors(np.vstack(by_head), declared.table)


def _is_in_some_order(by_head: list[np.ndarray], declared: Declared) -> bool:
    if not declared.masks:
        return all(rows_in(declared.table, anchors) for anchors in by_head)
    groups = [declared.table[mask] for mask in declared.masks]
    return any(all(map(same_anchors, by_head, order)) for order in itertools.permutations(groups))


def _anchor_differences(
    net: Network, layers: list[Layer], evidence: BoxEvidence, declared: Declared
) -> Iterator[Difference]:
    """Against the likeliest reading of the attribute."""
    whose = f"the model's `{declared.name}`"
    if not declared.masks:
        first = net.heads[0]
        message = (
            f"{first.place('anchors')}: {whose} is {spell(declared.table.ravel().tolist())}. "
            "Expected the heads to pick from those, with the larger on the coarser grid."
        )
        yield Difference(Cause.ANCHORS, first.index, message, _anchors_fix(evidence))
        return
    unit = likely_units(declared)[0]
    masks = declared.masks
    if unit != Unit.CELLS and not declared.is_tied:
        masks = by_convention(declared.table, masks, evidence.heads)
    factors = pixels_per(unit, evidence.trace, evidence.heads)
    for layer, mask, factor in zip(layers, masks, factors, strict=True):
        wanted = replace(Decoding.of(net, layer), anchors=declared.table[mask] * factor)
        yield from decoding_differences(net, layer, wanted, whose)


def _against_masks(layers: list[Layer], evidence: BoxEvidence, masks: Masks) -> Findings:
    """For a model that lists its masks, and leaves the table of anchors to its caller."""
    table = np.reshape(layers[0]["anchors"], (-1, 2))
    shares_table = all(layer["anchors"] == layers[0]["anchors"] for layer in layers)
    if not shares_table or max(map(max, masks)) >= len(table):
        return Findings()
    found = [list(layer["mask"]) for layer in layers]
    conventional = by_convention(table, masks, evidence.heads)
    if found == masks == conventional:
        return Findings(claims=[Claim(Fact.MASKS, Basis.READ, "from the model's attribute")])
    if found in (masks, conventional) or (
        evidence.order_is_given and sorted(found) == sorted(masks)
    ):
        return Findings()
    differences = [
        Difference(
            Cause.ANCHORS,
            layer.index,
            f"{layer.place('mask')}: the cfg has mask={spell(layer['mask'])}, and the model's "
            f"attribute {spell(mask)}. The weights are not at fault.",
            _anchors_fix(evidence),
        )
        for layer, mask in zip(layers, conventional, strict=True)
        if list(layer["mask"]) != mask
    ]
    return Findings(differences)
