"""`convert`: from a checkpoint to darknet's weights, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from numpy.typing import ArrayLike

from harness.api.arguments import numbers, public
from harness.api.load import left_out
from harness.engines.settings import settle
from harness.errors import BadInput, inapplicable
from harness.facts import Claim, assumed
from harness.files import StrPath
from harness.forks.deploying import renamed, second_cfg_note
from harness.forks.portability import portability
from harness.formats.fit import read_params
from harness.formats.network import Network, read_network
from harness.formats.onnx_layout import is_onnx
from harness.formats.outputs import checkpoint_output, guard, weights_output
from harness.formats.params import Params, scaled_back, stored
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import HEADER, WeightsFile, write_weights
from harness.images.finding import as_paths
from harness.pipeline.deployment import plan_deployment
from harness.pipeline.fit import fit_claim
from harness.pipeline.reference import open_reference
from harness.pipeline.request import OnnxFile, Request
from harness.pipeline.run import run
from harness.report import Reports
from harness.sources.basis import all_claims
from harness.sources.request import SourceRequest
from harness.tracing.recording.model import ModelSource
from harness.verify.compare import TOLERANCE
from harness.verify.other_forks import add_norm_faults, exponents_on_photographs
from harness.verify.rehearse import rehearse
from harness.verify.result import FAIL, Result


@dataclass
class Conversion:
    output: Path
    cfg: Path  # the one to deploy: the user's, or one that was written beside the weights
    layers: list[int]  # those whose arrays were written
    runs_on: list[str]  # the forks that load that cfg and compute the model
    audit: str
    notes: list[str]
    assumed: list[Claim] = field(default_factory=list)
    result: Result | None = None  # of the check of an ONNX file

    def __bool__(self) -> bool:
        """False if an ONNX file failed its check, and so was not written."""
        return self.result is None or self.result.verdict != FAIL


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
    size: tuple[int, int] | None = None,
    raw_heads: bool = False,
    fit: str | None = None,
    validate: bool = True,
    images: Sequence[StrPath] | StrPath = (),
    tolerance: float | None = None,
    engine: str | None = None,
    darknet: StrPath | None = None,
    image: str | None = None,
    timeout: float | None = None,
    json: StrPath | None = None,
    junit: StrPath | None = None,
    html: StrPath | None = None,
) -> Conversion:
    """Turn a checkpoint or a model into .weights, or .weights into a checkpoint or ONNX.

    An engine runs only for ONNX. That file is written unless its check fails.

    Args:
        source: A checkpoint, None for `model` alone, or a .weights file for the way back.
        cfg: The network's cfg.
        output: A .weights or .onnx file or, on the way back, a .pth or .safetensors file.
        template: On the way back, a checkpoint whose key names and other entries are kept.
        for_training: Keep the kernels' scale, and write a cfg that darknet can train.
        size: For ONNX, the input's width and height. Default: the cfg's.
        raw_heads: For ONNX, return each head's input instead of boxes.
        fit: For ONNX, the fit that the file records: letterbox, stretch or crop.
        validate: For ONNX, compare the file with an engine before keeping it.

    These are as for `check`: `names`, `mapping`, `model`, `code`, `entry`, `bn_eps`, `trust_cfg`,
    `mean`, `std`, `bgr`, `verbatim` and `untrained`. So are these, for ONNX only: `images`,
    `tolerance`, `engine`, `darknet`, `image`, `timeout`, `json`, `junit` and `html`.
    """
    inputs = [source, cfg, template, mapping, names]
    if is_onnx(source):
        raise BadInput(f"{source}: ONNX is written, not read. Convert the file that it came from.")
    is_weights = source is not None and not is_checkpoint(source)
    is_way_back = is_weights and not is_onnx(output)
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
    engine_options = {"engine": engine, "darknet": darknet, "image": image, "timeout": timeout}
    if is_onnx(output):
        reports = Reports(json, junit, html)
        with reports.even_if_stopped():
            inapplicable(
                "it is not for ONNX",
                template=template,
                verbatim=verbatim or None,
                for_training=for_training or None,
            )
            if not validate:
                inapplicable("no engine runs with --no-validate", **engine_options)
            if is_weights:
                inapplicable(
                    "the weights are converted as they are", model=model, code=code, entry=entry
                )
                request = replace(request, checkpoint=None)
            return _to_onnx(
                Request(
                    reference=request,
                    cfg=cfg,
                    engine=settle(engine_options) if validate else None,
                    reports=reports,
                    images=as_paths(images),
                    weights=source if is_weights else None,
                    names=names,
                    untrained=untrained,
                    fit=fit,
                    tolerance=TOLERANCE if tolerance is None else tolerance,
                    size=size,
                    onnx=OnnxFile(Path(output), is_ours=True, raw_heads=raw_heads),
                )
            )
    inapplicable(
        "it applies only to ONNX, and `check` proves other files",
        size=size,
        raw_heads=raw_heads or None,
        fit=fit,
        no_validate=None if validate else True,
        images=as_paths(images),
        tolerance=tolerance,
        json=json,
        junit=junit,
        html=html,
        **engine_options,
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


def _to_onnx(request: Request) -> Conversion:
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
