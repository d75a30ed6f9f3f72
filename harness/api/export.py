"""`export`: write a module as a cfg and weights, and prove them."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from harness import report as reports
from harness.api.check import CheckOptions, engine_part
from harness.engines.choice import Unsupported, open_engine
from harness.engines.folders import scratch
from harness.engines.job import Job
from harness.engines.settings import settle
from harness.errors import BadInput, EngineError
from harness.files import StrPath, atomic, check_outputs, clear_errors, with_suffixes
from harness.formats import cfg
from harness.formats.forks import portability, runs_on
from harness.formats.kinds import DARKNETS
from harness.formats.names import dump_names, read_names
from harness.formats.network import MAX_TENSOR
from harness.formats.weights import WeightsFile, write_weights
from harness.images import find_images
from harness.memory import reusing_memory
from harness.report import ReportOptions
from harness.source import SourceOptions, from_model, open_model
from harness.tracing.anchors import find_heads
from harness.tracing.emit import write_cfg
from harness.tracing.heads import raw_heads
from harness.tracing.record import trace
from harness.verify.compare import TOLERANCE
from harness.verify.result import Result
from harness.verify.verdict import stage_images, verify


@dataclass
class Export:
    cfg: Path
    weights: Path
    runs_on: list[str]
    notes: list[str]
    result: Result | None  # None if it is unvalidated. After a failed one, nothing is written.


@clear_errors
@reusing_memory()
def export(
    checkpoint: StrPath | None = None,
    *,
    size: tuple[int, int],
    output: StrPath,
    channels: int = 3,
    target: str | None = None,
    anchors: Sequence[float] = (),
    masks: Sequence[Sequence[int]] = (),
    decode: str | None = None,
    scale_xy: float | None = None,
    names: StrPath | None = None,
    validate: bool = True,
    images: Sequence[StrPath] | StrPath = (),
    tolerance: float = TOLERANCE,
    **options: Unpack[CheckOptions],
) -> Export:
    """Write `output`.cfg and .weights for `model` at `size`, which is width and height."""
    settings = settle(engine_part(options, SourceOptions, ReportOptions))
    if options.get("model") is None:
        raise BadInput("Expected --model MODULE:FACTORY, found none.")
    if target not in (None, *DARKNETS) or decode not in (None, "v3", "v5"):
        raise BadInput(
            f"Expected a target from {', '.join(DARKNETS)} and decode v3 or v5, found {target} and {decode}."
        )
    if min(*size, channels) < 1 or size[0] * size[1] * channels > MAX_TENSOR // 16:
        raise BadInput(
            f"Expected an input of 1 to {MAX_TENSOR // 16:,} values, found {channels}×{size[1]}×{size[0]}."
        )
    files, paths = with_suffixes(output, ".cfg", ".weights", ".names"), find_images(images)
    check_outputs([*files[:2], *reports.paths(options)], [checkpoint, names, *paths])
    model, loaded = open_model(checkpoint, options)
    traced = trace(model, (channels, size[1], size[0]))
    ends = raw_heads(traced)
    heads, how = find_heads(model, traced, ends, anchors, masks, decode, scale_xy) or (None, "")
    if not heads and len(traced.outputs) != 1:
        raise BadInput(
            f"Expected one output or a detector's heads, found {len(traced.outputs)} outputs and no "
            "anchors. For a YOLO, pass --anchors."
        )
    net = write_cfg(traced, ends if heads else traced.outputs, heads, target, str(files[0]))
    source = from_model(model, loaded, net, options.get("bn_eps"), traced)
    if not heads and net.output.shape[1:] != (1, 1):
        how = "The output is a feature map. If it is a YOLO head, pass --anchors."
    source.notes += [*filter(None, [how]), *portability(net)]
    labels = read_names(names, net.classes) if names else source.names
    done = Export(files[0], files[1], runs_on(net), list(source.notes), None)
    with scratch() as folder, ExitStack() as outputs:
        with open(folder.parent / "exported.weights", "wb") as file:
            write_weights(file, net.weighted, source.params)
        job, why = Job(folder, net, settings.timeout), "Validation was turned off."
        try:
            engine = open_engine(settings, net) if validate else None
        except (Unsupported, EngineError) as error:
            if settings.engine != "auto" or settings.cuda or settings.darknet or settings.image:
                raise
            engine, why = None, str(error)
        if engine:
            staged = stage_images(job, paths, "letterbox")
            done.result = verify(
                engine, job, staged, source, labels, tolerance, WeightsFile(file.name)
            )
            done.result.files["weights"]["path"] = str(files[1])
            reports.write(done.result, options)
            if not done.result.passed:
                return done
        else:
            source.require_agreement()
            done.notes.append(
                f"UNVALIDATED: no engine ran this export. {why} To validate it, run `darknet-harness "
                f"check` with the same checkpoint and --model, and --cfg {files[0]} --weights {files[1]}."
            )
        outputs.enter_context(atomic(files[0])).write(cfg.encode(net.text))
        with open(file.name, "rb") as made:
            shutil.copyfileobj(made, outputs.enter_context(atomic(files[1])), 1 << 20)
        if len(labels) == net.classes and not (
            names and files[2].exists() and files[2].samefile(names)
        ):
            outputs.enter_context(atomic(files[2])).write(dump_names(labels))
    return done
