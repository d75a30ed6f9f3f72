"""A module with no cfg: write one for it, and tie the two together."""

from dataclasses import dataclass, field
from functools import partial

from harness.checkpoint.load import Checkpoint
from harness.errors import BadInput
from harness.formats.editing import title
from harness.formats.layer import Shape, dims
from harness.formats.network import Network
from harness.formats.training import INFERENCE_TITLE
from harness.sources.exported import with_record
from harness.sources.input_shape import Size, input_shape
from harness.sources.module import from_model, open_model, requested_checkpoint
from harness.sources.read import weigh_evidence
from harness.sources.records.recorded_anchors import records_anchors
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.swish_floors import endangered_swishes
from harness.tracing.ending.endings import Ending
from harness.tracing.ending.head_options import HeadOptions
from harness.tracing.ending.sections import find_ending
from harness.tracing.heads.loaded import with_cfg_settings
from harness.tracing.recording.model import Model
from harness.tracing.recording.sizes import trace_or_offer_size
from harness.tracing.writing.emit import Written, write_cfg, write_for
from harness.tracing.writing.styles import needs_workarounds


@dataclass(frozen=True)
class Draft:
    """What the user said about the cfg that `export` is to write."""

    file: str
    size: Size | None = None  # None where the model is to say
    channels: int | None = None
    target: str | None = None
    heads: HeadOptions = field(default_factory=HeadOptions)
    for_training: bool = False
    model_option: str | None = None  # the --model that builds a module which we opened ourselves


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
    traced = trace_or_offer_size(model, shape)
    settled = find_ending(model, traced, draft.heads)
    ending = settled.ending
    if not (ending.heads or ending.is_raw) and checkpoint and records_anchors(checkpoint):
        raise BadInput(
            f"{checkpoint.path} records anchors, so this is a detector, and the model does not say "
            "which they are. Pass them in pixels as --anchors."
        )

    def bound(written: Written) -> Source:
        net = with_cfg_settings(written.net, model.module)
        return from_model(model, checkpoint, net, traced, settled.evidence)

    written = write_for(draft.target, traced, ending, draft.file, draft.for_training)
    source = bound(written)
    if needs_workarounds(draft.target) and (floored := endangered_swishes(source, request.images)):
        source = bound(write_cfg(traced, ending, written.style.with_floors(floored), draft.file))
    source.drafted = True
    source.notes += settled.notes + _notes(source.net, ending)
    for claim in settled.claims:
        source.claim(claim.fact, claim.basis, claim.detail)
    weigh_evidence(source, request)
    source.net = with_record(source, request)
    return source


def _notes(net: Network, ending: Ending) -> list[str]:
    if ending.title == INFERENCE_TITLE:
        return ["The cfg decodes the boxes in layers of its own, so it is for inference only."]
    if ending.heads or (len(net.outputs) == 1 and not ending.is_raw):
        return []
    outputs = []
    for layer in net.outputs:
        module = title(net, layer).split()[-1]  # also of "swish with a floor in proto.conv"
        outputs.append(f"{layer.index} ({module}, {dims(layer.shape)})")
    return [f"The raw outputs, for your own code to decode, are layers {', '.join(outputs)}."]
