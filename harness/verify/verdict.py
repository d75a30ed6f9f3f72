"""Run both sides, and decide."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.causes import Cause, Difference
from harness.console import progress
from harness.engines.job import Description, Engine, Job
from harness.errors import EngineError
from harness.formats.network import Network
from harness.formats.weights import WeightsFile
from harness.sources.source import Source
from harness.verify import diagnose
from harness.verify.compare import compare
from harness.verify.onnx_side import OnnxSide
from harness.verify.result import ImageResult
from harness.verify.sides import Side, side_of
from harness.verify.staging import Staged
from harness.verify.tally import Tally

_NO_EVIDENCE = Difference(
    Cause.NO_EVIDENCE,
    None,
    "The network gave no box and no varying output that both sides could be compared on.",
    "Pass --images on which the model finds something.",
)


@dataclass
class Judgement:
    problem: Difference | None
    smallest_tolerance: float | None
    evidence: str
    notes: list[str]
    images: list[ImageResult]
    errors: dict[int, float]  # each compared layer's worst
    exponents: dict[int, float]  # as in `Side`


def judge(
    engine: Engine,
    job: Job,
    staged: list[Staged],
    source: Source,
    names: Sequence[str],
    tolerance: float,
    file: WeightsFile,
    side: Side | None = None,
) -> Judgement:
    """The source's differences fail the check even if no image shows them.

    `side` stands in for the source's own.
    """
    net = job.net
    tally = Tally(names, tolerance)
    known = min(source.differences, key=_position, default=None)
    notes = list(_engine_notes(net, engine.about))
    exponents: dict[int, float] = {}
    try:
        if len(source.params) == len(net.weighted):  # or there is nothing to compare with
            exponents = _run(engine, job, staged, source, side or side_of(source, net), tally)
    except EngineError as error:
        if not known:
            raise
        notes.append(f"The engine did not finish on this file. {error}")
    if known and tally.bad and (first := tally.bad.layer).index < _position(known):
        notes.append(
            f"Before the fault, {first} already differs, by {tally.errors[first.index]:.2g}."
        )
    return Judgement(
        problem=known or _problem(engine, job, source, file, tally),
        smallest_tolerance=_rounded_up(tally.needed) if tally.proven and not known else None,
        evidence=_evidence(job, tally),
        notes=notes,
        images=tally.images,
        errors=tally.errors,
        exponents=exponents,
    )


def judge_onnx(
    engine: Engine,
    job: Job,
    staged: list[Staged],
    source: Source,
    names: Sequence[str],
    file: WeightsFile,
    side: OnnxSide,
) -> Judgement:
    """The file has to agree with the engine, and in every row with the reference."""
    # The model's own code is not a side here, so it must not be blamed for other boxes.
    source = replace(source, binding=None)
    judgement = judge(engine, job, staged, source, names, side.tolerance, file, side)
    for image, error in zip(judgement.images, side.errors, strict=False):
        image.agrees &= error <= side.tolerance
    if judgement.smallest_tolerance is not None:
        judgement.smallest_tolerance = _rounded_up(max(judgement.smallest_tolerance, *side.errors))
    is_reference_finite = not judgement.problem or judgement.problem.cause != Cause.NOT_FINITE
    if side.fault and is_reference_finite:
        judgement.problem = side.fault
    elif judgement.problem and judgement.problem.cause == Cause.ENGINE:
        fix = "Let another engine judge the ONNX file, with --engine or --darknet PATH."
        judgement.problem = replace(judgement.problem, fix=fix)
    judgement.evidence += "; every output of the ONNX file"
    return judgement


def _engine_notes(net: Network, about: Description) -> Iterator[str]:
    yield from about.notes
    nms_kind = net.heads[-1].options.get("nms_kind", "default") if net.heads else "default"
    if nms_kind != "default" and not about.fork.has_nms_kind:
        yield f"Boxes were suppressed by plain IoU, since {about.fork.title} has no nms_kind."
    if about.fork.region_overlap and any(head.kind == "region" for head in net.heads):
        yield "OpenCV suppresses a region's boxes from an IoU of 0.4, and darknet from 0.45."


def _position(difference: Difference) -> float:
    return math.inf if difference.layer is None else difference.layer


def _run(
    engine: Engine, job: Job, staged: list[Staged], source: Source, side: Side, tally: Tally
) -> dict[int, float]:
    """Fill the tally, and return the largest exponents that PyTorch's side saw."""
    with progress("Comparing") as show:
        for i, outcome in enumerate(compare(engine, job, side, tally.tolerance)):
            tally.add(outcome, staged[i].result, staged[i].placement)
            tally.images.append(staged[i].result)
            show(f"{i + 1} of {len(staged)} images")
    image, scores = tally.best
    if tally.proven or tally.bad or tally.boxes_differ or source.differences or scores[0] < 1e-30:
        return side.exponents
    # Nothing reached the threshold, so ask the engine again for the strongest candidates.
    best = staged[job.images.index(image)]
    again = replace(job, images=[image], threshold=0.9 * float(scores[-1]))
    extra = replace(best.result)
    for outcome in compare(engine, again, side, tally.tolerance):
        tally.add(outcome, extra, best.placement)
    best.result.agrees, tally.weak = extra.agrees, extra.candidates_matched or extra.boxes_matched
    return side.exponents


def _problem(
    engine: Engine, job: Job, source: Source, file: WeightsFile, tally: Tally
) -> Difference | None:
    if tally.bad:
        return diagnose.explain(tally.bad, job, file, source.params, engine.about, tally.tolerance)
    if tally.boxes_differ:
        own_decoder = bool(source.binding and source.binding.decoder)
        return diagnose.explain_boxes(job.net, tally, engine.about.fork, own_decoder)
    return None if tally.proven else _NO_EVIDENCE


def _rounded_up(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    digit = 10.0 ** math.floor(math.log10(value := max(value, 1e-9)) - 1)
    return float(f"{math.ceil(value / digit) * digit:.2g}")


def _evidence(job: Job, tally: Tally) -> str:
    count = len(tally.images)
    text = (
        f"{len(tally.errors)} of {len(job.net.layers)} layers on {count} image{'s' * (count != 1)}"
    )
    if tally.weak:
        weak = f"the {tally.weak} strongest candidates were compared"
        return f"{text}; no box reached {job.threshold:g}, so {weak}"
    if job.net.heads:
        after = sum(image.boxes_matched for image in tally.images)
        text += f"; {after} box{'es' * (after != 1)} matched"
    before = sum(image.candidates_matched for image in tally.images)
    return f"{text} ({before} before suppression)" if before else text
