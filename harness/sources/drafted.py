"""A module with no cfg as a source. A cfg is drafted for it, and then matched like any other."""

from dataclasses import dataclass, field, replace
from functools import partial

from harness.checkpoint.load import Checkpoint
from harness.errors import BadInput
from harness.formats.editing import title
from harness.formats.layer import Shape, dims
from harness.formats.network import Network
from harness.formats.size_limits import ONE_SIZE
from harness.formats.training import INFERENCE_TITLE
from harness.sources.exported import with_export_marks
from harness.sources.input_shape import Size, input_shape
from harness.sources.module import from_model, open_model, requested_checkpoint
from harness.sources.read import examine_evidence
from harness.sources.records.recorded_anchors import records_anchors
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.swish_floors import endangered_swishes
from harness.tracing.ending.endings import Ending
from harness.tracing.ending.head_options import HeadOptions
from harness.tracing.ending.sections import find_ending
from harness.tracing.heads.loaded import loaded_cfgs, with_cfg_settings
from harness.tracing.recording.model import Model
from harness.tracing.recording.size_dependence import size_step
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
    """Open the user's module, and return it as a source whose network is a newly written cfg."""
    checkpoint = requested_checkpoint(request)
    opened = open_model(request, checkpoint)
    shape, notes = input_shape(opened.module, checkpoint, draft.size, draft.channels)
    source = opened.read(request, shape, partial(_drafted, draft, shape, checkpoint))
    source.notes += notes
    return source


def _drafted(
    draft: Draft, shape: Shape, checkpoint: Checkpoint | None, model: Model, request: SourceRequest
) -> Source:
    """Trace the model, write its cfg, match the two, and examine the evidence."""
    traced = trace_or_offer_size(model, shape)
    found = find_ending(model, traced, draft.heads)
    has_limited_part = any(net.size_limits for net in loaded_cfgs(model.module).values())
    step = ONE_SIZE if has_limited_part else size_step(model, traced, found.ending.ends)
    ending = replace(found.ending, size_step=step)
    is_plain_output = not (ending.heads or ending.is_raw)
    if is_plain_output and checkpoint and records_anchors(checkpoint):
        raise BadInput(
            f"{checkpoint.path} records anchors, so this is a detector, and the model does not say "
            "which they are. Pass them in pixels as --anchors."
        )

    def matched(written: Written) -> Source:
        net = with_cfg_settings(written.net, model.module)
        return from_model(model, checkpoint, net, traced, found.evidence)

    written = write_for(draft.target, traced, ending, draft.file, draft.for_training)
    source = matched(written)
    # Which layers need a floor shows only by running the first draft.
    if needs_workarounds(draft.target) and (floored := endangered_swishes(source, request.images)):
        style = written.style.with_floors(floored)
        source = matched(write_cfg(traced, ending, style, draft.file))
    source.drafted = True
    source.notes += found.notes + _notes(source.net, ending)
    for claim in found.claims:
        source.claim(claim.fact, claim.basis, claim.detail)
    examine_evidence(source, request)
    source.net = with_export_marks(source, request)
    return source


def _notes(net: Network, ending: Ending) -> list[str]:
    """Tell the user what the cfg outputs, unless that is darknet's heads or one plain tensor."""
    if ending.title == INFERENCE_TITLE:
        return ["The cfg decodes the boxes in layers of its own, so it is for inference only."]
    if ending.heads or (len(net.outputs) == 1 and not ending.is_raw):
        return []
    outputs = []
    for layer in net.outputs:
        module = title(net, layer).split()[-1]  # also of "swish with a floor in proto.conv"
        outputs.append(f"{layer.index} ({module}, {dims(layer.shape)})")
    return [f"The raw outputs, for your own code to decode, are layers {', '.join(outputs)}."]
