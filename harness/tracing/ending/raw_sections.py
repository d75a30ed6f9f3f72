"""The [yolo] sections for raw heads, which rest on options and attributes. Guesses are asked."""

from dataclasses import replace

from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.decoding import Decoding
from harness.tracing.ending.anchors import Anchors, Unsettled, read_anchors
from harness.tracing.ending.endings import Ending, Heads, Settled, require_expressible
from harness.tracing.ending.head_options import HeadOptions, stated_anchors
from harness.tracing.heads.branches import JoinedHead
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.family import yolov5_signs
from harness.tracing.heads.grids import FIRST_CLASS

_V5_SCALE = 2.0  # YOLOv5's centres reach half a cell beyond their own


def raw_ending(evidence: BoxEvidence, options: HeadOptions) -> Settled:
    questions = [
        "" if options.decode else _decoding_question(evidence),
        "" if options.softmax is not None else _softmax_question(evidence),
    ]
    question = " ".join(filter(None, questions))
    try:
        if evidence.declared and not options.anchors:
            anchors = read_anchors(evidence.declared, evidence)
        else:
            anchors = stated_anchors(options, evidence)
    except Unsettled as error:  # ask everything at once
        raise BadInput(f"{error} {question}".strip()) from None
    if question:
        raise BadInput(question)
    v5 = options.decode == "v5"
    scale = float(options.scale_xy or (_V5_SCALE if v5 else 1.0))
    decodings = [Decoding(own, scale, v5, bool(options.softmax)) for own in anchors.by_head]
    require_expressible(evidence, decodings)
    _require_anchor_count(evidence, anchors)
    detail = f"as in YOLOv{5 if v5 else 3}, with scale_x_y={scale:g}"
    if options.softmax:
        detail += " and a softmax over the classes"
    if isinstance(evidence.heads[0], JoinedHead):
        detail += "; each branch is taken to hold its anchors in turn"
    claim = Claim(Fact.DECODING, Basis.GIVEN, detail)
    if not options.decode:
        changes = "--decode" if options.scale_xy else "--decode and --scale-xy"
        claim = replace(claim, basis=Basis.GUESSED, detail=f"{detail}; see {changes}")
    heads = Heads(anchors.table, anchors.masks, decodings)
    return Settled(Ending(evidence.heads, heads), evidence, [*anchors.claims, claim])


def _require_anchor_count(evidence: BoxEvidence, anchors: Anchors) -> None:
    for head, mask in zip(evidence.heads, anchors.masks, strict=True):
        if isinstance(head, JoinedHead) and len(mask) != head.joining.anchors:
            raise BadInput(
                f"{head.op.place()}: expected {head.joining.anchors} anchors for this head's "
                f"branches, found {len(mask)}. Check --anchors and --masks."
            )


def _softmax_question(evidence: BoxEvidence) -> str:
    """Empty unless the classes have a branch of their own, where both formulas are common."""
    head = evidence.heads[0]
    if not isinstance(head, JoinedHead):
        return ""
    if evidence.layouts and evidence.layouts[0].squashed[FIRST_CLASS]:
        return ""
    if head.joining.classes == 1 and not head.joining.shares_classes:
        return ""
    return (
        "The model returns its classes' logits in a branch of their own. Add --softmax if your "
        "code takes a softmax over them, as Yolo-FastestV2 does, or --no-softmax if a sigmoid."
    )


def _decoding_question(evidence: BoxEvidence) -> str:
    """Empty where nothing speaks against YOLOv3's decoding."""
    signs = yolov5_signs(evidence)
    if not signs:
        return ""
    return (
        f"The model returns raw heads, and has {' and '.join(signs)}, like the YOLOv5 family. "
        "Add --decode v5 if your code takes a box's size as (2 · sigmoid)² · anchor, or "
        "--decode v3 if as exp · anchor."
    )
