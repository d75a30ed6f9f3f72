"""`convert`: from a checkpoint to darknet's weights, and back."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from numpy.typing import ArrayLike

from harness.api.arguments import numbers, public
from harness.api.load import left_out
from harness.errors import inapplicable
from harness.facts import Claim, assumed
from harness.files import StrPath
from harness.forks.deploying import renamed, second_cfg_note
from harness.forks.portability import portability
from harness.formats.fit import read_params
from harness.formats.network import Network, read_network
from harness.formats.outputs import checkpoint_output, guard, weights_output
from harness.formats.params import Params, scaled_back, stored
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import HEADER, WeightsFile, write_weights
from harness.pipeline.deployment import plan_deployment
from harness.pipeline.fit import fit_claim
from harness.pipeline.reference import open_reference
from harness.pipeline.request import Request
from harness.report import Reports
from harness.sources.basis import all_claims
from harness.sources.request import SourceRequest
from harness.tracing.model import ModelSource
from harness.verify.compare import TOLERANCE
from harness.verify.other_forks import add_norm_faults, exponents_on_photographs
from harness.verify.rehearse import rehearse


@dataclass
class Conversion:
    output: Path
    cfg: Path  # the one to deploy: the user's, or one that was written beside the weights
    layers: list[int]  # those whose arrays were written
    runs_on: list[str]  # the forks that load that cfg and compute the model
    audit: str
    notes: list[str]
    assumed: list[Claim] = field(default_factory=list)


@public
def convert(
    source: StrPath | None,
    *,
    cfg: StrPath,
    output: StrPath,
    template: StrPath | None = None,
    names: StrPath | None = None,
    mapping: StrPath | None = None,
    model: ModelSource | None = None,
    code: StrPath | None = None,
    entry: str | None = None,
    bn_eps: float | None = None,
    trust_cfg: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
    verbatim: bool = False,
    for_training: bool = False,
    untrained: bool = False,
) -> Conversion:
    """Turn a checkpoint or a model into .weights, or .weights into a checkpoint. No engine runs.

    Args:
        source: A checkpoint, None for `model` alone, or a .weights file for the way back.
        cfg: The network's cfg.
        output: A .weights file or, on the way back, a .pth or .safetensors file.
        template: On the way back, a checkpoint whose key names and other entries are kept.
        for_training: Keep the kernels' scale, and write a cfg that darknet can train.

    These are as for `check`: `names`, `mapping`, `model`, `code`, `entry`, `bn_eps`, `trust_cfg`,
    `mean`, `std`, `bgr`, `verbatim` and `untrained`.
    """
    inputs = [source, cfg, template, mapping, names]
    is_way_back = source is not None and not is_checkpoint(source)
    if source:
        inapplicable("it is for a model without a checkpoint", untrained=untrained or None)
    request = SourceRequest(
        checkpoint=template if is_way_back else source,
        model=model,
        code=code,
        entry=entry,
        bn_eps=bn_eps,
        trust_cfg=trust_cfg,
        mean=numbers("--mean", mean),
        std=numbers("--std", std),
        bgr=bgr,
        mapping=mapping,
        may_add_layers=not is_way_back,
        is_template=is_way_back,
    )
    if source and is_way_back:
        inapplicable("a checkpoint is written without them", names=names)
        guard([checkpoint_output(output)], inputs)
        return _to_checkpoint(source, read_network(cfg), output, request, verbatim, for_training)
    inapplicable("it is for the way back from .weights", template=template)
    guard([weights_output(output)], inputs)
    return _to_weights(
        Request(
            reference=request,
            cfg=cfg,
            engine=None,
            reports=Reports(),
            names=names,
            output=Path(output),
            verbatim=verbatim,
            for_training=for_training,
            untrained=untrained,
        )
    )


def _to_weights(request: Request) -> Conversion:
    reference = open_reference(request, request.reference)
    source, names, verbatim = reference.source, reference.names, request.verbatim
    source.require_agreement()
    if source.binding:
        rehearse(source)
    deployment = plan_deployment(request, reference)
    bundle = deployment.bundle
    assert bundle and reference.users_net
    bundle.guard(request.inputs)
    net = renamed(deployment.net, deployment.cfg_path)
    notes = list(source.notes)
    if bundle.cfg:
        notes.append(second_cfg_note(reference.users_net, source.net, net.file))
    found = portability(net, names.deployed, exponents_on_photographs(net, source.params))
    if verbatim:
        written = {x.index: Params(stored(x, source.params[x.index], True)) for x in net.weighted}
        add_norm_faults(found, net, written, source.params, TOLERANCE)
    claims = [names.claim] if names.labels or net.heads else []
    if found.forks:
        claims.append(fit_claim(replace(source, net=net), found.forks[0], found.forks, None))
    bundle.write(
        lambda file: write_weights(file, net.weighted, source.params, verbatim),
        size=len(HEADER) + 4 * net.floats,
    )
    usage = deployment.usage.notes(found.forks) if deployment.usage else []
    return Conversion(
        output=bundle.weights,
        cfg=Path(net.file),
        layers=list(source.params),
        runs_on=found.runs_on,
        audit=source.audit,
        notes=notes + found.notes + usage,
        assumed=assumed(all_claims(source, claims)),
    )


def _to_checkpoint(
    weights: StrPath,
    net: Network,
    output: StrPath,
    request: SourceRequest,
    verbatim: bool,
    for_training: bool,
) -> Conversion:
    from harness.api.back import write_checkpoint

    params = read_params(WeightsFile(weights), net, partial=True)
    if for_training:
        params = {index: scaled_back(own) for index, own in params.items()}
    notes = write_checkpoint(net, params, output, request, verbatim) + left_out(net, params)
    runs_on = portability(net).runs_on
    return Conversion(Path(output), Path(net.file), list(params), runs_on, "not-needed", notes)
