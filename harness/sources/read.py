"""Open the kind of source that the user gave, and examine all the evidence that it holds."""

from harness.causes import Cause
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.rebuild.refusal import CannotRebuild
from harness.errors import BadInput
from harness.formats.editing import with_scaling_layer
from harness.formats.network import Network
from harness.sources.checkpoint import from_checkpoint
from harness.sources.exported import input_option_differences
from harness.sources.module import from_model, open_model, requested_checkpoint
from harness.sources.records.examine import examine_records
from harness.sources.request import SourceRequest
from harness.sources.scaling import build_in_scaling, fold_colour_order, missing_scaling
from harness.sources.source import Source
from harness.sources.statistics.examine import examine_statistics
from harness.sources.statistics.rivals import defer_to_records
from harness.tracing.recording.model import Model


def read_source(request: SourceRequest, net: Network) -> Source:
    """Return the tensors for this cfg: through a module if there is one, or else by their keys."""
    if request.names_a_module and request.mapping:
        option = "--model" if request.code is None else "--code"
        raise BadInput(f"With {option} the graph decides the mapping. Leave out --mapping.")
    checkpoint = requested_checkpoint(request)
    if request.names_a_module or not checkpoint:
        return _from_module(request, checkpoint, net)
    if not checkpoint.has_pickled_model or request.mapping or request.is_template:
        return _from_tensors(request, checkpoint, net)
    return _from_pickled_model(request, checkpoint, net)


def _from_pickled_model(request: SourceRequest, checkpoint: Checkpoint, net: Network) -> Source:
    """Use the model's own code, unless it cannot be rebuilt or --trust-cfg overrides it."""
    try:
        source = _from_module(request, checkpoint, net)
        if not (source.differences and request.trust_cfg):
            return source
        note = f"--trust-cfg overrode the pickled model's own code: {source.differences[0].message}"
    except CannotRebuild as error:
        note = f"The cfg stands in for the model's own code. {error}"
    try:
        source = _from_tensors(request, checkpoint, net)
    except BadInput as error:  # with the code, the model's graph might have answered it
        raise BadInput(f"{error}\n{note}") from error
    source.notes.append(note)
    return source


def _from_tensors(request: SourceRequest, checkpoint: Checkpoint, net: Network) -> Source:
    return _examined(from_checkpoint(checkpoint, net, request), request)


def _from_module(request: SourceRequest, checkpoint: Checkpoint | None, net: Network) -> Source:
    """Open the user's module, or rebuild the pickled one, and read its tensors by its graph."""

    def read(model: Model, wanted: SourceRequest) -> Source:
        """Match the model to the cfg, and add a layer for --mean if that is all that it lacks."""
        source = from_model(model, checkpoint, net)
        causes = {difference.cause for difference in source.differences}
        if wanted.mean and wanted.may_add_layers and causes == {Cause.NORMALISATION}:
            source = from_model(model, checkpoint, with_scaling_layer(net))
        return _examined(source, wanted)

    opened = open_model(request, checkpoint)
    return opened.read(request, net.shape, read, has_fallback=not request.names_a_module)


def _examined(source: Source, request: SourceRequest) -> Source:
    source.differences += input_option_differences(source, request)
    examine_evidence(source, request)
    return source


def examine_evidence(source: Source, request: SourceRequest) -> None:
    """Add to the source what its statistics and records show, and build in the input options.

    A module gets the same examination as a checkpoint: more evidence never turns another kind off.
    A guess that no evidence decides raises BadInput.
    """
    source.require_finite(source.net.weighted)
    missing = missing_scaling(source, request)
    fold_colour_order(source, request)
    examine_statistics(source, request, missing)
    examine_records(source, request)
    defer_to_records(source)
    # A difference is reported first, since it may be what raised the questions.
    if source.questions and not source.differences:
        raise BadInput(source.questions[0])
    build_in_scaling(source, missing, request.may_add_layers)  # last: it may renumber the layers
