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
from harness.tracing.writing.activations import WIDEST_SHORT_CLAMP
from harness.tracing.writing.rewrite import rewrite
from harness.tracing.writing.workarounds import Workarounds


@dataclass(frozen=True)
class Style:
    """The choices that decide which layers a traced model becomes."""

    fork: str | None  # whose gaps are written around; None to follow the model layer by layer
    literal: bool  # as for `lower`
    workarounds: Workarounds = field(default_factory=Workarounds)
    widest_short_clamp: float = WIDEST_SHORT_CLAMP
    keeps_gradients: bool = False  # see `forks.training.overwritten_gradients`

    @classmethod
    def for_fork(cls, fork: str, workarounds: Workarounds) -> "Style":
        """Return the style in which `export` writes for this fork.

        The original's is literal, since cheap shuffles need the grouped routes that it lacks.
        """
        return cls(fork, literal=fork == P, workarounds=workarounds)

    def able_to_write(self, trace: Trace) -> "Style":
        """Return this style, but not literal if the model has a step that no single layer computes.

        A literal graph leaves bilinear upsampling foreign, which is of use only for matching.
        """
        if any(op.name == "upsample_bilinear2d" for op in trace.ops):
            return replace(self, literal=False)
        return self

    def with_floors(self, floored: frozenset[int]) -> "Style":
        """Return this style with a floor under these swishes. See `Workarounds.floored`."""
        return replace(self, workarounds=replace(self.workarounds, floored=floored))

    def nodes(
        self, trace: Trace, ends: list[Value], decodings: list[Decoding] | None
    ) -> list[Node]:
        """Return the nodes for `ends`, in a new graph of this style."""
        nodes = lower_heads(trace, ends, decodings, self.literal)
        if self.fork:
            nodes = rewrite(nodes, self.fork, self.widest_short_clamp)
        self.workarounds.apply(nodes)
        return nodes


def needs_workarounds(target: str | None) -> bool:
    """Return whether the file may run in AlexeyAB's or hank-ai's builds, which have the faults."""
    return target not in (P, CV)


def likely_styles(net: Network) -> Iterator[Style]:
    """Yield the styles in which this cfg may be written, in the order in which to try them.

    A cfg may follow the model literally, or be what `export` writes for some fork.
    """
    workarounds = Workarounds.seen_in(net)
    if workarounds != Workarounds():
        for fork in reversed(ALL):
            yield Style.for_fork(fork, workarounds)
    for literal in (True, False):
        yield Style(None, literal)
        for fork in ALL:
            yield Style(fork, literal)
    # Cfgs of format 1 have the short form of every clamp.
    for fork in DARKNETS:
        yield Style(fork, literal=True, widest_short_clamp=sys.float_info.max)
