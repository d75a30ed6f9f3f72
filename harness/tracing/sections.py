"""Where an export cuts the model's graph, and what the [yolo] sections there say."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from harness.console import listed
from harness.errors import BadInput, inapplicable
from harness.facts import Basis, Claim, Fact
from harness.formats.decoding import SCALE_SLACK, Decoding
from harness.formats.layer import dims
from harness.tracing.anchors import Anchors, Unsettled, given_anchors, read_anchors, tabled
from harness.tracing.attributes import declared_anchors
from harness.tracing.boxes.decoder import Decoder, UnreadableBoxes, clearly_makes_boxes
from harness.tracing.branches import JoinedHead, joinings
from harness.tracing.emit import Ending, Heads
from harness.tracing.evidence import KNOWN_FORMULAS, BoxEvidence, gather_evidence
from harness.tracing.family import yolov5_signs
from harness.tracing.head_layers import is_expressible
from harness.tracing.heads import FIRST_CLASS, possible_entries, raw_heads
from harness.tracing.model import Model
from harness.tracing.obstacles import require_convolutional
from harness.tracing.outputs import final_outputs, raw_outputs
from harness.tracing.readings import MOST_SHARE
from harness.tracing.record import Trace, Value

_V5_SCALE = 2.0  # YOLOv5's centres reach half a cell beyond their own


@dataclass(frozen=True)
class HeadOptions:
    """What the user said about the heads."""

    anchors: tuple[float, ...] = ()
    masks: tuple[tuple[int, ...], ...] = ()
    decode: str | None = None
    scale_xy: float | None = None
    softmax: bool | None = None  # over the classes; None where the user did not say
    raw: bool = False

    def __post_init__(self) -> None:
        if self.raw:
            inapplicable(
                "--raw writes no [yolo] section",
                anchors=self.anchors,
                decode=self.decode,
                scale_xy=self.scale_xy,
                softmax=self.softmax,
            )
        if len(self.anchors) % 2 or not all(map(_is_positive, self.anchors)):
            raise BadInput(
                "Expected --anchors to be pairs of widths and heights above 0, in pixels, found "
                f"{listed(self.anchors, 20)}."
            )
        if self.anchors and max(self.anchors) <= MOST_SHARE:
            raise BadInput(
                f"Expected --anchors in pixels, found none above {max(self.anchors):g}. Multiply "
                "shares of the image by its width and height."
            )
        if self.masks and not self.anchors:
            raise BadInput("--masks picks from --anchors. Pass both, or neither.")
        for mask in self.masks:
            if not mask or not all(isinstance(n, int | np.integer) and n >= 0 for n in mask):
                raise BadInput(
                    f"Expected whole numbers from 0 in each of --masks, found {list(mask)}."
                )
        if self.scale_xy is not None and not _is_positive(self.scale_xy):
            raise BadInput(f"Expected --scale-xy above 0, such as 1.05, found {self.scale_xy}.")


def _is_positive(number: float) -> bool:
    return 0 < number <= float(np.finfo(np.float32).max)


@dataclass
class Settled:
    """An ending, and what it rests on."""

    ending: Ending
    evidence: BoxEvidence | None = None
    claims: list[Claim] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_ending(model: Model, trace: Trace, options: HeadOptions) -> Settled:
    require_convolutional(trace)
    if options.raw:
        return Settled(Ending(raw_outputs(trace), is_raw=True))
    heads = raw_heads(trace)
    makes_boxes = clearly_makes_boxes(trace, heads)
    if not _look_like_heads(heads) and not makes_boxes:
        if options.anchors:
            shapes = listed([dims(head.shape[1:]) for head in heads]) or "none"
            raise BadInput(
                "--anchors is for a model whose last convolutions have anchors × (5 + classes) "
                f"channels, found {shapes}. Leave it out."
            )
        return _plain_ending(trace, heads, options)
    try:
        evidence = gather_evidence(model, trace, heads)
    except UnreadableBoxes:
        if makes_boxes or options.anchors or declared_anchors(model.module, trace, heads):
            raise
        return _plain_ending(trace, heads, options)
    evidence.is_drafted = True
    evidence.order_is_given = bool(options.masks)
    if evidence.decoder:
        return _measured_ending(evidence, evidence.decoder, options)
    if options.anchors or evidence.declared:
        return _raw_ending(evidence, options)
    return _plain_ending(trace, heads, options)


def _look_like_heads(convolutions: list[Value]) -> bool:
    return bool(possible_entries(convolutions) or joinings(convolutions))


def _plain_ending(trace: Trace, convolutions: list[Value], options: HeadOptions) -> Settled:
    ends = final_outputs(trace)
    if len(convolutions) > 1 and len(ends) > 1 and _look_like_heads(convolutions):
        raise BadInput(
            f"Found no anchors for the model's {len(ends)} outputs. For a YOLO, pass --anchors. "
            "To get the outputs as they are, with no [yolo] section, pass --raw."
        )
    if not ends:
        raise BadInput("The model returns nothing that it computed from its input. Check forward.")
    if options.decode or options.scale_xy or options.softmax is not None:
        raise BadInput(
            "--decode, --scale-xy and --softmax are for a YOLO, and the model has no anchors. "
            "Pass --anchors, or leave them out."
        )
    settled = Settled(Ending(ends))
    if len(ends) == 1 and math.prod(ends[0].shape[2:]) > 1:
        settled.notes.append("The output is a map. For a YOLO head, pass --anchors.")
    return settled


def _given(options: HeadOptions, evidence: BoxEvidence) -> Anchors:
    table = np.reshape(options.anchors, (-1, 2)).astype(float)
    masks = [[int(row) for row in mask] for mask in options.masks]
    return given_anchors(table, masks, evidence)


def _measured_ending(evidence: BoxEvidence, decoder: Decoder, options: HeadOptions) -> Settled:
    """Given anchors are written as they are, and the comparison with the model judges them."""
    if not decoder.heads:
        raise _no_section(evidence, KNOWN_FORMULAS)
    _require_expressible(evidence, decoder.heads)
    for decoding in decoder.heads:
        _require_no_contradiction(options, decoding)
    if options.anchors:
        anchors = _given(options, evidence)
    else:
        anchors = tabled([decoding.anchors for decoding in decoder.heads])
    heads = Heads(anchors.table, anchors.masks, decoder.heads)
    return Settled(Ending(evidence.heads, heads), evidence)


def _require_expressible(evidence: BoxEvidence, decodings: list[Decoding]) -> None:
    if not all(map(is_expressible, evidence.heads, decodings)):
        fix = "For its softmax over classes, write a cfg with [region], and use `check`."
        raise _no_section(evidence, fix)


def _no_section(evidence: BoxEvidence, fix: str) -> BadInput:
    place = evidence.trace.ops[-1].place()
    return BadInput(f"{place}: no [yolo] section decodes boxes as this model does. {fix}")


def _require_no_contradiction(options: HeadOptions, measured: Decoding) -> None:
    if measured.bins or measured.linear_centres:
        reason = "the model has no anchors, and decodes its own boxes"
        inapplicable(
            reason, anchors=options.anchors, decode=options.decode, scale_xy=options.scale_xy
        )
    if options.softmax not in (None, measured.softmax):
        raise BadInput(
            f"--{'' if options.softmax else 'no-'}softmax contradicts the model, which computes "
            "its own class scores. Leave it out."
        )
    formula = "v5" if measured.v5 else "v3"
    if options.decode not in (None, formula):
        raise BadInput(
            f"--decode {options.decode} contradicts the model, which decodes its own boxes as "
            f"{formula}. Leave it out."
        )
    if options.scale_xy and abs(options.scale_xy - measured.scale) > SCALE_SLACK:
        raise BadInput(
            f"--scale-xy {options.scale_xy:g} contradicts the model, whose own boxes have "
            f"{measured.scale:g}. Leave it out."
        )


def _raw_ending(evidence: BoxEvidence, options: HeadOptions) -> Settled:
    questions = [
        "" if options.decode else _decoding_question(evidence),
        "" if options.softmax is not None else _softmax_question(evidence),
    ]
    question = " ".join(filter(None, questions))
    try:
        if evidence.declared and not options.anchors:
            anchors = read_anchors(evidence.declared, evidence)
        else:
            anchors = _given(options, evidence)
    except Unsettled as error:  # ask everything at once
        raise BadInput(f"{error} {question}".strip()) from None
    if question:
        raise BadInput(question)
    v5 = options.decode == "v5"
    scale = float(options.scale_xy or (_V5_SCALE if v5 else 1.0))
    decodings = [Decoding(own, scale, v5, bool(options.softmax)) for own in anchors.by_head]
    _require_expressible(evidence, decodings)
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
