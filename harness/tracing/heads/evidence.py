"""All that a module tells about its boxes, and where a cfg's heads depart from it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from harness.causes import Cause, Difference
from harness.facts import Basis, Claim, Fact
from harness.formats.cfg import format_value
from harness.formats.decoding import Decoding, decoding_differences, same_anchors
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.heads.anchor_attributes import DeclaredAnchors, declared_anchors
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
    declared_classes,
    declared_masks,
    declared_scales,
    masks_are_within,
)
from harness.tracing.heads.boxes.decoder import Decoder, find_decoder
from harness.tracing.heads.boxes.layout import Layout, read_layouts
from harness.tracing.heads.boxes.probe import Probe
from harness.tracing.heads.branches import join_raw_branches
from harness.tracing.heads.grids import possible_entries
from harness.tracing.heads.layers import adds_layers, is_expressible, section_decoding
from harness.tracing.heads.raw_evidence import (
    class_differences,
    layout_differences,
    scale_differences,
)
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value

KNOWN_FORMULAS = (
    "Use an input size that the model's strides divide, and decode as YOLOv3, YOLOv5, YOLOv8 or "
    "YOLOX does, with no clamp on a box that fits the image. Or use `export --raw`, and decode the "
    "outputs in your own code."
)


@dataclass
class BoxEvidence:
    """What a model shows of its boxes: either a measured decoder, or attributes and layouts."""

    trace: Trace
    heads: list[Value]  # raw, in the model's order
    decoder: Decoder | None = None
    declared: DeclaredAnchors | None = None
    masks: Masks | None = None  # from an attribute, even where there are no anchors beside it
    layouts: list[Layout] = field(default_factory=list)  # if it returns its heads rearranged
    scales: list[float] = field(default_factory=list)  # from `scale_x_y` attributes
    classes: list[int] = field(default_factory=list)  # from attributes such as `nc`
    order_is_given: bool = False  # the user's --masks say which head takes which anchors
    is_drafted: bool = False  # the cfg's anchors and masks come from options, and not from a file


@dataclass
class HeadFindings:
    """Where a cfg's heads depart from the model, and which of their facts the model supports."""

    differences: list[Difference] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)


def gather_evidence(
    model: Model, trace: Trace, convolutions: list[Value], classes: int | None = None
) -> BoxEvidence:
    """Measure the model's own decoding or, if it returns raw heads, read its attributes.

    A measurement overrules the attributes, which may be stale. `convolutions` are the model's last
    ones, and `classes` is a cfg's number of classes.
    """
    if decoder := find_decoder(model, trace, convolutions):
        return BoxEvidence(trace, decoder.raw_heads, decoder)
    module = model.module
    class_counts = declared_classes(module)
    heads = join_raw_branches(convolutions, class_counts or [classes or 0]) or convolutions
    evidence = BoxEvidence(
        trace,
        heads,
        declared=declared_anchors(module, trace, heads),
        masks=declared_masks(module, heads),
        scales=declared_scales(module),
        classes=class_counts,
    )
    is_rearranged = trace.returned != convolutions
    if is_rearranged and possible_entries(heads):
        evidence.layouts = read_layouts(Probe(model, trace, heads))
    return evidence


def compare_heads(net: Network, layers: list[Layer], evidence: BoxEvidence) -> HeadFindings:
    """Compare `layers`, the cfg's heads in the order of the model's, with all the evidence."""
    findings = _compare_anchors_and_decoding(net, layers, evidence)
    findings.differences = [
        replace(found, fix=_anchors_fix(evidence)) if found.cause == Cause.ANCHORS else found
        for found in findings.differences
    ]
    findings.differences += layout_differences(net, layers, evidence.layouts, evidence.is_drafted)
    findings.differences += class_differences(layers, evidence.classes)
    findings.differences += scale_differences(net, layers, evidence.scales, evidence.is_drafted)
    return findings


def _anchors_fix(evidence: BoxEvidence) -> str:
    """Return the advice for wrong anchors, which depends on where each side's came from."""
    if evidence.is_drafted and evidence.decoder:
        return "Leave out --anchors and --masks, and the model's own are written."
    what = "--anchors or --masks" if evidence.is_drafted else "anchors or mask in the cfg"
    if evidence.decoder:
        return f"Correct {what}."
    return f"Correct {what}. If training did not use the attribute, correct or remove that."


def _compare_anchors_and_decoding(
    net: Network, layers: list[Layer], evidence: BoxEvidence
) -> HeadFindings:
    """Compare the cfg with the best evidence that there is: a decoder, anchors, or only masks."""
    if evidence.decoder:
        return _compare_with_decoder(net, layers, evidence.decoder)
    if any(layer.kind == "detection" for layer in layers):  # it has no anchors
        return HeadFindings()
    if evidence.declared:
        return _compare_with_anchors(net, layers, evidence, evidence.declared)
    if evidence.masks:
        return _compare_with_masks(layers, evidence, evidence.masks)
    return HeadFindings()


def _compare_with_decoder(net: Network, layers: list[Layer], decoder: Decoder) -> HeadFindings:
    """Compare each of the cfg's heads with the decoding that was measured."""
    detail = "compared with the model's own boxes"
    facts = (Fact.ANCHORS, Fact.MASKS, Fact.DECODING)
    findings = HeadFindings(claims=[Claim(fact, Basis.PROVEN, detail) for fact in facts])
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


def _compare_with_anchors(
    net: Network, layers: list[Layer], evidence: BoxEvidence, declared: DeclaredAnchors
) -> HeadFindings:
    """Accept the cfg's anchors if they are the attribute's, in any reasonable unit and order.

    They count as read from the model only where the attribute allows no other meaning.
    """
    in_pixels = [Decoding.of(net, layer).anchors for layer in layers]
    is_conventional = coarser_is_larger(in_pixels, evidence.heads)
    may_reorder = evidence.order_is_given or (is_conventional and not declared.order_is_certain)
    likely = likely_units(declared)
    for unit in dict.fromkeys([*likely, Unit.CELLS]):  # huge objects may need many cells
        factors = pixels_per(unit, evidence.trace, evidence.heads)
        in_unit = [anchors / factor for anchors, factor in zip(in_pixels, factors, strict=True)]
        is_as_listed = _is_as_listed(in_unit, declared)
        matches = is_as_listed or (may_reorder and _is_in_some_order(in_unit, declared))
        if not matches:
            continue
        if likely != [unit]:
            return HeadFindings()
        facts = [Fact.ANCHORS]
        if declared.masks and is_as_listed and is_conventional:
            facts.append(Fact.MASKS)
        detail = f"from the model's `{declared.name}`"
        return HeadFindings(claims=[Claim(fact, Basis.READ, detail) for fact in facts])
    return HeadFindings(list(_anchor_differences(net, layers, evidence, declared)))


def _is_as_listed(by_head: list[np.ndarray], declared: DeclaredAnchors) -> bool:
    """Whether the heads have the attribute's anchors, in the attribute's order."""
    if declared.masks:
        listed = [declared.table[mask] for mask in declared.masks]
        return all(map(same_anchors, by_head, listed))
    return same_anchors(np.vstack(by_head), declared.table)


def _is_in_some_order(by_head: list[np.ndarray], declared: DeclaredAnchors) -> bool:
    """Whether the heads have the attribute's anchors, whichever head has which group."""
    if not declared.masks:
        return all(mask_for(declared.table, anchors) for anchors in by_head)
    groups = [declared.table[mask] for mask in declared.masks]
    return any(all(map(same_anchors, by_head, order)) for order in itertools.permutations(groups))


def _anchor_differences(
    net: Network, layers: list[Layer], evidence: BoxEvidence, declared: DeclaredAnchors
) -> Iterator[Difference]:
    """Yield how the cfg's anchors differ from the likeliest meaning of the attribute."""
    whose = f"the model's `{declared.name}`"
    if not declared.masks:
        first = net.heads[0]
        message = (
            f"{first.place('anchors')}: {whose} is "
            f"{format_value(declared.table.ravel().tolist())}. "
            "Expected the heads to pick from those, with the larger on the coarser grid."
        )
        yield Difference(Cause.ANCHORS, first.index, message, _anchors_fix(evidence))
        return
    unit = likely_units(declared)[0]
    masks = declared.masks
    if unit != Unit.CELLS and not declared.order_is_certain:
        masks = in_conventional_order(declared.table, masks, evidence.heads)
    factors = pixels_per(unit, evidence.trace, evidence.heads)
    for layer, mask, factor in zip(layers, masks, factors, strict=True):
        wanted = replace(Decoding.of(net, layer), anchors=declared.table[mask] * factor)
        yield from decoding_differences(net, layer, wanted, whose)


def _compare_with_masks(layers: list[Layer], evidence: BoxEvidence, masks: Masks) -> HeadFindings:
    """Compare the masks of a model that lists them, and leaves the anchors to its caller."""
    table = np.reshape(layers[0]["anchors"], (-1, 2))
    shares_table = all(layer["anchors"] == layers[0]["anchors"] for layer in layers)
    if not shares_table or not masks_are_within(masks, table):
        return HeadFindings()
    in_cfg = [list(layer["mask"]) for layer in layers]
    conventional = in_conventional_order(table, masks, evidence.heads)
    if in_cfg == masks == conventional:
        return HeadFindings(claims=[Claim(Fact.MASKS, Basis.READ, "from the model's attribute")])
    is_reordered_by_user = evidence.order_is_given and sorted(in_cfg) == sorted(masks)
    if in_cfg in (masks, conventional) or is_reordered_by_user:
        return HeadFindings()
    differences = []
    for layer, mask in zip(layers, conventional, strict=True):
        if list(layer["mask"]) != mask:
            message = (
                f"{layer.place('mask')}: the cfg has mask={format_value(layer['mask'])}, and the "
                f"model's attribute {format_value(mask)}. The weights are not at fault."
            )
            fix = _anchors_fix(evidence)
            differences.append(Difference(Cause.ANCHORS, layer.index, message, fix))
    return HeadFindings(differences)
