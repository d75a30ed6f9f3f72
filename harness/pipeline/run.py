"""The stages in order."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from harness.engines.choice import Unsupported, choose_engine, named_engine
from harness.engines.folders import scratch
from harness.engines.job import WEIGHTS, Engine, Job
from harness.engines.settings import Settings
from harness.errors import EngineError
from harness.files import link_or_copy
from harness.formats.outputs import guard, weights_output
from harness.formats.weights import WeightsFile, write_weights
from harness.images import find_images
from harness.images.loaders import loader_notes
from harness.pipeline.deployment import first_obstacle, plan_deployment
from harness.pipeline.findings import Findings, hashed_files
from harness.pipeline.fit import fit_of
from harness.pipeline.prediction import deployment_problem, predict_forks
from harness.pipeline.reference import open_reference
from harness.pipeline.request import THRESHOLD, Request
from harness.verify.diagnose import as_engine_reads
from harness.verify.rehearse import rehearse
from harness.verify.result import Result
from harness.verify.staging import stage_images
from harness.verify.verdict import judge


def run(request: Request) -> Result:
    """Files are kept only if the result is not a failure."""
    images = find_images(request.images)
    outputs = request.reports.outputs
    inputs = [*request.inputs, *images]
    guard([*outputs, weights_output(request.output)] if request.output else outputs, inputs)

    wanted = replace(request.reference, images=tuple(images) if request.images else ())
    reference = open_reference(request, wanted)
    deployment = plan_deployment(request, reference)
    if deployment.bundle:
        outputs += deployment.bundle.outputs
    guard(outputs, [*inputs, reference.names.file])

    own = named_engine(request.engine) if request.engine else None
    findings = Findings(request, reference, deployment, own.about if own else None)
    if _is_undeployable(findings):
        return findings.result()
    with scratch() as folder, ThreadPoolExecutor(1) as pool:
        file = _stage_weights(findings, folder)
        files = pool.submit(hashed_files, findings, file.path)
        if engine := own or _our_engine(findings):
            _compare(findings, engine, folder, images, file)
        else:
            _rehearse(findings)
        if not findings.problem:
            findings.portability = predict_forks(findings, file)
            findings.problem = deployment_problem(findings, findings.portability, own)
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


def _stage_weights(findings: Findings, folder: Path) -> WeightsFile:
    path, source = folder / WEIGHTS, findings.reference.source
    if file := findings.reference.users_weights:
        link_or_copy(file.path, path)
        return file
    with path.open("wb") as out:
        write_weights(out, source.net.weighted, source.params, findings.request.verbatim)
    return WeightsFile(path)


def _our_engine(findings: Findings) -> Engine | None:
    """An export may go without one, unless the user said which to use."""
    request = findings.request
    if not request.engine:
        findings.why_no_engine = "Validation was turned off."
        return None
    net = findings.reference.source.net
    try:
        return choose_engine(request.engine, net, request.target, diagnose=bool(request.weights))
    except (Unsupported, EngineError) as error:
        if findings.reference.users_net or request.engine.engine != "auto" or request.engine.cuda:
            raise
        findings.why_no_engine = str(error)
        return None


def _compare(
    findings: Findings, engine: Engine, folder: Path, images: list[Path], file: WeightsFile
) -> None:
    request, reference, net = findings.request, findings.reference, findings.deployment.net
    findings.engine = engine.about
    source = reference.source
    if reference.is_weights_alone:
        source = replace(source, params=as_engine_reads(source.params, engine.about))
    timeout = (request.engine or Settings()).timeout
    job = Job(folder, net, timeout, request.threshold or THRESHOLD)
    fork = findings.deployed_fork
    fit = request.fit or fit_of(findings.deployed_source, fork)
    staged = stage_images(job, images, fit, fork.aligns_corners)
    if net.shape[0] == 3:
        findings.notes += loader_notes(images)
    findings.judgement = judge(
        engine, job, staged, source, reference.names.labels, request.tolerance, file
    )
    findings.problem = findings.judgement.problem


def _rehearse(findings: Findings) -> None:
    source = findings.reference.source
    source.require_agreement()
    rehearse(source)
