"""Open the kind of source that the user gave, and weigh all the evidence that it holds."""

from harness.causes import Cause
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.rebuild.refusal import CannotRebuild
from harness.errors import BadInput
from harness.formats.editing import with_scaling_layer
from harness.formats.network import Network
from harness.sources.checkpoint import from_checkpoint
from harness.sources.exported import heed_input_options
from harness.sources.module import from_model, open_model, requested_checkpoint
from harness.sources.records.weigh import weigh_records
from harness.sources.request import SourceRequest
from harness.sources.scaling import take_colour_order, take_scaling
from harness.sources.source import Source
from harness.sources.statistics.rivals import defer_to_records
from harness.sources.statistics.weigh import weigh_statistics
from harness.tracing.recording.model import Model


def read_source(request: SourceRequest, net: Network) -> Source:
    if request.names_a_module and request.mapping:
        option = "--model" if request.code is None else "--code"
        raise BadInput(f"With {option} the graph decides the mapping. Leave out --mapping.")
    checkpoint = requested_checkpoint(request)
    if request.names_a_module or not checkpoint:
        return _from_module(request, checkpoint, net)
    if not checkpoint.has_pickled_model or request.mapping or request.is_template:
        return _weighed(from_checkpoint(checkpoint, net, request), request)
    try:
        source = _from_module(request, checkpoint, net)
        if not (source.differences and request.trust_cfg):
            return source
        note = f"--trust-cfg overrode the pickled model's own code: {source.differences[0].message}"
    except CannotRebuild as error:
        note = f"The cfg stands in for the model's own code. {error}"
    try:
        source = _weighed(from_checkpoint(checkpoint, net, request), request)
    except BadInput as error:  # with the code, the model's graph might settle it
        raise BadInput(f"{error}\n{note}") from error
    source.notes.append(note)
    return source


def _from_module(request: SourceRequest, checkpoint: Checkpoint | None, net: Network) -> Source:
    def read(model: Model, wanted: SourceRequest) -> Source:
        """Behind a layer for --mean, if that is all that the cfg lacks."""
        source = from_model(model, checkpoint, net)
        causes = {difference.cause for difference in source.differences}
        if wanted.mean and wanted.may_add_layers and causes == {Cause.NORMALISATION}:
            source = from_model(model, checkpoint, with_scaling_layer(net))
        return _weighed(source, wanted)

    opened = open_model(request, checkpoint)
    return opened.read(request, net.shape, read, has_fallback=not request.names_a_module)


def _weighed(source: Source, request: SourceRequest) -> Source:
    heed_input_options(source, request)
    weigh_evidence(source, request)
    return source


def weigh_evidence(source: Source, request: SourceRequest) -> None:
    """The same for a module and a checkpoint: more evidence never turns another kind off."""
    source.require_finite(source.net.weighted)
    lacking = take_colour_order(source, request)
    weigh_statistics(source, request, lacking)
    weigh_records(source, request)
    defer_to_records(source)
    if source.questions and not source.differences:  # which may be what raised the questions
        raise BadInput(source.questions[0])
    take_scaling(source, lacking, request.may_add_layers)  # last, since it may renumber the layers
