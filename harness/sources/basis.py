"""A basis for every fact of a source, also for those on which no evidence spoke."""

from collections.abc import Iterable
from dataclasses import replace

from harness.facts import Basis, Claim, Fact
from harness.sources.source import Source

_IN_EVERY_CFG = (Fact.WIRING, Fact.GEOMETRY, Fact.ACTIVATIONS)
_IN_A_HEAD = (Fact.ANCHORS, Fact.MASKS, Fact.DECODING)


def all_claims(source: Source, others: Iterable[Claim] = (), agreed: bool = False) -> list[Claim]:
    """Nothing is proven unless an engine ran and `agreed`."""
    net = source.net
    stated = _IN_EVERY_CFG + (_IN_A_HEAD if net.heads else ())
    claims = {fact: Claim(fact, Basis.GIVEN, "as the cfg says") for fact in stated}
    claims[Fact.ORDER] = Claim(Fact.ORDER, Basis.GIVEN, "as the file has them")
    claims[Fact.INPUT_SCALING] = Claim(Fact.INPUT_SCALING, Basis.GUESSED, "as darknet feeds it")
    if any("variance" in layer.arrays for layer in net.weighted):
        claims[Fact.EPSILON] = Claim(Fact.EPSILON, Basis.GUESSED, "darknet's own")
    claims |= source.claims
    claims |= {claim.fact: claim for claim in others}
    ordered = [claims[fact] for fact in Fact if fact in claims]
    return ordered if agreed else list(map(_unproven, ordered))


def _unproven(claim: Claim) -> Claim:
    return replace(claim, basis=Basis.READ) if claim.basis == Basis.PROVEN else claim
