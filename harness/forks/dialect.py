"""What a fork declares about its cfg parser. `harness.forks.text` holds a cfg against it."""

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
    name: str


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    line: int


@dataclass(frozen=True)
class Objection:
    line: int
    what: str  # what the fork does, as in "stops at the key 'max_crop'"
    fix: str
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
        return self.entries[key].value if key in self.entries else ""

    def whole(self, key: str, default: int) -> int:
        return leading_int(self.text(key)) if key in self.entries else default

    def line(self, key: str) -> int:
        return self.entries[key].line if key in self.entries else self.section.line

    def remove(self, key: str, what: str, fix: str = "Remove the line.") -> Objection:
        return Objection(self.line(key), what, fix, repairs.comment_out)

    def write(self, key: str, value: object, what: str) -> Objection:
        """An objection that is met by giving `key` this value."""
        wanted = repairs.assignment(key, value)
        if key in self.entries:
            fix = f"Write {wanted}, with nothing else on the line."
            return Objection(self.line(key), what, fix, repairs.set_value(key, value))
        return Objection(self.line(key), what, f"Add {wanted}.", repairs.add_below(key, value))


class Repeats(Enum):
    FIRST_WINS = auto()
    LAST_WINS = auto()
    FATAL = auto()


Rule = Callable[[Reading], Iterator[Objection]]


@dataclass(frozen=True)
class Dialect:
    # A line without its LF, and its number. None if the fork skips the line.
    read_line: Callable[[str, int], Header | Entry | None]
    # An entry's text as an int or a float. None if the fork stops at it.
    read_number: Callable[[str, type], Any]
    # An entry's text as several of them.
    read_list: Callable[[str, type], tuple[Any, ...]]
    repeats: Repeats
    rules: tuple[Rule, ...]  # what else it asks of a section
    keeps_cr: bool = False
    knows_aliases: bool = True
    # By kind and key, where they are not darknet's. None if the key is required.
    defaults: Mapping[str, Mapping[str, object]] = field(default_factory=dict)


def leading_int(text: str) -> int:
    """As C's atoi."""
    found = re.match(r"[-+]?[0-9]{1,18}", text)
    return int(found[0]) if found else 0


def leading_float(text: str) -> float:
    """As C's atof."""
    found = re.match(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text)
    return float(found[0]) if found else 0.0


def leading_number(text: str, kind: type) -> int | float:
    return leading_int(text) if kind is int else leading_float(text)
