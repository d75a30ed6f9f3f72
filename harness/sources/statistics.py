"""Settle the order, the wiring, the epsilon and the input scaling by the batch norms."""

from harness.checkpoint.audit import State, audit
from harness.sources.epsilon import assume_eps, weigh_eps
from harness.sources.input_range import weigh_input_range
from harness.sources.order import weigh_order
from harness.sources.request import SourceRequest
from harness.sources.scaling import take_colour_order, take_scaling
from harness.sources.source import Source


def weigh_statistics(source: Source, request: SourceRequest) -> None:
    assumed = assume_eps(source, request)
    lacking = take_colour_order(source, request)
    found = audit(source.net, source.params, request.images, lacking.apply)
    weigh_order(source, request, found)
    if source.audit != State.WRONG:  # or the statistics are not those of this network
        weigh_input_range(source, request, lacking)
        weigh_eps(source, request, assumed, found.bench, lacking)
    take_scaling(source, lacking, request.may_add_layers)  # last, since it may renumber the layers
