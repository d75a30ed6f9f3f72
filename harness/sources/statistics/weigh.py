"""Settle the order, the wiring, the epsilon and the input scaling by the batch norms."""

from harness.checkpoint.audit import State, audit
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.epsilon import assume_eps, weigh_eps
from harness.sources.statistics.heads import misordered_heads
from harness.sources.statistics.input_range import weigh_input_range
from harness.sources.statistics.order import weigh_order


def weigh_statistics(source: Source, request: SourceRequest, lacking: Scaling) -> None:
    """`lacking` is the part of the stated scaling that the layers do not hold yet."""
    assumed = assume_eps(source, request)
    found = audit(source.net, source.params, request.images, lacking.apply)
    weigh_order(source, request, found)
    if source.audit != State.WRONG:  # or the statistics are not those of this network
        weigh_input_range(source, request, lacking)
        weigh_eps(source, request, assumed, found.bench, lacking)
    is_measured = source.binding and source.binding.decoder
    fits = source.audit in (State.CONFIRMED, State.REPAIRED)
    if found.bench and fits and not is_measured and not request.trust_cfg:
        source.differences += misordered_heads(source.net, found.bench)
