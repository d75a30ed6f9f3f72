"""A module with no cfg: write one for it, and tie the two together."""

from dataclasses import dataclass
from functools import partial

from harness.checkpoint.load import Checkpoint
from harness.errors import BadInput
from harness.formats.layer import Shape
from harness.sources.exported import with_record
from harness.sources.input_shape import Size, input_shape
from harness.sources.module import from_model, open_model, requested_checkpoint
from harness.sources.read import weigh_evidence
from harness.sources.records.recorded_anchors import records_anchors
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.emit import write_cfg
from harness.tracing.model import Model
from harness.tracing.record import trace
from harness.tracing.sections import HeadOptions, find_ending


@dataclass(frozen=True)
class Draft:
    """What the user said about the cfg that `export` is to write."""

    file: str
    size: Size | None = None  # None where the model is to say
    channels: int | None = None
    target: str | None = None
    anchors: tuple[float, ...] = ()
    masks: tuple[tuple[int, ...], ...] = ()
    decode: str | None = None
    scale_xy: float | None = None


def draft_source(request: SourceRequest, draft: Draft) -> Source:
    checkpoint = requested_checkpoint(request)
    opened = open_model(request, checkpoint)
    shape, notes = input_shape(opened.module, checkpoint, draft.size, draft.channels)
    source = opened.read(request, shape, partial(_drafted, draft, shape, checkpoint))
    source.notes += notes
    return source


def _drafted(
    draft: Draft, shape: Shape, checkpoint: Checkpoint | None, model: Model, request: SourceRequest
) -> Source:
    options = HeadOptions(draft.anchors, draft.masks, draft.decode, draft.scale_xy)
    traced = trace(model, shape)
    ending = find_ending(model, traced, options)
    if not ending.heads and checkpoint and records_anchors(checkpoint):
        raise BadInput(
            f"{checkpoint.path} records anchors, so this is a detector, and the model does not say "
            "which they are. Pass them in pixels as --anchors."
        )
    net = write_cfg(traced, ending.ends, ending.heads, draft.target, draft.file)
    source = from_model(model, checkpoint, net, traced, ending.evidence)
    source.drafted = True
    source.notes += ending.notes
    for claim in ending.claims:
        source.claim(claim.fact, claim.basis, claim.detail)
    weigh_evidence(source, request)
    source.net = with_record(source, request)
    return source
