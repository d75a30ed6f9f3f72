"""Repair a cfg's text until the forks' parsers accept it."""

from collections.abc import Sequence

from harness.forks.dialect import Objection
from harness.forks.fork import Fork
from harness.forks.reading import first_on_each_line, objections
from harness.formats import cfg
from harness.formats.network import Network, parse_network


def tidied(net: Network, forks: Sequence[Fork]) -> str:
    """Return the cfg's text with the fewest changes that let each of `forks` read it as we do."""
    # One repair can call for another: without its policy, a cfg's steps are unknown keys.
    while found := [objection for fork in forks for objection in objections(net, fork)]:
        repaired = _repaired(net.text, found)
        assert repaired != net.text, found
        net = parse_network(repaired, net.file)
    return net.text


def _repaired(text: str, found: list[Objection]) -> str:
    """Apply one round of repairs: one that changes every line, or else one for each line."""
    lines = cfg.split_lines(text)
    for objection in found:
        if objection.repairs_every_line:
            return "".join(map(objection.repair, lines))
    for objection in first_on_each_line(found):
        position = objection.line - 1
        lines[position] = objection.repair(lines[position])
    return "".join(lines)
