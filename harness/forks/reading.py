"""Read a cfg as a fork's parser does, and object wherever that is not what we read."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

from harness.forks import repairs
from harness.forks.dialect import Dialect, Entry, Header, Objection, Reading, Repeats
from harness.forks.fork import Fork
from harness.formats import cfg, options
from harness.formats.kinds import KINDS, NET, Key
from harness.formats.layer import Layer
from harness.formats.network import Network

Lines = dict[int, str]  # by number, each without its LF


def objections(net: Network, fork: Fork) -> list[Objection]:
    """In the order of lines.

    What the fork cannot run however it is spelled is left to `support.misreadings`.
    """
    # A BOM or a CR upsets many lines at once. It is named as the cause, without its effects.
    numbered = enumerate(cfg.split_lines(net.text.removeprefix(cfg.BOM)), 1)
    lines = {number: line.removesuffix("\n") for number, line in numbered}
    without_cr = {number: line.removesuffix("\r") for number, line in lines.items()}
    found = _in_lines(net, fork, without_cr)
    causes = []
    if net.text.startswith(cfg.BOM) and _trips_on_bom(fork.dialect, lines[1]):
        fix = "Save the file as UTF-8 without a BOM."
        causes.append(Objection(1, "stops at the byte order mark", fix, repairs.drop_bom))
    if line := _lone_cr(net.text, fork.dialect):
        causes.append(_line_ends(line, "does not take a CR alone for the end of a line"))
    elif fork.dialect.keeps_cr and lines != without_cr:
        upset = {x.line for x in _in_lines(net, fork, lines)} - {x.line for x in found}
        if upset:
            causes.append(_line_ends(min(upset), "takes the CR of a CRLF for part of the line"))
    return sorted(causes + found, key=lambda objection: objection.line)


def _trips_on_bom(dialect: Dialect, first_line: str) -> bool:
    return dialect.read_line(cfg.BOM + first_line, 1) != dialect.read_line(first_line, 1)


def _lone_cr(text: str, dialect: Dialect) -> int | None:
    """The first line that a fork joins to the next."""
    pattern = r"\r(?=[^\n])" if dialect.keeps_cr else r"\S[ \t]*\r(?=[ \t\r]*\S)"
    found = re.search(pattern, text)
    return len(cfg.split_lines(text[: found.end()])) if found else None


def _line_ends(line: int, what: str) -> Objection:
    fix = "Save the file with Unix (LF) line ends."
    return Objection(line, what, fix, repairs.end_with_lf, repairs_every_line=True)


def _in_lines(net: Network, fork: Fork, lines: Lines) -> list[Objection]:
    """At most one for a line."""
    found = [
        Objection(
            number, "stops at this line before [net]", "Start it with #.", repairs.comment_out
        )
        for number in range(1, net.section.line)
        if fork.dialect.read_line(lines[number], number)
    ]
    starts = [net.section.line, *(layer.section.line for layer in net.layers)]
    ends = [*starts[1:], len(lines) + 1]
    for layer, start, end in zip([None, *net.layers], starts, ends, strict=True):
        if layer is None or fork.name in KINDS[layer.kind].forks:
            own_lines = {number: lines[number] for number in range(start, end)}
            found += _in_section(net, layer, fork, own_lines)
    first: dict[int, Objection] = {}
    for objection in found:
        first.setdefault(objection.line, objection)
    return [first[line] for line in sorted(first)]


def _in_section(net: Network, layer: Layer | None, fork: Fork, lines: Lines) -> list[Objection]:
    dialect = fork.dialect
    tokens = {number: dialect.read_line(line, number) for number, line in lines.items()}
    entries = [token for token in tokens.values() if isinstance(token, Entry)]
    # Of a repeated key, the entry that comes last here is kept.
    by_rank = entries if dialect.repeats is Repeats.LAST_WINS else entries[::-1]
    reading = Reading(net, layer, {entry.key: entry for entry in by_rank})
    found = list(_headers(reading, dialect, tokens))
    if dialect.repeats is Repeats.FATAL:
        found += _repeats(reading, entries)
    found += _values(reading, fork)
    for rule in dialect.rules:
        found += rule(reading)
    return found


def _headers(
    reading: Reading, dialect: Dialect, tokens: dict[int, Header | Entry | None]
) -> Iterator[Objection]:
    section = reading.section
    name = section.name if dialect.knows_aliases else reading.kind
    for number, token in tokens.items():
        if number == section.line and token != Header(name):
            what = f"does not take this line for [{name}]"
            fix = f"Write [{name}], with nothing else on the line."
            yield Objection(number, what, fix, repairs.set_header(name))
        elif number != section.line and isinstance(token, Header):
            yield Objection(number, "takes this for a section", "Remove it.", repairs.comment_out)


def _repeats(reading: Reading, entries: list[Entry]) -> Iterator[Objection]:
    counts = Counter(entry.key for entry in entries)
    for entry in entries:
        kept = reading.section.lines.get(entry.key, reading.line(entry.key))
        if entry.line != kept and counts[entry.key] > 1:
            what = f"stops at a second {entry.key[:40]}, beside that of line {kept}"
            yield Objection(entry.line, what, "Remove one of them.", repairs.comment_out)


def _values(reading: Reading, fork: Fork) -> Iterator[Objection]:
    """Compare every key that affects inference there."""
    keys = KINDS[reading.kind].keys if reading.layer else NET
    defaults = fork.dialect.defaults.get(reading.kind, {})
    for name, key in keys.items():
        if key.forks and fork.name not in key.forks:
            continue
        ours = _our_value(reading, name, key)
        if name in reading.entries:
            yield from _entry(reading, fork.dialect, name, key, ours)
        elif name in reading.section.lines and ours != key.default:
            line = reading.section.lines[name]
            fix = f"Write {repairs.assignment(name, ours)}."
            yield Objection(line, "skips this line", fix, repairs.set_value(name, ours))
        elif name in defaults and defaults[name] is None:
            yield reading.write(name, ours, f"stops because {name} is missing")
        elif name in defaults and defaults[name] != ours:
            what = f"takes a missing {name} for {defaults[name]}, where darknet takes {ours}"
            yield reading.write(name, ours, what)


def _our_value(reading: Reading, name: str, key: Key) -> Any:
    if name in reading.section.values and name != "anchors":
        return options.typed(name, key, reading.section.values[name])
    return reading.layer[name] if reading.layer else key.default


def _entry(
    reading: Reading, dialect: Dialect, name: str, key: Key, ours: Any
) -> Iterator[Objection]:
    entry = reading.entries[name]
    theirs: Any
    if key.type is str:
        theirs = entry.value
    elif item_type := get_args(key.type):
        theirs = dialect.read_list(entry.value, item_type[0])
    else:
        theirs = dialect.read_number(entry.value, key.type)
    if name == "anchors":  # the fork's own rules know what it does with a surplus
        theirs = theirs[: len(ours)]
    if theirs == ours:
        return
    what = f"reads this as {repairs.assignment(name, theirs)[:80]}"
    if theirs is None:
        what = f"stops at the value {entry.value[:40]!r} of {name}"
    our_line = reading.section.lines.get(name)
    if our_line == entry.line:
        yield reading.write(name, ours, what)
    elif our_line:
        yield reading.remove(name, f"takes {name} from here, not from line {our_line}")
    else:
        yield reading.remove(name, what)
