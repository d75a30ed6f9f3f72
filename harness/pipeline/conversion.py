"""The three directions of `convert`: to darknet's weights, to ONNX, and back to a checkpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.facts import Claim, assumed
from harness.files import StrPath
from harness.forks.deploying import renamed, second_cfg_note
from harness.forks.portability import Portability, portability
from harness.formats.network import Network
from harness.formats.params import Params, scaled_back, stored
from harness.formats.weights import FLOAT_BYTES, HEADER, WeightsFile, write_weights
from harness.formats.weights_match import read_params
from harness.pipeline.deployment import plan_deployment
from harness.pipeline.fit import fit_claim
from harness.pipeline.loading import partial_file_notes
from harness.pipeline.reference import Reference, open_reference
from harness.pipeline.request import Request
from harness.pipeline.run import run
from harness.pipeline.way_back import write_checkpoint
from harness.sources.basis import all_claims
from harness.sources.request import SourceRequest
from harness.verify.compare import TOLERANCE
from harness.verify.dry_run import dry_run
from harness.verify.other_forks import add_norm_faults, exponents_on_photographs
from harness.verify.result import FAIL, Result


@dataclass
class Conversion:
    """What `convert` wrote. It is false if an ONNX file failed its check, and so was not written.

    Attributes:
        output: The path of the new file.
        cfg: The cfg to deploy: yours, or one that was written beside the weights.
        layers: The layers whose arrays were written.
        runs_on: The forks that load that cfg and compute the model. Empty for ONNX.
        audit: What the batch-norm statistics say of the order of the layers: confirmed, repaired,
            wrong, cannot-tell or not-needed.
        notes: Sentences for the user, such as what was repaired.
        assumed: The facts that were not proven, and what each rests on.
        result: The check of an ONNX file. None for any other file.
    """

    output: Path
    cfg: Path
    layers: list[int]
    runs_on: list[str]
    audit: str
    notes: list[str]
    assumed: list[Claim] = field(default_factory=list)
    result: Result | None = None

    def __bool__(self) -> bool:
        return self.result is None or self.result.verdict != FAIL


def to_onnx(request: Request) -> Conversion:
    """Write an ONNX file unless it fails its check, and write the reports of that check."""
    assert request.onnx
    result = run(request)
    request.reports.write(result)
    return Conversion(
        output=request.onnx.path,
        cfg=Path(str(request.cfg)),
        layers=[layer.index for layer in result.layers if layer.offset],
        runs_on=[],
        audit=result.audit,
        notes=result.notes,
        assumed=result.assumed,
        result=result,
    )


def to_weights(request: Request) -> Conversion:
    """Write a .weights file and, if it needs another cfg than the user's, that too."""
    reference = open_reference(request, request.reference)
    source = reference.source
    source.require_agreement()
    if source.binding:
        dry_run(source)
    deployment = plan_deployment(request, reference)
    bundle = deployment.bundle
    assert bundle and reference.users_net
    bundle.guard(request.inputs)
    net = renamed(deployment.net, deployment.cfg_path)

    notes = list(source.notes)
    if bundle.cfg:
        notes.append(second_cfg_note(reference.users_net, source.net, net.file))
    forecast = _forecast(net, reference, request.verbatim)
    claims = [reference.names.claim] if reference.names.labels or net.heads else []
    if forecast.forks:
        claims.append(fit_claim(replace(source, net=net), forecast.forks[0], forecast.forks, None))
    bundle.write(
        lambda file: write_weights(file, net.weighted, source.params, request.verbatim),
        size=len(HEADER) + FLOAT_BYTES * net.floats,
    )
    notes += forecast.notes
    if deployment.usage:
        notes += deployment.usage.notes(forecast.forks)
    return Conversion(
        output=bundle.weights,
        cfg=Path(net.file),
        layers=list(source.params),
        runs_on=forecast.runs_on,
        audit=source.audit,
        notes=notes,
        assumed=assumed(all_claims(source, claims)),
    )


def _forecast(net: Network, reference: Reference, verbatim: bool) -> Portability:
    """Say which forks will run the files. Verbatim tensors may not suit every batch norm."""
    params = reference.source.params
    found = portability(net, reference.names.deployed, exponents_on_photographs(net, params))
    if verbatim:
        written = {}
        for layer in net.weighted:
            written[layer.index] = Params(stored(layer, params[layer.index], verbatim=True))
        add_norm_faults(found, net, written, params, TOLERANCE)
    return found


def to_checkpoint(
    weights: StrPath,
    net: Network,
    output: StrPath,
    request: SourceRequest,
    verbatim: bool,
    for_training: bool,
    names: StrPath | None,
) -> Conversion:
    """Write a .weights file's arrays as a checkpoint, under the keys that `request` gives."""
    params = read_params(WeightsFile(weights), net, partial=True)
    if for_training:
        params = {index: scaled_back(own) for index, own in params.items()}
    notes = write_checkpoint(net, params, output, request, verbatim, names)
    notes += partial_file_notes(net, params)
    runs_on = portability(net).runs_on
    return Conversion(Path(output), Path(net.file), list(params), runs_on, "not-needed", notes)
