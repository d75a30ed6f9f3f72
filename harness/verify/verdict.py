"""One check from start to end: stage the files, compare, and decide."""

import math
import platform
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import torch

from harness import images
from harness.console import progress
from harness.engines.job import WEIGHTS, Engine, Job
from harness.errors import BadInput, EngineError
from harness.files import sha256
from harness.formats.forks import TITLES, loader_note
from harness.formats.kinds import CV, A, H
from harness.formats.layer import Difference
from harness.formats.weights import WeightsFile
from harness.source import Source
from harness.verify import diagnose
from harness.verify.compare import compare
from harness.verify.result import ImageResult, LayerResult, Result
from harness.verify.sides import CfgSide, ModelSide, Side
from harness.verify.tally import Tally


@dataclass
class Staged:
    result: ImageResult
    placement: images.Placement


def stage_images(job: Job, paths: Sequence[Path], fit: str) -> list[Staged]:
    if fit not in images.FITS:
        raise BadInput(f"Expected --fit {' or '.join(images.FITS)}, found {fit!r}.")
    staged = []
    with progress("Reading images") as show:
        for path in paths:
            show(path.name)
            pixels, at = images.fit(path, job.net.shape, fit)
            job.add_image(pixels)
            how = f"{fit} to {at.scaled[0]}×{at.scaled[1]} at ({at.offset[0]}, {at.offset[1]})"
            staged.append(Staged(ImageResult(str(path), sha256(path), at.size, how), at))
    return staged


def verify(
    engine: Engine,
    job: Job,
    staged: list[Staged],
    source: Source,
    names: Sequence[str],
    tolerance: float,
    file: WeightsFile,
    fault: Difference | None = None,
) -> Result:
    """`fault` is what is already known to be wrong with the file."""
    net, about = job.net, engine.about
    (job.folder / WEIGHTS).symlink_to(file.path.absolute())
    known = sorted(
        filter(None, [fault, *source.differences]),
        key=lambda d: math.inf if d.layer is None else d.layer,
    )
    side: Side = ModelSide(net, source.binding) if source.binding else CfgSide(net, source.params)
    result = Result(
        "fail",
        about.name,
        about.fork,
        about.cuda,
        "model" if source.binding else "cfg",
        tolerance,
        job.threshold,
    )
    result.audit, result.notes = (
        source.audit,
        [*source.notes, *about.notes, *_engine_notes(job, about.fork)],
    )
    tally, weak = Tally(names, tolerance), 0
    with ThreadPoolExecutor(1) as pool:
        paths = {"weights": file.path} | (
            {"checkpoint": source.checkpoint.path} if source.checkpoint else {}
        )
        hashes = {role: pool.submit(sha256, path) for role, path in paths.items()}
        try:
            if len(source.params) == len(net.weighted):  # or there is nothing to compare with
                _run(engine, job, side, staged, tally, result)
            if net.heads and not (known or tally.bad or tally.boxes_differ or _strong(result)):
                weak = _weak_boxes(engine, job, side, staged, tally)
        except EngineError as error:
            if not known:
                raise
            result.notes.append(f"The engine did not finish on this file. {error}")
    result.files = {
        role: {"path": str(paths[role]), "sha256": h.result()} for role, h in hashes.items()
    }
    result.boxes_matched = sum(image.boxes_matched for image in result.images)
    for layer in net.layers:
        key = source.params[layer.index].key or None if layer.index in source.params else None
        offset = file.offset(layer) if layer.arrays else None
        result.layers.append(
            LayerResult(
                layer.index, layer.kind, layer.line(), key, offset, tally.errors.get(layer.index)
            )
        )
    result.evidence = _evidence(result, job, tally, weak)
    result.versions = {
        "darknet-harness": version("darknet-harness"),
        "engine": about.build,
        "python": platform.python_version(),
        **{module.__name__: str(module.__version__) for module in (torch, np, cv2)},
    }
    proven = bool(_strong(result) or weak) if net.heads else tally.varied
    if known:
        problem: Difference | None = known[0]
    elif tally.bad:
        problem = diagnose.explain(tally.bad, job, file, source.params, about, tolerance)
    else:
        problem = (
            _box_problem(job, tally, about.fork, source)
            if tally.boxes_differ
            else None
            if proven
            else _NO_EVIDENCE
        )
    if not known and proven and math.isfinite(tally.needed):
        digit = 10.0 ** math.floor(math.log10(max(tally.needed, 1e-9)) - 1)
        result.smallest_tolerance = float(f"{math.ceil(tally.needed / digit) * digit:.2g}")
    if problem:
        result.cause, result.first_bad_layer = problem.cause, problem.layer
        result.message, result.fix = problem.message, problem.fix
    else:
        result.verdict = "pass"
    return result


_NO_EVIDENCE = Difference(
    "no-evidence",
    None,
    "The network gave no box and no varying output that both sides could be compared on.",
    "Pass --images on which the model finds something.",
)


def _strong(result: Result) -> int:
    return sum(image.candidates_matched or image.boxes_matched for image in result.images)


def _run(
    engine: Engine, job: Job, side: Side, staged: list[Staged], tally: Tally, result: Result
) -> None:
    with progress("Comparing") as show:
        for i, outcome in enumerate(compare(engine, job, side, tally.tolerance)):
            tally.add(outcome, staged[i].result, staged[i].placement)
            result.images.append(staged[i].result)
            show(f"{i + 1} of {len(staged)} images")


def _weak_boxes(engine: Engine, job: Job, side: Side, staged: list[Staged], tally: Tally) -> int:
    """Nothing reached the threshold, so ask the engine again for the strongest candidates."""
    image, scores = tally.best
    if not image or scores[0] < 1e-30:
        return 0
    original = staged[job.images.index(image)]
    again, matched = replace(job, images=[image], threshold=0.9 * float(scores[-1])), 0
    for outcome in compare(engine, again, side, tally.tolerance):
        extra = replace(original.result)
        tally.add(outcome, extra, original.placement)
        original.result.agrees = extra.agrees
        matched = extra.candidates_matched or extra.boxes_matched
    return matched


def _box_problem(job: Job, tally: Tally, fork: str, source: Source) -> Difference:
    if not tally.errors:
        message = f"The boxes differ, and {TITLES[fork]} gave no layers to show where that begins."
        return Difference("unknown", None, message, "Check the same files with --engine auto.")
    if tally.candidates_differ and source.binding and source.binding.decoder:
        head = job.net.heads[0]
        message = (
            f"{head.place()}: every layer agrees, but the model decodes other boxes from them."
        )
        return Difference(
            "box-decoding", head.index, message, "Check anchors, mask, scale_x_y and new_coords."
        )
    step = "decodes" if tally.candidates_differ else "suppresses"
    message = (
        f"Every layer agrees, so this is the doing of {TITLES[fork]}: it {step} boxes differently."
    )
    return Difference("engine", None, message, "Deploy on another engine.")


def _evidence(result: Result, job: Job, tally: Tally, weak: int) -> str:
    parts = [f"{len(tally.errors)} of {len(job.net.layers)} layers on {len(result.images)} images"]
    if weak:
        parts.append(
            f"no box reached {job.threshold:g}, so the {weak} strongest candidates were compared"
        )
    elif job.net.heads:
        before = sum(image.candidates_matched for image in result.images)
        parts.append(
            f"{result.boxes_matched} boxes matched"
            + f" ({before} before suppression)" * bool(before)
        )
    return "; ".join(parts)


def _engine_notes(job: Job, fork: str) -> list[str]:
    net, notes = job.net, []
    if net.shape[0] != 3:
        notes.append(loader_note(net.shape[0]))
    if (
        net.heads
        and fork not in (A, H)
        and net.heads[-1].options.get("nms_kind", "default") != "default"
    ):
        notes.append(f"Boxes were suppressed by plain IoU, since {TITLES[fork]} has no nms_kind.")
    if fork == CV and any(head.kind == "region" for head in net.heads):
        notes.append(
            "OpenCV suppresses a region's boxes from an IoU of 0.4, and darknet from 0.45."
        )
    return notes
