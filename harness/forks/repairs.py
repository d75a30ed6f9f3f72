"""Edits to one line of a cfg. Each takes the line with its end, and returns what replaces it."""

import re
from collections.abc import Callable

import numpy as np

from harness.formats.cfg import BOM, line_end

Repair = Callable[[str], str]


def comment_out(line: str) -> str:
    return f"# {line}"


def drop_bom(line: str) -> str:
    return line.removeprefix(BOM)


def end_with_lf(line: str) -> str:
    return re.sub(r"\r\n?", "\n", line)


def set_header(name: str) -> Repair:
    """Return a repair that rewrites a section's header.

    A comment on the line moves below it, since one above would read as the layer's title.
    """

    def repair(line: str) -> str:
        comment = _comment(line)
        below = f"{comment}{line_end(line)}" if comment else ""
        return f"[{name}]{line_end(line)}{below}"

    return repair


def set_value(key: str, value: object) -> Repair:
    """Return a repair that rewrites a key. A comment on the line moves above it."""

    def repair(line: str) -> str:
        comment = _comment(line)
        above = f"{comment}{line_end(line)}" if comment else ""
        return f"{above}{assignment(key, value)}{line_end(line)}"

    return repair


def add_below(key: str, value: object) -> Repair:
    """Return a repair that keeps the line, and adds a key after it."""

    def repair(line: str) -> str:
        return f"{line.rstrip()}{line_end(line)}{assignment(key, value)}{line_end(line)}"

    return repair


def assignment(key: str, value: object) -> str:
    """Return `key=value` as every fork reads it. Unlike `cfg.format_value`, it rounds nothing."""
    items = value if isinstance(value, tuple) else (value,)
    texts = [
        np.format_float_positional(item, trim="-") if isinstance(item, float) else str(item)
        for item in items
    ]
    return f"{key}={','.join(texts)}"


def _comment(line: str) -> str:
    """Return the line's comment, starting with #, or "" if it has none."""
    found = re.search(r"[#;](.*)", line.rstrip())
    return f"#{found[1]}" if found else ""
