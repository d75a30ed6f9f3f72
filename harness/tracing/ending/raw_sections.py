"""The [yolo] sections for a model that returns raw heads, from the options and its attributes.

No run can show how such heads are decoded. So the user is asked wherever a guess could be wrong.
"""

from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.decoding import V5_SCALE, Decoding
from harness.formats.head_layout import FIRST_CLASS
from harness.tracing.ending.anchors import AmbiguousAnchors, Anchors, read_anchors
from harness.tracing.ending.endings import Ending, FoundEnding, Heads, require_expressible
from harness.tracing.ending.head_options import HeadOptions, stated_anchors
from harness.tracing.heads.branches import JoinedHead
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.family import yolov5_signs


def raw_ending(evidence: BoxEvidence, options: HeadOptions) -> FoundEnding:
    """Return the ending for raw heads, or raise BadInput with every open question at once."""
    questions = _open_questions(evidence, options)
    try:
        if evidence.declared and not options.anchors:
            anchors = read_anchors(evidence.declared, evidence)
        else:
            anchors = stated_anchors(options, evidence)
    except AmbiguousAnchors as error:
        raise BadInput(" ".join([str(error), *questions])) from None
    if questions:
        raise BadInput(" ".join(questions))

    is_v5 = options.decode == "v5"
    default_scale = V5_SCALE if is_v5 else 1.0
    scale = float(options.scale_xy or default_scale)
    decodings = [Decoding(own, scale, is_v5, bool(options.softmax)) for own in anchors.by_head]
    require_expressible(evidence, decodings)
    _require_anchor_count(evidence, anchors)
    heads = Heads(anchors.table, anchors.masks, decodings)
    claims = [*anchors.claims, _decoding_claim(evidence, options, decodings[0])]
    return FoundEnding(Ending(evidence.heads, heads), evidence, claims)


def _decoding_claim(evidence: BoxEvidence, options: HeadOptions, decoding: Decoding) -> Claim:
    """Describe the decoding, as given if the user passed --decode, and otherwise as guessed."""
    family = "YOLOv5" if decoding.v5 else "YOLOv3"
    detail = f"as in {family}, with scale_x_y={decoding.scale:g}"
    if decoding.softmax:
        detail += " and a softmax over the classes"
    if isinstance(evidence.heads[0], JoinedHead):
        detail += "; each branch is taken to hold its anchors in turn"
    if options.decode:
        return Claim(Fact.DECODING, Basis.GIVEN, detail)
    flags = "--decode" if options.scale_xy else "--decode and --scale-xy"
    return Claim(Fact.DECODING, Basis.GUESSED, f"{detail}; see {flags}")


def _require_anchor_count(evidence: BoxEvidence, anchors: Anchors) -> None:
    """Refuse a mask with another number of anchors than its head's branches hold."""
    for head, mask in zip(evidence.heads, anchors.masks, strict=True):
        if isinstance(head, JoinedHead) and len(mask) != head.joining.anchors:
            raise BadInput(
                f"{head.op.place()}: expected {head.joining.anchors} anchors for this head's "
                f"branches, found {len(mask)}. Check --anchors and --masks."
            )


def _open_questions(evidence: BoxEvidence, options: HeadOptions) -> list[str]:
    """Return what the user still has to say about the formulas."""
    questions = []
    if not options.decode and (signs := yolov5_signs(evidence)):
        questions.append(
            f"The model returns raw heads, and has {' and '.join(signs)}, like the YOLOv5 family. "
            "Add --decode v5 if your code takes a box's size as (2 · sigmoid)² · anchor, or "
            "--decode v3 if as exp · anchor."
        )
    if options.softmax is None and _may_take_softmax(evidence):
        questions.append(
            "The model returns its classes' logits in a branch of their own. Add --softmax if your "
            "code takes a softmax over them, as Yolo-FastestV2 does, or --no-softmax if a sigmoid."
        )
    return questions


def _may_take_softmax(evidence: BoxEvidence) -> bool:
    """Whether the classes' logits have a branch of their own, where a softmax is common too."""
    head = evidence.heads[0]
    if not isinstance(head, JoinedHead):
        return False
    if evidence.layouts and evidence.layouts[0].has_sigmoid[FIRST_CLASS]:
        return False
    return head.joining.classes != 1 or head.joining.shares_classes
