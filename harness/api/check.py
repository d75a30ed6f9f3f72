"""`check` and `demo`: convert, run darknet, and compare with PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from harness import report as reports
from harness.api.options import SourceOptions, request
from harness.engines.choice import open_engine
from harness.engines.folders import scratch
from harness.engines.job import WEIGHTS, Job
from harness.engines.settings import EngineOptions, settle
from harness.errors import BadInput
from harness.files import StrPath, atomic, check_outputs, clear_errors, shipped
from harness.formats.fit import impostor, misfit
from harness.formats.names import find_names
from harness.formats.network import read_network
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import WeightsFile, write_weights
from harness.images import find_images
from harness.report import ReportOptions
from harness.sources.read import read_source
from harness.sources.source import Source
from harness.sources.weights import from_weights
from harness.verify.compare import TOLERANCE
from harness.verify.diagnose import as_engine_reads, file_fault
from harness.verify.result import Result
from harness.verify.staging import stage_images
from harness.verify.verdict import verify

SAMPLE = Path(__file__).parents[1] / "sample"


class CheckOptions(SourceOptions, EngineOptions, ReportOptions, total=False):
    pass


def engine_part(options: Any, *others: Any) -> EngineOptions:
    """What is left after the other kinds of option. `settle` rejects any that are unknown."""
    taken = {name for other in others for name in other.__annotations__}
    return cast(EngineOptions, {k: v for k, v in options.items() if k not in taken})


@clear_errors
def check(
    checkpoint: StrPath | None = None,
    *,
    cfg: StrPath,
    weights: StrPath | None = None,
    images: Sequence[StrPath] | StrPath = (),
    names: StrPath | None = None,
    output: StrPath | None = None,
    verbatim: bool = False,
    fit: str = "letterbox",
    threshold: float = 0.5,
    tolerance: float = TOLERANCE,
    **options: Unpack[CheckOptions],
) -> Result:
    """Convert a checkpoint or model, or take `weights` from any converter, and prove it in darknet.

    A mismatch is a result, not an exception. `output` keeps the converted file if it passes.
    """
    settings = settle(engine_part(options, SourceOptions, ReportOptions))
    if not (0 < threshold < 1 and 0 < tolerance < 1):
        raise BadInput(
            f"Expected threshold and tolerance within 0..1, found {threshold} and {tolerance}."
        )
    if checkpoint and not weights and not is_checkpoint(checkpoint):
        checkpoint, weights = None, checkpoint
    if weights and (output or verbatim):
        raise BadInput("--weights is checked as it is. Leave out --output and --verbatim.")
    net, paths = read_network(cfg), find_images(images)
    inputs = [checkpoint, cfg, weights, names, options.get("mapping"), *paths]
    check_outputs([output, *reports.paths(options)], inputs)
    file = WeightsFile(weights) if weights else None
    if file and (other := impostor(file)) and misfit(file, net) == other:
        raise BadInput(f"{other.message} {other.fix}")
    alone = file is not None and not checkpoint and options.get("model") is None
    source = (
        Source(net, {})
        if alone
        else read_source(request(checkpoint, options, paths if images else (), not file), net)
    )
    net = source.net
    if source.audit == "wrong" and not file:
        source.require_agreement()
    labels = find_names(net, names, source.names)
    with scratch() as folder:
        job = Job(folder, net, settings.timeout, threshold)
        staged = stage_images(job, paths, fit)
        engine = open_engine(settings, net, diagnose=file is not None)
        if file and alone:
            source = from_weights(file, net, paths if images else ())
            source.params = as_engine_reads(source.params, engine.about)
        elif file and (fault := file_fault(file, net, source.params)):
            source.differences.insert(0, fault)
        if file:
            (folder / WEIGHTS).symlink_to(file.path.absolute())
        else:
            file = write_scratch(job, source, verbatim)
        result = verify(engine, job, staged, source, labels, tolerance, file)
        if not weights:
            result.files["weights"]["path"] = str(output) if output and result else "(converted)"
        if output and result.passed:
            with atomic(output) as kept:
                kept.write(file.bytes.data)
    reports.write(result, options)
    return result


def write_scratch(job: Job, source: Source, verbatim: bool = False) -> WeightsFile:
    with open(job.folder / WEIGHTS, "wb") as file:
        write_weights(file, job.net.weighted, source.params, verbatim)
    return WeightsFile(file.name)


def demo(**options: Any) -> Result:
    """`check` on the built-in detector. It takes the same options."""
    own: dict[str, Any] = {"cfg": SAMPLE / "shapes.cfg", "images": shipped("images/scenes")}
    own["model"] = "harness.sample.model:ShapesYolo"
    return check(SAMPLE / "shapes.pt", **own | options)
