"""Faults of the builds that people make by default."""

from collections.abc import Mapping

from harness.causes import Difference
from harness.forks.fork import Fork
from harness.formats.network import Network


def build_faults(net: Network, fork: Fork, lowest: Mapping[int, float]) -> list[Difference]:
    """`lowest` has the lowest input that each swish was seen to get, by layer."""
    return []
