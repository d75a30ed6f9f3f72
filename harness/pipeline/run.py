"""The stages in order."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from harness.engines.choice import named_engine
from harness.engines.folders import scratch
from harness.engines.job import Engine
from harness.formats.outputs import guard, weights_output
from harness.formats.weights import WeightsFile
from harness.images import find_images
from harness.pipeline.comparison import heed_labels, our_engine, stage_job, stage_weights
from harness.pipeline.deployment import first_obstacle, plan_deployment
from harness.pipeline.findings import Findings, hashed_files
from harness.pipeline.onnx import run_onnx
from harness.pipeline.prediction import deployment_problem, predict_forks
from harness.pipeline.reference import open_reference
from harness.pipeline.request import Request
from harness.pipeline.resizing import at_requested_size
from harness.verify.diagnose import as_engine_reads
from harness.verify.rehearse import rehearse
from harness.verify.result import Result
from harness.verify.verdict import judge


def run(request: Request) -> Result:
    """Files are kept only if the result is not a failure."""
    if request.onnx:
        return run_onnx(request, request.onnx)
    images = find_images(request.images)
    outputs = request.reports.outputs
    inputs = [*request.inputs, *images]
    guard([*outputs, weights_output(request.output)] if request.output else outputs, inputs)

    wanted = replace(request.reference, images=tuple(images) if request.images else ())
    reference = open_reference(request, wanted)
    deployment = at_requested_size(plan_deployment(request, reference), request)
    if deployment.bundle:
        outputs += deployment.bundle.outputs
    guard(outputs, [*inputs, reference.names.file])

    own = named_engine(request.engine) if request.engine else None
    findings = Findings(request, reference, deployment, own.about if own else None)
    if _is_undeployable(findings):
        return findings.result()
    with scratch() as folder, ThreadPoolExecutor(1) as pool:
        file = stage_weights(findings, folder, reference.users_weights)
        files = pool.submit(hashed_files, findings, file.path)
        if engine := own or our_engine(findings):
            _compare(findings, engine, folder, images, file)
        else:
            _rehearse(findings)
        if not findings.problem:
            findings.portability = predict_forks(findings, file)
            findings.problem = deployment_problem(findings, findings.portability, own)
        heed_labels(findings)
        findings.files = files.result()
        if deployment.bundle and not findings.problem:
            deployment.bundle.write(lambda kept: kept.write(file.bytes.data), file.size)
    return findings.result()


def _is_undeployable(findings: Findings) -> bool:
    """Judge the user's own bytes, before a cleaner cfg of ours can hide their faults."""
    reference, deployment = findings.reference, findings.deployment
    net = reference.source.net
    found = findings.forecast(net if net is reference.users_net else None)
    findings.problem = first_obstacle(found, net, findings.request.target, findings.engine)
    if findings.problem:
        if net is reference.users_net:
            findings.deployment = replace(deployment, net=net, cfg_path=net.file)
        if not reference.source.differences:
            findings.portability = found
        findings.files = hashed_files(findings, findings.request.weights)
    return findings.problem is not None


def _compare(
    findings: Findings, engine: Engine, folder: Path, images: list[Path], file: WeightsFile
) -> None:
    request, reference = findings.request, findings.reference
    findings.engine = engine.about
    source = reference.source
    if reference.is_weights_alone:
        source = replace(source, params=as_engine_reads(source.params, engine.about))
    job, staged = stage_job(findings, folder, images)
    findings.judgement = judge(
        engine, job, staged, source, reference.names.labels, request.tolerance, file
    )
    findings.problem = findings.judgement.problem


def _rehearse(findings: Findings) -> None:
    source = findings.reference.source
    source.require_agreement()
    rehearse(source)
