"""How a fork's cfg parser is described. `harness.forks.reading` checks a cfg against that."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from harness.forks import repairs
from harness.forks.repairs import Repair
from harness.formats.cfg import Section
from harness.formats.layer import Layer
from harness.formats.network import Network


@dataclass(frozen=True)
class Header:
    """A line that a fork takes for the start of a section."""

    name: str


@dataclass(frozen=True)
class Entry:
    """A line that a fork takes for `key=value`."""

    key: str
    value: str
    line: int


@dataclass(frozen=True)
class Objection:
    """A line at which a fork stops, or which it reads otherwise than we do."""

    line: int
    what: str  # what the fork does, as in "stops at the key 'max_crop'"
    fix: str  # the advice for the user
    repair: Repair  # of that line
    repairs_every_line: bool = False


@dataclass(frozen=True)
class Reading:
    """One section as we read it, beside the entries that a fork takes from its lines."""

    net: Network
    layer: Layer | None  # None for [net]
    entries: dict[str, Entry]

    @property
    def section(self) -> Section:
        return self.layer.section if self.layer else self.net.section

    @property
    def kind(self) -> str:
        return self.layer.kind if self.layer else "net"

    def text(self, key: str) -> str:
        """Return the key's value as the fork sees it, or "" if it sees no such key."""
        return self.entries[key].value if key in self.entries else ""

    def integer(self, key: str, default: int) -> int:
        """Return the key's value as the fork reads an integer."""
        return leading_int(self.text(key)) if key in self.entries else default

    def line(self, key: str) -> int:
        """Return the line that the fork takes the key from, or else the section's header."""
        return self.entries[key].line if key in self.entries else self.section.line

    def remove(self, key: str, what: str, fix: str = "Remove the line.") -> Objection:
        """Return an objection that is met by commenting out the key's line."""
        return Objection(self.line(key), what, fix, repairs.comment_out)

    def write(self, key: str, value: object, what: str) -> Objection:
        """Return an objection that is met by giving `key` this value."""
        wanted = repairs.assignment(key, value)
        if key in self.entries:
            fix = f"Write {wanted}, with nothing else on the line."
            return Objection(self.line(key), what, fix, repairs.set_value(key, value))
        return Objection(self.line(key), what, f"Add {wanted}.", repairs.add_below(key, value))


class Repeats(Enum):
    """What a parser does when a section has the same key twice."""

    FIRST_WINS = auto()
    LAST_WINS = auto()
    FATAL = auto()


Rule = Callable[[Reading], Iterator[Objection]]


@dataclass(frozen=True)
class Dialect:
    """One fork's cfg parser: how it reads lines and numbers, and what else it demands."""

    # A line without its LF, and its number. None if the fork skips the line.
    read_line: Callable[[str, int], Header | Entry | None]
    # An entry's text as an int or a float. None if the fork stops at it.
    read_number: Callable[[str, type], Any]
    # An entry's text as several of them.
    read_list: Callable[[str, type], tuple[Any, ...]]
    repeats: Repeats
    rules: tuple[Rule, ...]  # what else it asks of a section
    keeps_cr: bool = False  # takes the CR of a CRLF for part of the line
    knows_aliases: bool = True  # such as [conv] for [convolutional]
    # By kind and key, where they are not darknet's. None if the key is required.
    defaults: Mapping[str, Mapping[str, object]] = field(default_factory=dict)


def leading_int(text: str) -> int:
    """Return the integer that the text starts with, or 0, as C's atoi does."""
    found = re.match(r"[-+]?[0-9]{1,18}", text)
    return int(found[0]) if found else 0


def leading_float(text: str) -> float:
    """Return the number that the text starts with, or 0, as C's atof does."""
    found = re.match(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
    return float(found[0]) if found else 0.0


def leading_number(text: str, kind: type) -> int | float:
    return leading_int(text) if kind is int else leading_float(text)
