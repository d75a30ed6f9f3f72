"""The text of a cfg: sections and keys with their lines. Mirrors parser.c:read_cfg."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from harness.errors import BadInput
from harness.files import StrPath, existing

# Two limits far above any real cfg, so that a wrong file gets a quick refusal.
MAX_BYTES = 4 << 20
MAX_LAYERS = 5000
BOM = "\ufeff"
_BLANKS = str.maketrans("", "", " \t\r")  # darknet deletes these inside values too
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_VALUE = re.compile(r"(=\s*)[^#;\r\n]*[^#;\s]")  # from the = up to any blanks and comment


@dataclass
class Section:
    """A `[name]` line and the keys below it, with their values as text."""

    name: str
    values: dict[str, str] = field(default_factory=dict)
    title: str = ""  # written as a comment above the section
    line: int = 0
    lines: dict[str, int] = field(default_factory=dict)  # each key's, counted from 1
    comments: dict[str, str] = field(default_factory=dict)  # what follows a value on its line


def read_text(path: StrPath) -> str:
    """Return the file as the user wrote it. `encode` gives back the same bytes."""
    return existing(path, "a cfg", MAX_BYTES).read_bytes().decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def split_lines(text: str) -> list[str]:
    """Return the lines as an editor numbers them, each with its own line end."""
    return _LINE.findall(text)


def line_end(line: str) -> str:
    """Return the line end for a new line beside this one: CRLF if it has that, or else LF."""
    return "\r\n" if line.endswith("\r\n") else "\n"


def parse(text: str, name: str) -> list[Section]:
    """Split a cfg into its sections. `name` stands for the file in errors."""
    if "\0" in text:
        raise BadInput(f"{name}: expected a cfg, found binary data or UTF-16. Save it as UTF-8.")
    sections: list[Section] = []
    for number, raw in enumerate(split_lines(text.removeprefix(BOM)), 1):
        line, *comment = re.split("[#;]", raw.rstrip("\n").translate(_BLANKS), maxsplit=1)
        key, equals, value = line.partition("=")
        if not line.strip():
            continue
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1], line=number))
        elif not equals or not sections:
            expected = "key=value or a [section]" if sections else "[net]"
            raise BadInput(
                f"{name}, line {number}: expected {expected}, found {raw.strip()[:40]!r}. "
                "Correct the line, or start it with # if it is a comment."
            )
        elif value and key not in sections[-1].values:  # the first of a repeated key wins
            section = sections[-1]
            section.values[key] = value
            section.lines[key] = number
            if comment:
                section.comments[key] = comment[0]
        if len(sections) > MAX_LAYERS + 1:
            raise BadInput(f"{name}, line {number}: expected at most {MAX_LAYERS} layers.")
    return sections


def dump(sections: Iterable[Section]) -> str:
    """Return the sections as the text of a cfg, with an empty line between them."""
    return "\n".join(map(_section_text, sections))


def _section_text(section: Section) -> str:
    lines = []
    if section.title:
        one_line = " ".join(section.title.split())
        lines.append(f"# {one_line}")
    lines.append(f"[{section.name}]")
    lines += [f"{key}={value}" for key, value in section.values.items()]
    return "\n".join(lines) + "\n"


def edit(text: str, changes: Iterable[tuple[Section, Mapping[str, object]]]) -> str:
    """Set keys of sections parsed from `text`, and leave every other character alone."""
    lines = split_lines(text)
    for section, values in changes:
        for key, value in values.items():
            if key in section.lines:
                position = section.lines[key] - 1
                lines[position] = _VALUE.sub(rf"\g<1>{value}", lines[position], count=1)
            else:  # the new line joins the header's item, so the others keep their positions
                header = lines[section.line - 1]
                end = line_end(header)
                lines[section.line - 1] = f"{header.rstrip()}{end}{key}={value}{end}"
    return "".join(lines)


def format_value(value: object) -> str:
    """Return a value as text that every fork's parser reads. Floats are rounded to float32."""
    if isinstance(value, tuple | list):
        return ",".join(map(format_value, value))
    if isinstance(value, float):
        return np.format_float_positional(np.float32(value), trim="-")
    return str(value)
