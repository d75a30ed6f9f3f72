"""Settle the order, the wiring, the epsilon and the input scaling by the batch norms."""

from harness.checkpoint.audit import State, audit, photograph_batch
from harness.checkpoint.statistics import Bench
from harness.formats.network import smaller
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.class_scores import misscored_heads
from harness.sources.statistics.epsilon import assume_eps, weigh_eps
from harness.sources.statistics.head_inputs import routes_into_heads
from harness.sources.statistics.heads import misordered_heads
from harness.sources.statistics.input_range import weigh_input_range
from harness.sources.statistics.order import weigh_head_inputs, weigh_order
from harness.sources.statistics.size_formula import misdecoded_sizes


def weigh_statistics(source: Source, request: SourceRequest, lacking: Scaling) -> None:
    """`lacking` is the part of the stated scaling that the layers do not hold yet."""
    assumed = assume_eps(source, request)
    found = audit(source.net, source.params, request.images, lacking.apply)
    weigh_order(source, request, found)
    if source.audit == State.WRONG:  # the statistics are not those of this network
        return
    weigh_input_range(source, request, lacking)
    weigh_eps(source, request, assumed, found.bench, lacking)
    weigh_heads(source, request, found.bench, lacking)


def weigh_heads(
    source: Source, request: SourceRequest, bench: Bench | None, lacking: Scaling
) -> None:
    if any(routes_into_heads(source.net)):
        bench = bench or _bench(source, lacking)
        weigh_head_inputs(source, request, bench)
    is_measured = source.binding and source.binding.decoder
    if source.net.heads and not (is_measured or request.trust_cfg):
        bench = bench or _bench(source, lacking)
        fits = source.audit in (State.CONFIRMED, State.REPAIRED)
        source.differences += misordered_heads(source.net, bench, fits)
        if source.questions:  # such as the input's scaling, which would distort the scores
            return
        source.differences += misscored_heads(source.net, bench)
        source.differences += misdecoded_sizes(source.net, bench, source.drafted)


def _bench(source: Source, lacking: Scaling) -> Bench:
    """For a network that the audit did not run, since it has no statistics."""
    net = smaller(source.net)
    return Bench(net, source.params, lacking.apply(photograph_batch(net.shape)))
