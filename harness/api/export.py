"""`export`: write a module as a cfg and weights, and prove them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from harness import report as reports
from harness.api.check import CheckOptions, engine_part, write_scratch
from harness.api.options import SourceOptions, request
from harness.engines.choice import Unsupported, open_engine
from harness.engines.folders import scratch
from harness.engines.job import Engine, Job
from harness.engines.settings import Settings, settle
from harness.errors import BadInput, EngineError, one_of
from harness.files import StrPath, atomic, check_outputs, clear_errors, with_suffixes
from harness.forks.portability import portability
from harness.formats import cfg
from harness.formats.kinds import DARKNETS
from harness.formats.layer import dims
from harness.formats.names import dump_names, read_names
from harness.formats.network import Network
from harness.images import find_images
from harness.report import ReportOptions
from harness.sources.drafted import Draft, draft_source
from harness.verify.compare import TOLERANCE
from harness.verify.rehearse import rehearse
from harness.verify.result import Result
from harness.verify.staging import stage_images
from harness.verify.verdict import verify

MAX_INPUT = 1 << 26  # values


@dataclass
class Export:
    cfg: Path
    weights: Path
    runs_on: list[str]
    notes: list[str]
    result: Result | None  # None if it is unvalidated. After a failed one, nothing is written.


@clear_errors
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
    files, paths = with_suffixes(output, ".cfg", ".weights", ".names"), find_images(images)
    check_outputs([*files[:2], *reports.paths(options)], [checkpoint, names, *paths])
    one_of("target", target, DARKNETS)
    one_of("decode", decode, ("v3", "v5"))
    shape = channels, size[1], size[0]
    if min(shape) < 1 or math.prod(shape) > MAX_INPUT:
        raise BadInput(f"Expected an input of 1 to {MAX_INPUT:,} values, found {dims(shape)}.")
    draft = Draft(
        str(files[0]), shape, target, tuple(anchors), tuple(map(tuple, masks)), decode, scale_xy
    )
    source = draft_source(request(checkpoint, options, paths if images else ()), draft)
    net = source.net
    forks, notes = portability(net).runs_on, portability(net).notes
    source.notes += notes
    labels = read_names(names, net.classes) if names else source.names
    done = Export(files[0], files[1], forks, list(source.notes), None)
    with scratch() as folder, ExitStack() as outputs:
        job = Job(folder, net, settings.timeout)
        staged, file = stage_images(job, paths, "letterbox"), write_scratch(job, source)
        engine = _engine(settings, net) if validate else "Validation was turned off."
        if isinstance(engine, str):
            source.require_agreement()
            assert source.binding
            rehearse(net, source.binding)
            done.notes.append(
                f"UNVALIDATED: no engine ran this export. {engine} To validate it, run "
                f"`darknet-harness check` with the same checkpoint and --model, --cfg {files[0]} "
                f"and --weights {files[1]}."
            )
        else:
            done.result = verify(engine, job, staged, source, labels, tolerance, file)
            done.result.files["weights"]["path"] = str(files[1])
            reports.write(done.result, options)
            if not done.result.passed:
                return done
        outputs.enter_context(atomic(files[0])).write(cfg.encode(net.text))
        outputs.enter_context(atomic(files[1])).write(file.bytes.data)
        is_input = names and files[2].exists() and files[2].samefile(names)
        if len(labels) == net.classes and not is_input:
            outputs.enter_context(atomic(files[2])).write(dump_names(labels))
    return done


def _engine(settings: Settings, net: Network) -> Engine | str:
    """Or why there is none. An engine that the user named has to work."""
    try:
        return open_engine(settings, net)
    except (Unsupported, EngineError) as error:
        if settings.engine != "auto" or settings.cuda or settings.darknet or settings.image:
            raise
        return str(error)
