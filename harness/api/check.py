"""`check` and `demo`: convert, run darknet, and compare with PyTorch."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from harness import report as reports
from harness.checkpoint.audit import audit
from harness.engines.choice import open_engine
from harness.engines.folders import scratch
from harness.engines.job import Description, Job
from harness.engines.settings import EngineOptions, settle
from harness.errors import BadInput
from harness.files import StrPath, atomic, check_outputs, clear_errors, shipped
from harness.formats import cfg as cfg_text
from harness.formats.fit import impostor, misfit, read_params, unusable
from harness.formats.layer import Difference
from harness.formats.names import find_names
from harness.formats.network import Network, read_network
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import WeightsFile, write_weights
from harness.images import find_images
from harness.memory import reusing_memory
from harness.report import ReportOptions
from harness.source import Source, SourceOptions, read_source
from harness.verify import diagnose
from harness.verify.compare import TOLERANCE
from harness.verify.result import Result
from harness.verify.verdict import stage_images, verify

SAMPLE = Path(__file__).parents[1] / "sample"


class CheckOptions(SourceOptions, EngineOptions, ReportOptions, total=False):
    pass


def engine_part(options: Any, *others: Any) -> EngineOptions:
    """What is left after the other kinds of option. `settle` rejects any that are unknown."""
    taken = {name for other in others for name in other.__annotations__}
    return cast(EngineOptions, {k: v for k, v in options.items() if k not in taken})


@clear_errors
@reusing_memory()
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
            f"Expected a threshold and a tolerance between 0 and 1, found {threshold} and {tolerance}."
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
    source = Source({}) if alone else read_source(checkpoint, net, options, paths if images else ())
    if source.audit == "wrong" and not file:
        source.require_agreement()
    labels = find_names(net, names, source.names)
    with scratch() as folder:
        job = Job(folder, net, settings.timeout, threshold)
        staged = stage_images(job, paths, fit)
        engine = open_engine(settings, net, diagnose=file is not None)
        fault = None
        if file and alone:
            source, fault = _from_itself(file, net, engine.about, paths if images else ())
        elif file:
            fault = diagnose.file_fault(file, net, source.params)
        else:
            with open(folder.parent / "converted.weights", "wb") as converted:
                write_weights(converted, net.weighted, source.params, verbatim)
            file = WeightsFile(converted.name)
        result = verify(engine, job, staged, source, labels, tolerance, file, fault)
        if not weights:
            result.files["weights"]["path"] = str(output) if output and result else "(converted)"
        if output and result.passed:
            with atomic(output) as kept, file.path.open("rb") as made:
                shutil.copyfileobj(made, kept, 1 << 20)
    result.files["cfg"] = {
        "path": str(cfg),
        "sha256": hashlib.sha256(cfg_text.encode(net.text)).hexdigest(),
    }
    reports.write(result, options)
    return result


def _from_itself(
    file: WeightsFile, net: Network, about: Description, images: Sequence[Path]
) -> tuple[Source, Difference | None]:
    """With no checkpoint, both sides read the file, and only the audit can judge its contents."""
    if fault := misfit(file, net) or unusable(file, net):
        return Source({}), fault
    params = read_params(file, net)
    result = audit(net, params, list(params), images)
    source = Source(diagnose.as_engine_reads(params, about), audit=result.state)
    source.notes += [
        "With no checkpoint and no --model, PyTorch read the same file. That proves that darknet "
        "runs it as the cfg says, and not that it equals any trained model.",
        f"Audit: {result.state}; {result.message}.",
    ]
    if (drift := diagnose.gain_drift(net, source.params, params, len(net.layers))) > TOLERANCE:
        source.notes.append(
            "PyTorch was given this engine's batch-norm formula, under which filters are up to "
            f"{drift:.1%} off their gain in AlexeyAB's darknet. Converting the file to .pth and "
            "back makes it behave the same everywhere."
        )
    if result.params:
        first = net.layers[min(result.params)]
        message = f"{first.place()}: its batch-norm statistics belong to another layer."
        source.audit = "wrong"
        return source, Difference(
            "layers-swapped", first.index, message, "Convert the checkpoint again."
        )
    return source, result.problem


def demo(**options: Any) -> Result:
    """`check` on the built-in detector. It takes the same options."""
    own: dict[str, Any] = {"cfg": SAMPLE / "shapes.cfg", "images": shipped("images/scenes")}
    own["model"] = "harness.sample.model:ShapesYolo"
    return check(SAMPLE / "shapes.pt", **own | options)
