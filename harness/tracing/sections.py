"""Where an export cuts the model's graph, and what the [yolo] sections there say."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.decoding import SCALE_SLACK, Decoding
from harness.formats.layer import dims
from harness.tracing.anchors import Anchors, Unsettled, given_anchors, read_anchors, tabled
from harness.tracing.attributes import Declared, declared_anchors
from harness.tracing.boxes.decoder import Decoder, UnreadableBoxes, clearly_makes_boxes
from harness.tracing.emit import Heads
from harness.tracing.evidence import KNOWN_FORMULAS, BoxEvidence, gather_evidence
from harness.tracing.family import yolov5_signs
from harness.tracing.heads import possible_entries, raw_heads
from harness.tracing.loaded import FROM_ITS_CFG, require_yolo_heads
from harness.tracing.model import Model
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

    def __post_init__(self) -> None:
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
class Ending:
    ends: list[Value]
    heads: Heads | None = None  # None for a classifier or a map
    evidence: BoxEvidence | None = None
    claims: list[Claim] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_ending(model: Model, trace: Trace, options: HeadOptions) -> Ending:
    heads = raw_heads(trace)
    require_yolo_heads(model.module, trace, heads)
    if not possible_entries(heads):
        if options.anchors:
            shapes = listed([dims(head.shape[1:]) for head in heads]) or "none"
            raise BadInput(
                "--anchors is for a model whose last convolutions have anchors × (5 + classes) "
                f"channels, found {shapes}. Leave it out."
            )
        return _plain_ending(trace, options)
    try:
        evidence = gather_evidence(model, trace, heads)
    except UnreadableBoxes:
        has_anchors = options.anchors or declared_anchors(model.module, trace, heads)
        if has_anchors or clearly_makes_boxes(trace, heads):
            raise
        return _plain_ending(trace, options)
    evidence.is_drafted = True
    evidence.order_is_given = bool(options.masks)
    if evidence.decoder:
        return _measured_ending(evidence, evidence.decoder, options)
    if evidence.declared and evidence.declared.cfg_heads:
        return _loaded_ending(evidence, evidence.declared, options)
    if options.anchors or evidence.declared:
        return _raw_ending(evidence, options)
    return _plain_ending(trace, options)


def _plain_ending(trace: Trace, options: HeadOptions) -> Ending:
    if len(trace.outputs) != 1:
        raise BadInput(
            f"Found no anchors for the model's {len(trace.outputs)} outputs. For a YOLO, return "
            "its raw heads and pass --anchors. Any other model has to return one tensor."
        )
    if options.decode or options.scale_xy:
        raise BadInput(
            "--decode and --scale-xy are for a YOLO, and the model has no anchors. "
            "Pass --anchors, or leave them out."
        )
    ending = Ending(trace.outputs)
    if math.prod(trace.outputs[0].shape[2:]) > 1:
        ending.notes.append("The output is a map. For a YOLO head, pass --anchors.")
    return ending


def _given(options: HeadOptions, evidence: BoxEvidence) -> Anchors:
    table = np.reshape(options.anchors, (-1, 2)).astype(float)
    masks = [[int(row) for row in mask] for mask in options.masks]
    return given_anchors(table, masks, evidence)


def _measured_ending(evidence: BoxEvidence, decoder: Decoder, options: HeadOptions) -> Ending:
    """Given anchors are written as they are, and the comparison with the model judges them."""
    if not decoder.heads or decoder.scores.softmax:
        place = evidence.trace.ops[-1].place()
        fix = KNOWN_FORMULAS
        if decoder.heads:
            fix = "For its softmax over classes, write a cfg with [region], and use `check`."
        raise BadInput(f"{place}: no [yolo] section decodes boxes as this model does. {fix}")
    for decoding in decoder.heads:
        _require_no_contradiction(options, decoding)
    if options.anchors:
        anchors = _given(options, evidence)
    else:
        anchors = tabled([decoding.anchors for decoding in decoder.heads])
    return Ending(evidence.heads, Heads(anchors.table, anchors.masks, decoder.heads), evidence)


def _require_no_contradiction(options: HeadOptions, measured: Decoding) -> None:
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


def _loaded_ending(evidence: BoxEvidence, declared: Declared, options: HeadOptions) -> Ending:
    """For a module from `load`, whose cfg states everything."""
    decodings = [head.decoding for head in declared.cfg_heads]
    for decoding in decodings:
        _require_no_contradiction(options, decoding)
    anchors = _given(options, evidence) if options.anchors else read_anchors(declared, evidence)
    claims = [*anchors.claims, Claim(Fact.DECODING, Basis.READ, FROM_ITS_CFG)]
    return Ending(evidence.heads, Heads(anchors.table, anchors.masks, decodings), evidence, claims)


def _raw_ending(evidence: BoxEvidence, options: HeadOptions) -> Ending:
    question = "" if options.decode else _decoding_question(evidence)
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
    decodings = [Decoding(own, scale, v5) for own in anchors.by_head]
    detail = f"as in YOLOv{5 if v5 else 3}, with scale_x_y={scale:g}"
    claim = Claim(Fact.DECODING, Basis.GIVEN, detail)
    if not options.decode:
        changes = "--decode" if options.scale_xy else "--decode and --scale-xy"
        claim = replace(claim, basis=Basis.GUESSED, detail=f"{detail}; see {changes}")
    heads = Heads(anchors.table, anchors.masks, decodings)
    return Ending(evidence.heads, heads, evidence, [*anchors.claims, claim])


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
