"""Open the kind of source that the user gave, and weigh all the evidence that it holds."""

from harness.checkpoint.load import load_checkpoint
from harness.errors import BadInput
from harness.formats.network import Network
from harness.sources.checkpoint import from_checkpoint
from harness.sources.module import from_model, open_model
from harness.sources.records import weigh_records
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.statistics import weigh_statistics


def read_source(request: SourceRequest, net: Network) -> Source:
    if request.model is not None:
        if request.mapping:
            raise BadInput("With --model the graph decides the mapping. Leave out --mapping.")
        source = from_model(*open_model(request), net)
    elif request.checkpoint:
        source = from_checkpoint(load_checkpoint(request.checkpoint, request.entry), net, request)
    else:
        raise BadInput("Expected a checkpoint or --model, found neither.")
    weigh_evidence(source, request)
    return source


def weigh_evidence(source: Source, request: SourceRequest) -> None:
    """The same for a module and a checkpoint: more evidence never turns another kind off."""
    source.require_finite(source.net.weighted)
    weigh_statistics(source, request)
    weigh_records(source, request)
