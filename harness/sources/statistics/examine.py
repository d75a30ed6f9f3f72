"""Run every check of this package on a source, in order."""

from harness.checkpoint.audit import State, audit, photograph_batch
from harness.checkpoint.statistics import AuditRun
from harness.formats.network import at_small_size
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.class_scores import misscored_heads
from harness.sources.statistics.epsilon import assume_eps, check_eps
from harness.sources.statistics.head_inputs import check_head_inputs, routes_into_heads
from harness.sources.statistics.heads import misordered_heads
from harness.sources.statistics.input_range import examine_input_range
from harness.sources.statistics.order import examine_order
from harness.sources.statistics.size_formula import misdecoded_sizes


def examine_statistics(source: Source, request: SourceRequest, lacking: Scaling) -> None:
    """Check the order, the wiring, the input scaling, the epsilon and the heads.

    `lacking` is the part of the stated scaling that the layers do not hold yet.
    """
    assumed_eps = assume_eps(source, request)
    result = audit(source.net, source.params, request.images, lacking.apply)
    examine_order(source, request, result)
    if source.audit == State.WRONG:  # the statistics are not those of this network
        return
    examine_input_range(source, request, lacking)
    check_eps(source, request, assumed_eps, result.run, lacking)
    examine_heads(source, request, result.run, lacking)


def examine_heads(
    source: Source, request: SourceRequest, run: AuditRun | None, lacking: Scaling
) -> None:
    """Check what feeds the heads, and how their outputs are laid out and decoded.

    `run` is the audit's, or None for a network without statistics.
    """
    if any(routes_into_heads(source.net)):
        run = run or _run_on_photographs(source, lacking)
        check_head_inputs(source, request, run)

    has_own_boxes = source.binding and source.binding.decoder  # those are better evidence
    if not source.net.heads or has_own_boxes or request.trust_cfg:
        return
    run = run or _run_on_photographs(source, lacking)
    is_confirmed = source.audit in (State.CONFIRMED, State.REPAIRED)
    source.differences += misordered_heads(source.net, run, is_confirmed)
    if source.questions:  # such as the input's scaling, which would distort the scores
        return
    source.differences += misscored_heads(source.net, run)
    source.differences += misdecoded_sizes(source.net, run, source.drafted)


def _run_on_photographs(source: Source, lacking: Scaling) -> AuditRun:
    net = at_small_size(source.net)
    return AuditRun(net, source.params, lacking.apply(photograph_batch(net.shape)))
