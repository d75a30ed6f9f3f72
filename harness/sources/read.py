"""Open the kind of source that the user gave, and weigh all the evidence that it holds."""

from harness.causes import Cause
from harness.checkpoint.load import load_checkpoint
from harness.errors import BadInput
from harness.formats.editing import with_scaling_layer
from harness.formats.network import Network
from harness.sources.checkpoint import from_checkpoint
from harness.sources.exported import heed_input_options
from harness.sources.module import from_model, open_model
from harness.sources.records.weigh import weigh_records
from harness.sources.request import SourceRequest
from harness.sources.scaling import take_colour_order, take_scaling
from harness.sources.source import Source
from harness.sources.statistics.weigh import weigh_statistics


def read_source(request: SourceRequest, net: Network) -> Source:
    if request.model is not None:
        if request.mapping:
            raise BadInput("With --model the graph decides the mapping. Leave out --mapping.")
        source = _from_module(request, net)
    elif request.checkpoint:
        source = from_checkpoint(load_checkpoint(request.checkpoint, request.entry), net, request)
    else:
        raise BadInput("Expected a checkpoint or --model, found neither.")
    heed_input_options(source, request)
    weigh_evidence(source, request)
    return source


def _from_module(request: SourceRequest, net: Network) -> Source:
    """Behind a layer for --mean, if that is all that the cfg lacks."""
    model, checkpoint = open_model(request)
    source = from_model(model, checkpoint, net)
    causes = {difference.cause for difference in source.differences}
    if request.mean and request.may_add_layers and causes == {Cause.NORMALISATION}:
        return from_model(model, checkpoint, with_scaling_layer(net))
    return source


def weigh_evidence(source: Source, request: SourceRequest) -> None:
    """The same for a module and a checkpoint: more evidence never turns another kind off."""
    source.require_finite(source.net.weighted)
    lacking = take_colour_order(source, request)
    weigh_statistics(source, request, lacking)
    weigh_records(source, request)
    if source.questions and not source.differences:  # which may be what raised the questions
        raise BadInput(source.questions[0])
    take_scaling(source, lacking, request.may_add_layers)  # last, since it may renumber the layers
