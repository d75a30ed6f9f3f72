"""The last stage: the weights are known to be right, so see what their values do to each fork."""

import math
from pathlib import Path

from harness.causes import Difference
from harness.engines.job import Engine
from harness.forks.portability import Portability
from harness.formats.params import Params
from harness.formats.weights import WeightsFile
from harness.images import find_images
from harness.pipeline.deployment import first_obstacle
from harness.pipeline.findings import Findings
from harness.verify.other_forks import (
    LONE_FILE_TOLERANCE,
    add_norm_faults,
    exponents_on_photographs,
)
from harness.verify.own_build import OwnBuild
from harness.verify.verdict import Judgement


def predict_forks(findings: Findings, file: WeightsFile) -> Portability:
    """Predict which forks run the files, now with the values that the layers take."""
    found = findings.predict_portability(exponents=_largest_exponents(findings))
    if findings.request.weights or findings.request.verbatim:  # our default file suits every fork
        _predict_batch_norms(found, findings, file)
    return found


def deployment_problem(
    findings: Findings, found: Portability, own: Engine | None
) -> Difference | None:
    """Return what stops a fork that the user named, or every fork.

    `own` is the engine that the user named. It is tried for the faults that are predicted.
    """
    request = findings.request
    net = findings.deployment.net
    if not own:
        return first_obstacle(found, net, request.target, None)
    assert request.engine
    build = OwnBuild(own, net, request.engine.timeout)
    return first_obstacle(found, net, request.target, own.about, build.has_fault)


def _largest_exponents(findings: Findings) -> dict[int, float]:
    """Return the most that each activation gives to exp, on these images and the photographs."""
    judgement = findings.judgement
    if judgement and _covers_the_photographs(judgement):
        return judgement.exponents
    exponents = exponents_on_photographs(findings.deployment.net, findings.reference.source.params)
    if judgement:
        for index, seen in judgement.exponents.items():
            exponents[index] = max(seen, exponents[index])
    return exponents


def _covers_the_photographs(judgement: Judgement) -> bool:
    """Whether the check has seen every such activation on all the shipped photographs.

    A model's own forward pass may hide an activation's input, which then stays infinite.
    """
    checked = {Path(image.path) for image in judgement.images}
    saw_every_layer = all(map(math.isfinite, judgement.exponents.values()))
    return saw_every_layer and checked.issuperset(find_images([]))


def _predict_batch_norms(found: Portability, findings: Findings, file: WeightsFile) -> None:
    """Leave out the forks whose batch norm would compute something else from `file`."""
    net = findings.deployment.net
    engine = findings.engine
    tolerance = findings.request.tolerance
    proven = None
    if findings.reference.is_lone_weights_file:
        tolerance = max(tolerance, LONE_FILE_TOLERANCE)
    elif engine and not engine.cuda:
        proven = engine.fork
    written = {layer.index: Params(file.arrays(layer)) for layer in net.weighted}
    add_norm_faults(found, net, written, findings.reference.source.params, tolerance, proven)
