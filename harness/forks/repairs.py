"""Edits to one line of a cfg. Each takes the line with its end, and returns what replaces it."""

import re
from collections.abc import Callable

import numpy as np

from harness.formats.cfg import BOM

Repair = Callable[[str], str]


def comment_out(line: str) -> str:
    return f"# {line}"


def drop_bom(line: str) -> str:
    return line.removeprefix(BOM)


def end_with_lf(line: str) -> str:
    return re.sub(r"\r\n?", "\n", line)


def set_header(name: str) -> Repair:
    """A comment moves below the header: one above it would read as the layer's title."""

    def repair(line: str) -> str:
        comment = _comment(line)
        below = f"{comment}{_end(line)}" if comment else ""
        return f"[{name}]{_end(line)}{below}"

    return repair


def set_value(key: str, value: object) -> Repair:
    """A comment moves to a line of its own, above the key."""

    def repair(line: str) -> str:
        comment = _comment(line)
        above = f"{comment}{_end(line)}" if comment else ""
        return f"{above}{assignment(key, value)}{_end(line)}"

    return repair


def add_below(key: str, value: object) -> Repair:
    def repair(line: str) -> str:
        return f"{line.rstrip()}{_end(line)}{assignment(key, value)}{_end(line)}"

    return repair


def assignment(key: str, value: object) -> str:
    """`key=value` as every fork reads it. Unlike `cfg.spell`, it rounds nothing."""
    items = value if isinstance(value, tuple) else (value,)
    texts = [
        np.format_float_positional(item, trim="-") if isinstance(item, float) else str(item)
        for item in items
    ]
    return f"{key}={','.join(texts)}"


def _comment(line: str) -> str:
    found = re.search(r"[#;](.*)", line.rstrip())
    return f"#{found[1]}" if found else ""


def _end(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else "\n"
