"""A module with no cfg: write one for it, and tie the two together."""

from dataclasses import dataclass

from harness.formats.layer import Shape
from harness.sources.module import from_model, open_model
from harness.sources.read import weigh_evidence
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.anchors import find_ends
from harness.tracing.emit import write_cfg
from harness.tracing.record import trace


@dataclass(frozen=True)
class Draft:
    """What the user said about the cfg that `export` is to write."""

    file: str
    shape: Shape
    target: str | None = None
    anchors: tuple[float, ...] = ()
    masks: tuple[tuple[int, ...], ...] = ()
    decode: str | None = None
    scale_xy: float | None = None


def draft_source(request: SourceRequest, draft: Draft) -> Source:
    model, checkpoint = open_model(request)
    traced = trace(model, draft.shape)
    ends, heads, how = find_ends(
        model, traced, draft.anchors, draft.masks, draft.decode, draft.scale_xy
    )
    net = write_cfg(traced, ends, heads, draft.target, draft.file)
    source = from_model(model, checkpoint, net, traced)
    source.drafted = True
    source.notes += filter(None, [how])
    weigh_evidence(source, request)
    return source
