"""Give every fact of a source a basis, including the facts that no evidence was found for."""

from collections.abc import Iterable
from dataclasses import replace

from harness.facts import Basis, Claim, Fact
from harness.formats.network import Network
from harness.sources.source import Source

_IN_EVERY_CFG = (Fact.WIRING, Fact.GEOMETRY, Fact.ACTIVATIONS)
_IN_A_HEAD = (Fact.ANCHORS, Fact.MASKS, Fact.DECODING)


def all_claims(source: Source, others: Iterable[Claim] = (), agreed: bool = False) -> list[Claim]:
    """Return one claim for each fact that applies. Those in `others` replace the source's.

    Nothing counts as proven unless an engine ran and `agreed`.
    """
    claims = {claim.fact: claim for claim in _default_claims(source.net)}
    claims |= source.claims
    claims |= {claim.fact: claim for claim in others}
    ordered = [claims[fact] for fact in Fact if fact in claims]
    return ordered if agreed else list(map(_unproven, ordered))


def _default_claims(net: Network) -> list[Claim]:
    """Return what each fact rests on where there is no evidence."""
    stated = _IN_EVERY_CFG + _IN_A_HEAD if net.heads else _IN_EVERY_CFG
    claims = [Claim(fact, Basis.GIVEN, "as the cfg says") for fact in stated]
    claims.append(Claim(Fact.ORDER, Basis.GIVEN, "as the file has them"))
    claims.append(Claim(Fact.INPUT_SCALING, Basis.GUESSED, "as darknet feeds it"))
    if any("variance" in layer.arrays for layer in net.weighted):
        claims.append(Claim(Fact.EPSILON, Basis.GUESSED, "darknet's own"))
    return claims


def _unproven(claim: Claim) -> Claim:
    return replace(claim, basis=Basis.READ) if claim.basis == Basis.PROVEN else claim
