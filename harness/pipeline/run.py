"""The stages of `check` and `export`, in order. Start reading here."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from harness.engines.choice import named_engine
from harness.engines.folders import scratch
from harness.engines.job import Engine
from harness.formats.outputs import guard, weights_output
from harness.formats.weights import WeightsFile
from harness.images import find_images
from harness.pipeline.comparison import check_against_labels, our_engine, stage_job, stage_weights
from harness.pipeline.deployment import first_obstacle, plan_deployment
from harness.pipeline.findings import Findings, hashed_files
from harness.pipeline.onnx import run_onnx
from harness.pipeline.prediction import deployment_problem, predict_forks
from harness.pipeline.reference import open_reference
from harness.pipeline.request import Request
from harness.pipeline.resizing import at_requested_size
from harness.verify.diagnose import as_engine_reads
from harness.verify.dry_run import dry_run
from harness.verify.result import Result
from harness.verify.verdict import judge


def run(request: Request) -> Result:
    """Read the reference, plan the files, compare in an engine, and predict the other forks.

    Files are kept only if the result is not a failure.
    """
    if request.onnx:
        return run_onnx(request, request.onnx)
    images = find_images(request.images)
    outputs = request.reports.outputs
    inputs = [*request.inputs, *images]
    # Refuse a dangerous output before any slow work, and again once all the files are known.
    guard([*outputs, weights_output(request.output)] if request.output else outputs, inputs)

    reference = open_reference(request, request.reference_on(images))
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
        files = pool.submit(hashed_files, findings, file.path)  # while the engine runs
        if engine := own or our_engine(findings):
            _compare(findings, engine, folder, images, file)
        else:
            _dry_run(findings)
        if not findings.problem:
            findings.portability = predict_forks(findings, file)
            findings.problem = deployment_problem(findings, findings.portability, own)
        check_against_labels(findings)
        findings.files = files.result()
        if deployment.bundle and not findings.problem:
            deployment.bundle.write(lambda kept: kept.write(file.bytes.data), file.size)
    return findings.result()


def _is_undeployable(findings: Findings) -> bool:
    """Fail at once if the named fork, or every fork, cannot take the user's own bytes.

    This comes first, because a cleaner cfg of ours could hide their faults.
    """
    reference = findings.reference
    net = reference.source.net
    found = findings.predict_portability(net if net is reference.users_net else None)
    findings.problem = first_obstacle(found, net, findings.request.target, findings.engine)
    if findings.problem:
        if net is reference.users_net:
            findings.deployment = replace(findings.deployment, net=net, cfg_path=net.file)
        if not reference.source.differences:
            findings.portability = found
        findings.files = hashed_files(findings, findings.request.weights)
    return findings.problem is not None


def _compare(
    findings: Findings, engine: Engine, folder: Path, images: list[Path], file: WeightsFile
) -> None:
    """Run the engine beside PyTorch's side, and record the judgement."""
    request = findings.request
    reference = findings.reference
    findings.engine = engine.about
    source = reference.source
    if reference.is_lone_weights_file:
        source = replace(source, params=as_engine_reads(source.params, engine.about))
    job, staged = stage_job(findings, folder, images)
    findings.judgement = judge(
        engine, job, staged, source, reference.names.labels, request.tolerance, file
    )
    findings.problem = findings.judgement.problem


def _dry_run(findings: Findings) -> None:
    """With no engine, make the checks that need none."""
    source = findings.reference.source
    source.require_agreement()
    dry_run(source)
