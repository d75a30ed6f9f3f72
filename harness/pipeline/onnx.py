"""The stages for an ONNX file, which we write or which another converter wrote."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch

from harness.causes import Cause, Difference
from harness.engines.choice import Unsupported, named_engine
from harness.engines.folders import scratch
from harness.engines.job import Engine
from harness.engines.onnx_runtime import OnnxModel
from harness.errors import BadInput
from harness.files import sha256, write_bytes
from harness.forks.support import misreadings
from harness.formats.layer import dims
from harness.formats.onnx_layout import from_extra
from harness.formats.outputs import guard
from harness.formats.weights import WeightsFile
from harness.images import find_images
from harness.onnx_writer import onnx_output, require_writable, to_onnx
from harness.pipeline.comparison import check_against_labels, our_engine, stage_job, stage_weights
from harness.pipeline.deployment import NOT_KEPT, Deployment
from harness.pipeline.findings import hashed_files
from harness.pipeline.onnx_findings import OnnxFindings
from harness.pipeline.reference import open_reference
from harness.pipeline.request import OnnxFile, Request
from harness.verify.decoding_faults import CONVERT_AGAIN
from harness.verify.diagnose import as_engine_reads, gain_drift
from harness.verify.dry_run import dry_run
from harness.verify.onnx_side import OnnxSide
from harness.verify.result import Result
from harness.verify.verdict import judge, judge_onnx

_ROUNDING = 1e-6  # of a filter's gain, in float32


def run_onnx(request: Request, onnx: OnnxFile) -> Result:
    """Run the stages. A file of ours is kept only if the result is not a failure."""
    for package in ("onnx", "onnxruntime"):  # before any slow work
        from_extra(package)
    images = find_images(request.images)
    outputs = request.reports.outputs + ([onnx_output(onnx.path)] if onnx.is_ours else [])
    inputs = [*request.inputs, *images]
    guard(outputs, inputs)
    theirs = None
    if onnx.is_ours:
        require_writable(request.network(), onnx.raw_heads)
    else:
        theirs = _open_theirs(request, onnx.path)
        _, height, width = theirs.shape
        request = replace(request, size=(width, height))

    reference = open_reference(request, request.reference_on(images))
    guard(outputs, [*inputs, reference.names.file])
    net = reference.source.net
    deployment = Deployment(net, net.file, reference.names.deployed, None)
    findings = OnnxFindings(request, reference, deployment, None, theirs=theirs)
    if onnx.is_ours:
        reference.source.require_agreement()
    elif reference.source.differences:  # there is nothing sound to compare the file with
        findings.problem = reference.source.differences[0]
        return findings.result()

    _check_and_keep(findings, onnx, images)
    result = findings.result()
    result.versions["onnxruntime"] = from_extra("onnxruntime").__version__
    return result


def _check_and_keep(findings: OnnxFindings, onnx: OnnxFile, images: list[Path]) -> None:
    """Write our file into a scratch folder or take theirs, judge it, and keep ours if it passes."""
    engine = _engine(findings)
    with scratch() as folder:
        model = findings.theirs or _write_ours(findings, folder / "model.onnx", onnx.raw_heads)
        _compare(findings, model, engine, folder, images)
        findings.problem = findings.problem or _other_names(model, findings.reference.names.labels)
        check_against_labels(findings)
        is_lost = onnx.is_ours and findings.problem is not None
        findings.files = hashed_files(findings, findings.request.weights)
        path = NOT_KEPT if is_lost else str(onnx.path)
        findings.files["onnx"] = {"path": path, "sha256": sha256(model.path)}
        if onnx.is_ours and not findings.problem:
            write_bytes(onnx.path, model.path.read_bytes())


def _open_theirs(request: Request, path: Path) -> OnnxModel:
    """Open another converter's file, which is checked at its own size whatever the cfg says."""
    shape = request.network().shape
    model = OnnxModel(path, shape)
    if model.shape[0] != shape[0] or (request.size and model.shape != shape):
        raise BadInput(
            f"{path}: expected an input of {dims(shape)}, as channels×height×width, found "
            f"{dims(model.shape)}. Pass the model's own cfg, and no other size."
        )
    return model


def _write_ours(findings: OnnxFindings, path: Path, raw_heads: bool) -> OnnxModel:
    source = findings.reference.source
    labels = findings.reference.names.labels
    path.write_bytes(to_onnx(source.net, source.params, labels, findings.fit, raw_heads))
    return OnnxModel(path)


def _engine(findings: OnnxFindings) -> Engine | None:
    """Return the engine that judges the file: the user's, or else ours."""
    settings = findings.request.engine
    own = named_engine(settings) if settings else None
    if own and (wrong := misreadings(findings.deployment.net, own.about.fork)):
        raise Unsupported(f"{wrong[0].message} So it cannot judge this file. Name another engine.")
    return own or our_engine(findings)


def _compare(
    findings: OnnxFindings,
    model: OnnxModel,
    engine: Engine | None,
    folder: Path,
    images: list[Path],
) -> None:
    """Compare the file with the engine and with our reference, or with the reference only."""
    source = findings.reference.source
    tolerance = findings.request.tolerance
    side = OnnxSide(source.net, source.params, model, tolerance)
    job, staged = stage_job(findings, folder, images)
    if not engine:
        if source.binding:
            dry_run(source)
        for image in job.images:
            side.run(torch.from_numpy(job.input(image)), lambda layer, y: None)
        findings.problem = side.fault
        return
    findings.engine = engine.about
    file = stage_weights(findings, folder, _weights_as_they_are(findings, engine))
    labels = findings.reference.names.labels
    if source.binding:  # first show that the weights are the model's
        findings.judgement = judge(engine, job, deepcopy(staged), source, labels, tolerance, file)
        findings.problem = findings.judgement.problem
        if findings.problem:
            return
    findings.reached_the_file = True
    findings.judgement = judge_onnx(engine, job, staged, source, labels, file, side)
    findings.problem = findings.judgement.problem


def _weights_as_they_are(findings: OnnxFindings, engine: Engine) -> WeightsFile | None:
    """Return the user's weights, if the engine's batch norm reads them as training meant.

    Otherwise the engine needs a conversion, in which every fork's batch norm computes the same.
    """
    users = findings.reference.users_weights
    source = findings.reference.source
    about = engine.about
    read = as_engine_reads(source.params, about)
    if not users or gain_drift(source.net, read, source.params, len(source.net.layers)) < _ROUNDING:
        return users
    findings.notes.append(
        "Darknet trains with a batch norm that divides by sqrt(variance + 1e-05), and "
        f"{about.fork.title} divides by {about.fork.norm_divisor(about.cuda)}. So it ran a copy of "
        "the weights that is rescaled to give the trained function."
    )
    return None


def _other_names(model: OnnxModel, labels: list[str]) -> Difference | None:
    """Find a name that belongs to another class. A new name may just be a translation."""
    for number, (found, wanted) in enumerate(zip(model.names, labels, strict=False)):
        if found != wanted and found in labels:
            message = f"{model.path}: it calls class {number} {found!r}, and not {wanted!r}."
            return Difference(Cause.NAMES, None, message, CONVERT_AGAIN)
    return None
