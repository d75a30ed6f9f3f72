"""The third stage: an engine runs the weights on the images, beside the other side."""

from pathlib import Path

from harness.engines.choice import Unsupported, choose_engine
from harness.engines.job import WEIGHTS, Engine, Job
from harness.engines.settings import Settings
from harness.errors import EngineError
from harness.files import link_or_copy
from harness.formats.layer import COLOUR_CHANNELS
from harness.formats.weights import WeightsFile, write_weights
from harness.images.loaders import loader_notes
from harness.pipeline.findings import Findings
from harness.pipeline.request import THRESHOLD
from harness.verify.staging import Staged, stage_images


def stage_weights(findings: Findings, folder: Path, users: WeightsFile | None) -> WeightsFile:
    """Put the weights into the job's folder: the user's file as it is, or else a conversion."""
    path = folder / WEIGHTS
    if users:
        link_or_copy(users.path, path)
        return users
    source = findings.reference.source
    with path.open("wb") as out:
        write_weights(out, source.net.weighted, source.params, findings.request.verbatim)
    return WeightsFile(path)


def our_engine(findings: Findings) -> Engine | None:
    """Choose and build an engine. An export may go without, unless the user said which to use."""
    request = findings.request
    if not request.engine:
        findings.why_no_engine = "Validation was turned off."
        return None
    source = findings.reference.source
    # An export's draft is never written, so a message has to name the lines of its final cfg.
    net = findings.deployment.net if source.drafted else source.net
    diagnose = bool(request.weights) and not request.onnx
    try:
        return choose_engine(request.engine, net, request.target, diagnose)
    except (Unsupported, EngineError) as error:
        if not request.is_export or request.engine.engine != "auto" or request.engine.cuda:
            raise
        findings.why_no_engine = str(error)
        return None


def stage_job(findings: Findings, folder: Path, images: list[Path]) -> tuple[Job, list[Staged]]:
    """Make the engine's job, with the images fitted as the deployed fork would fit them."""
    request = findings.request
    net = findings.deployment.net
    timeout = (request.engine or Settings()).timeout
    job = Job(folder, net, timeout, request.threshold or THRESHOLD)
    staged = stage_images(job, images, findings.fit, findings.deployed_fork.aligns_corners)
    # Whoever runs an ONNX file brings their own loader.
    if net.shape[0] == COLOUR_CHANNELS and not request.onnx:
        findings.notes += loader_notes(images)
    return job, staged


def check_against_labels(findings: Findings) -> None:
    """With --labels, score the assumed facts against their alternatives.

    That runs our reference, so it is only for files which have passed so far: for those, it
    computes as the engine does.
    """
    if findings.request.labels and not findings.problem:
        from harness.pipeline.labels import (
            judge_by_labels,  # other checks need none of its libraries
        )

        judge_by_labels(findings, findings.request.labels)
