"""The ways in which one traced model can be written as layers."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from harness.formats.decoding import Decoding
from harness.formats.kinds import ALL, CV, DARKNETS, P
from harness.formats.network import Network
from harness.tracing.heads.layers import lower_heads
from harness.tracing.lowering.graph import Node
from harness.tracing.recording.record import Trace, Value
from harness.tracing.writing.rewrite import WIDEST_SHORT_CLAMP, rewrite
from harness.tracing.writing.workarounds import Workarounds


@dataclass(frozen=True)
class Style:
    fork: str | None  # whose gaps are written around; None to follow the model layer by layer
    literal: bool  # as for `lower`
    workarounds: Workarounds = field(default_factory=Workarounds)
    widest_short_clamp: float = WIDEST_SHORT_CLAMP
    keeps_gradients: bool = False  # see `forks.training.overwritten_gradients`

    @classmethod
    def for_fork(cls, fork: str, workarounds: Workarounds) -> "Style":
        """As `export` writes. Cheap shuffles need grouped routes, which the original lacks."""
        return cls(fork, fork == P, workarounds)

    def with_floors(self, floored: frozenset[int]) -> "Style":
        return replace(self, workarounds=replace(self.workarounds, floored=floored))

    def nodes(
        self, trace: Trace, ends: list[Value], decodings: list[Decoding] | None
    ) -> list[Node]:
        nodes = lower_heads(trace, ends, decodings, self.literal)
        if self.fork:
            nodes = rewrite(nodes, self.fork, self.widest_short_clamp)
        self.workarounds.apply(nodes)
        return nodes


def needs_workarounds(target: str | None) -> bool:
    """Only AlexeyAB's and hank-ai's builds have the faults."""
    return target not in (P, CV)


def likely_styles(net: Network) -> Iterator[Style]:
    """A cfg may follow the model literally, or be what `export` writes for some fork."""
    seen = Workarounds.seen_in(net)
    if seen != Workarounds():
        yield from (Style.for_fork(fork, seen) for fork in reversed(ALL))
    for literal in (True, False):
        yield from (Style(fork, literal) for fork in (None, *ALL))
    # Cfgs of format 1 have the short form of every clamp.
    yield from (Style(fork, True, widest_short_clamp=sys.float_info.max) for fork in DARKNETS)
