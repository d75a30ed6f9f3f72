"""Find the ending of a model to export: its heads and their [yolo] sections, or its outputs."""

import math

from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.layer import dims
from harness.tracing.ending.anchors import in_one_table, read_anchors
from harness.tracing.ending.endings import (
    Ending,
    FoundEnding,
    Heads,
    no_section_error,
    require_expressible,
)
from harness.tracing.ending.head_options import (
    HeadOptions,
    require_no_contradiction,
    stated_anchors,
)
from harness.tracing.ending.obstacles import require_convolutional
from harness.tracing.ending.raw_sections import raw_ending
from harness.tracing.heads.anchor_attributes import DeclaredAnchors, declared_anchors
from harness.tracing.heads.boxes.decoder import Decoder, UnreadableBoxes
from harness.tracing.heads.boxes.signs import box_making_op
from harness.tracing.heads.branches import possible_joinings
from harness.tracing.heads.evidence import KNOWN_FORMULAS, BoxEvidence, gather_evidence
from harness.tracing.heads.grids import possible_entries, raw_heads
from harness.tracing.heads.loaded import FROM_ITS_CFG, require_yolo_heads
from harness.tracing.heads.outputs import final_outputs, raw_outputs
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value


def find_ending(model: Model, trace: Trace, options: HeadOptions) -> FoundEnding:
    """Decide where the export stops, and which [yolo] sections follow.

    The sections come from the model's own decoding if it has one, or else from the cfg that it was
    loaded with, or else from the options and its attributes. Any other model gets no sections.
    """
    require_convolutional(trace)
    if options.raw:
        return FoundEnding(Ending(raw_outputs(trace), is_raw=True))
    heads = raw_heads(trace)
    require_yolo_heads(model.module, trace, heads)
    makes_boxes = box_making_op(trace, heads) is not None
    if not _look_like_heads(heads) and not makes_boxes:
        if options.anchors:
            shapes = listed([dims(head.shape[1:]) for head in heads]) or "none"
            raise BadInput(
                "--anchors is for a model whose last convolutions have anchors × (5 + classes) "
                f"channels, found {shapes}. Leave it out."
            )
        return _ending_without_heads(trace, heads, options)
    try:
        evidence = gather_evidence(model, trace, heads)
    except UnreadableBoxes:
        if makes_boxes or options.anchors or declared_anchors(model.module, trace, heads):
            raise
        return _ending_without_heads(trace, heads, options)  # only its shapes were a detector's

    evidence.is_drafted = True
    evidence.order_is_given = bool(options.masks)
    if evidence.decoder:
        return _measured_ending(evidence, evidence.decoder, options)
    if evidence.declared and evidence.declared.cfg_heads:
        return _loaded_ending(evidence, evidence.declared, options)
    if options.anchors or evidence.declared:
        return raw_ending(evidence, options)
    return _ending_without_heads(trace, heads, options)


def _look_like_heads(convolutions: list[Value]) -> bool:
    """Whether their shapes allow them to be a YOLO's heads, or the branches of such heads."""
    return bool(possible_entries(convolutions) or possible_joinings(convolutions))


def _ending_without_heads(
    trace: Trace, convolutions: list[Value], options: HeadOptions
) -> FoundEnding:
    """End at the model's outputs, as for a classifier. Refuses what looks meant to be a YOLO."""
    ends = final_outputs(trace)
    if len(convolutions) > 1 and len(ends) > 1 and _look_like_heads(convolutions):
        raise BadInput(
            f"Found no anchors for the model's {len(ends)} outputs. For a YOLO, pass --anchors. "
            "To get the outputs as they are, with no [yolo] section, pass --raw."
        )
    if not ends:
        raise BadInput("The model returns nothing that it computed from its input. Check forward.")
    if options.decode or options.scale_xy:
        raise BadInput(
            "--decode and --scale-xy are for a YOLO, and the model has no anchors. "
            "Pass --anchors, or leave them out."
        )
    found = FoundEnding(Ending(ends))
    if len(ends) == 1 and math.prod(ends[0].shape[2:]) > 1:
        found.notes.append("The output is a map. For a YOLO head, pass --anchors.")
    return found


def _measured_ending(evidence: BoxEvidence, decoder: Decoder, options: HeadOptions) -> FoundEnding:
    """Return the ending for a model that decodes its own boxes.

    Anchors that the user gives are written as they are. The comparison with the model judges them.
    """
    if not decoder.heads:
        raise no_section_error(evidence, KNOWN_FORMULAS)
    require_expressible(evidence, decoder.heads)
    for decoding in decoder.heads:
        require_no_contradiction(options, decoding)
    if options.anchors:
        anchors = stated_anchors(options, evidence)
    else:
        anchors = in_one_table([decoding.anchors for decoding in decoder.heads])
    heads = Heads(anchors.table, anchors.masks, decoder.heads)
    return FoundEnding(Ending(evidence.heads, heads), evidence)


def _loaded_ending(
    evidence: BoxEvidence, declared: DeclaredAnchors, options: HeadOptions
) -> FoundEnding:
    """Return the ending for a module from `load`, whose cfg states everything."""
    decodings = [head.decoding for head in declared.cfg_heads]
    for decoding in decodings:
        require_no_contradiction(options, decoding)
    if options.anchors:
        anchors = stated_anchors(options, evidence)
    else:
        anchors = read_anchors(declared, evidence)
    claims = [*anchors.claims, Claim(Fact.DECODING, Basis.READ, FROM_ITS_CFG)]
    heads = Heads(anchors.table, anchors.masks, decodings)
    return FoundEnding(Ending(evidence.heads, heads), evidence, claims)
