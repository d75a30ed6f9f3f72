"""Record how much of the cfg's wiring the batch norms confirm."""

from harness.checkpoint.statistics import AuditRun
from harness.facts import Basis, Fact
from harness.formats.layer import Layer
from harness.sources.source import Source
from harness.sources.statistics.head_inputs import routes_into_heads
from harness.sources.statistics.reorg import reorgs


def claim_wiring(source: Source, confirming_run: AuditRun | None) -> None:
    """Claim the wiring, and name each layer that no batch norm can confirm.

    `confirming_run` is the audit's run if all its statistics matched, and otherwise None.
    """
    if confirming_run:
        routes = _untested_routes(confirming_run)
    else:
        routes = [route for route, _ in routes_into_heads(source.net)]
    doubts = [
        f"the order of the inputs of {route} at line {route.line('layers')}, which no batch norm "
        "follows"
        for route in routes
    ]
    doubts += [
        f"the order of the pixels in {layer} at line {layer.line()}" for layer in reorgs(source.net)
    ]
    if doubts:
        extent = "unproven" if confirming_run else "all unproven, including"
        source.claim(Fact.WIRING, Basis.GIVEN, f"as the cfg says; {extent}: {'; '.join(doubts)}")
    elif confirming_run:
        source.claim(Fact.WIRING, Basis.READ, "the batch-norm statistics fit it")


def _untested_routes(run: AuditRun) -> list[Layer]:
    """Return the concatenations that lead to no measured batch norm."""
    before_a_norm: set[int] = set()
    for layer in reversed(run.net.layers):
        if run.has_measured_norm(layer.index) or layer.index in before_a_norm:
            before_a_norm.update(layer.input_indices)
    routes = [
        layer for layer in run.net.layers if layer.kind == "route" and len(layer.input_indices) > 1
    ]
    return [route for route in routes if route.index not in before_a_norm]
