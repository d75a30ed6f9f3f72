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
Tokens = dict[int, Header | Entry | None]  # what a fork makes of each line


def objections(net: Network, fork: Fork) -> list[Objection]:
    """Return the fork's objections to the cfg's text, in the order of lines.

    What the fork cannot run however it is written is left to `support.misreadings`.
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
        upset_by_cr = _line_numbers(_in_lines(net, fork, lines)) - _line_numbers(found)
        if upset_by_cr:
            what = "takes the CR of a CRLF for part of the line"
            causes.append(_line_ends(min(upset_by_cr), what))
    return sorted(causes + found, key=lambda objection: objection.line)


def first_on_each_line(found: list[Objection]) -> list[Objection]:
    """Return at most one objection for a line, in the order of lines."""
    first: dict[int, Objection] = {}
    for objection in found:
        first.setdefault(objection.line, objection)
    return [first[line] for line in sorted(first)]


def _line_numbers(found: list[Objection]) -> set[int]:
    return {objection.line for objection in found}


def _trips_on_bom(dialect: Dialect, first_line: str) -> bool:
    return dialect.read_line(cfg.BOM + first_line, 1) != dialect.read_line(first_line, 1)


def _lone_cr(text: str, dialect: Dialect) -> int | None:
    """Return the first line that ends in a CR alone, which a fork joins to the next."""
    pattern = r"\r(?=[^\n])" if dialect.keeps_cr else r"\S[ \t]*\r(?=[ \t\r]*\S)"
    found = re.search(pattern, text)
    return len(cfg.split_lines(text[: found.end()])) if found else None


def _line_ends(line: int, what: str) -> Objection:
    fix = "Save the file with Unix (LF) line ends."
    return Objection(line, what, fix, repairs.end_with_lf, repairs_every_line=True)


def _in_lines(net: Network, fork: Fork, lines: Lines) -> list[Objection]:
    """Return the objections to these lines, at most one for each."""
    found = []
    for number in range(1, net.section.line):
        if fork.dialect.read_line(lines[number], number):
            what = "stops at this line before [net]"
            found.append(Objection(number, what, "Start it with #.", repairs.comment_out))
    starts = [net.section.line, *(layer.section.line for layer in net.layers)]
    ends = [*starts[1:], len(lines) + 1]
    for layer, start, end in zip([None, *net.layers], starts, ends, strict=True):
        if layer is None or fork.name in KINDS[layer.kind].forks:
            own_lines = {number: lines[number] for number in range(start, end)}
            found += _in_section(net, layer, fork, own_lines)
    return first_on_each_line(found)


def _in_section(net: Network, layer: Layer | None, fork: Fork, lines: Lines) -> list[Objection]:
    """Return the objections to the lines of one section. `layer` is None for [net]."""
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


def _headers(reading: Reading, dialect: Dialect, tokens: Tokens) -> Iterator[Objection]:
    """Object if the fork misreads the section's header, or takes another line for one."""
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
    """Object to each repetition of a key, but not to the line that we read it from."""
    counts = Counter(entry.key for entry in entries)
    for entry in entries:
        kept = reading.section.lines.get(entry.key, reading.line(entry.key))
        if entry.line != kept and counts[entry.key] > 1:
            what = f"stops at a second {entry.key[:40]}, beside that of line {kept}"
            yield Objection(entry.line, what, "Remove one of them.", repairs.comment_out)


def _values(reading: Reading, fork: Fork) -> Iterator[Objection]:
    """Compare the fork's value with ours, for every key that affects inference there."""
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
    """Return the key's value as the cfg states it, or else the layer's default.

    Anchors come from the layer, which has dropped those past `num`.
    """
    if name in reading.section.values and name != "anchors":
        return options.typed(name, key, reading.section.values[name])
    return reading.layer[name] if reading.layer else key.default


def _their_value(dialect: Dialect, key: Key, text: str) -> Any:
    """Return what the fork reads from an entry's text, or None if it stops at it."""
    if key.type is str:
        return text
    if item_types := get_args(key.type):
        return dialect.read_list(text, item_types[0])
    return dialect.read_number(text, key.type)


def _entry(
    reading: Reading, dialect: Dialect, name: str, key: Key, ours: Any
) -> Iterator[Objection]:
    """Object if the fork reads another value than `ours` from its entry for the key."""
    entry = reading.entries[name]
    theirs = _their_value(dialect, key, entry.value)
    if name == "anchors":  # the fork's own rules know what it does with a surplus
        theirs = theirs[: len(ours)]
    if theirs == ours:
        return
    if theirs is None:
        what = f"stops at the value {entry.value[:40]!r} of {name}"
    else:
        what = f"reads this as {repairs.assignment(name, theirs)[:80]}"
    our_line = reading.section.lines.get(name)
    if our_line == entry.line:
        yield reading.write(name, ours, what)
    elif our_line:
        yield reading.remove(name, f"takes {name} from here, not from line {our_line}")
    else:
        yield reading.remove(name, what)
