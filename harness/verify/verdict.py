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
_FAINTEST_SCORE = 1e-30  # near the end of float32's range, where a score proves nothing
_BELOW_THE_WEAKEST = 0.9  # times its score: a threshold that the weakest candidate clearly passes
_SMALLEST_REPORTED = 1e-9  # tolerance; far below float32's rounding


@dataclass
class Judgement:
    """What a run of both sides showed."""

    problem: Difference | None  # None if they agree
    smallest_tolerance: float | None  # that passes; None if none would
    evidence: str  # what was compared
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
    """Run the job in the engine beside PyTorch, and name the cause if they differ.

    A difference that the source already knows of fails the check even if no image shows it.
    `side` stands in for the source's own.
    """
    net = job.net
    tally = Tally(names, tolerance)
    known = min(source.differences, key=_position, default=None)
    notes = list(_engine_notes(net, engine.about))
    exponents: dict[int, float] = {}
    try:
        if len(source.params) == len(net.weighted):  # or there is nothing to compare with
            side = side or side_of(source, net)
            _compare_images(engine, job, staged, side, tally)
            if not known and _is_undecided(tally):
                _compare_strongest_candidates(engine, job, staged, side, tally)
            exponents = side.exponents
    except EngineError as error:
        if not known:
            raise
        notes.append(f"The engine did not finish on this file. {error}")
    if known and tally.bad and tally.bad.layer.index < _position(known):
        first = tally.bad.layer
        notes.append(
            f"Before the fault, {first} already differs, by {tally.errors[first.index]:.2g}."
        )
    could_pass = tally.has_evidence and not known
    return Judgement(
        problem=known or _problem(engine, job, source, file, tally),
        smallest_tolerance=_rounded_up(tally.smallest_tolerance) if could_pass else None,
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
    """Judge an ONNX file. It has to agree with the engine, and in every row with the reference."""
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
    """Say where this engine suppresses boxes otherwise than the cfg asks."""
    yield from about.notes
    nms_kind = net.heads[-1].options.get("nms_kind", "default") if net.heads else "default"
    if nms_kind != "default" and not about.fork.has_nms_kind:
        yield f"Boxes were suppressed by plain IoU, since {about.fork.title} has no nms_kind."
    if about.fork.region_overlap and any(head.kind == "region" for head in net.heads):
        yield "OpenCV suppresses a region's boxes from an IoU of 0.4, and darknet from 0.45."


def _position(difference: Difference) -> float:
    """Return its layer's index, to sort by. One without a layer comes last."""
    return math.inf if difference.layer is None else difference.layer


def _compare_images(
    engine: Engine, job: Job, staged: list[Staged], side: Side, tally: Tally
) -> None:
    with progress("Comparing") as show:
        for number, outcome in enumerate(compare(engine, job, side, tally.tolerance)):
            image = staged[number]
            tally.add(outcome, image.result, image.placement)
            tally.images.append(image.result)
            show(f"{number + 1} of {len(staged)} images")


def _is_undecided(tally: Tally) -> bool:
    """Whether nothing differed and no box matched, though a lower threshold would give some."""
    if tally.has_evidence or tally.bad or tally.boxes_differ:
        return False
    return bool(tally.strongest_scores[0] >= _FAINTEST_SCORE)


def _compare_strongest_candidates(
    engine: Engine, job: Job, staged: list[Staged], side: Side, tally: Tally
) -> None:
    """Run the most promising image again, at a threshold that its best candidates pass."""
    image = staged[job.images.index(tally.strongest_image)]
    threshold = _BELOW_THE_WEAKEST * float(tally.strongest_scores[-1])
    second_job = replace(job, images=[tally.strongest_image], threshold=threshold)
    second_result = replace(image.result)  # the reports keep the boxes of the user's threshold
    for outcome in compare(engine, second_job, side, tally.tolerance):
        tally.add(outcome, second_result, image.placement)
    image.result.agrees = second_result.agrees
    tally.weak_candidates = second_result.candidates_matched or second_result.boxes_matched


def _problem(
    engine: Engine, job: Job, source: Source, file: WeightsFile, tally: Tally
) -> Difference | None:
    """Explain what the run showed. None means agreement, which needs evidence."""
    if tally.bad:
        return diagnose.explain(tally.bad, job, file, source.params, engine.about, tally.tolerance)
    if tally.boxes_differ:
        own_decoder = bool(source.binding and source.binding.decoder)
        return diagnose.explain_boxes(job.net, tally, engine.about.fork, own_decoder)
    return None if tally.has_evidence else _NO_EVIDENCE


def _rounded_up(tolerance: float) -> float | None:
    """Round up to two significant digits, so that the printed value still passes."""
    if not math.isfinite(tolerance):
        return None
    tolerance = max(tolerance, _SMALLEST_REPORTED)
    second_digit = 10 ** math.floor(math.log10(tolerance) - 1)
    return float(f"{math.ceil(tolerance / second_digit) * second_digit:.2g}")


def _evidence(job: Job, tally: Tally) -> str:
    """Say what was compared, such as "22 of 22 layers on 4 images; 1 box matched"."""
    images = "1 image" if len(tally.images) == 1 else f"{len(tally.images)} images"
    text = f"{len(tally.errors)} of {len(job.net.layers)} layers on {images}"
    if tally.weak_candidates:
        compared = f"the {tally.weak_candidates} strongest candidates were compared"
        return f"{text}; no box reached {job.threshold:g}, so {compared}"
    if job.net.heads:
        after = sum(image.boxes_matched for image in tally.images)
        text += "; 1 box matched" if after == 1 else f"; {after} boxes matched"
    before = sum(image.candidates_matched for image in tally.images)
    if before:
        text += f" ({before} before suppression)"
    return text
