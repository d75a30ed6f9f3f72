"""What each fork's parsers make of the bytes of a cfg and a names file."""

import codecs
from bisect import bisect_right
from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.forks.fork import Fork, NamesReader
from harness.forks.reading import objections
from harness.formats.network import Network

# Bytes. A box's names and score share a buffer of 4096 (image.c), and AlexeyAB's JSON has 2048.
_LONGEST_NAME = 1024


def cfg_objections(net: Network, fork: Fork) -> list[Difference]:
    """Return each line at which `fork` stops, or which it reads otherwise than we do."""
    starts = [layer.section.line for layer in net.layers]
    found = []
    for objection in objections(net, fork):
        place = f"{net.file}, line {objection.line}"
        index = None
        if objection.line >= starts[0]:  # or else it is in [net]
            index = bisect_right(starts, objection.line) - 1
            place += f", {net.layers[index]}"
        message = f"{place}: {fork.title} {objection.what}."
        found.append(Difference(Cause.CFG_TEXT, index, message, objection.fix))
    return found


def names_objections(file: str, data: bytes, fork: Fork) -> list[Difference]:
    """Return where `fork` stops, or gets other labels than we do, once for each kind of fault."""
    found: dict[str, Difference] = {}
    for number, what, fix in _names_problems(data, fork.names_reader):
        message = f"{file}, line {number}: {fork.title} {what}."
        found.setdefault(what, Difference(Cause.NAMES, None, message, fix))
    return list(found.values())


def _names_problems(data: bytes, reader: NamesReader) -> Iterator[tuple[int, str, str]]:
    """Yield each faulty line's number, what the fork does there, and the fix."""
    if data.startswith(codecs.BOM_UTF8) and reader.keeps_bom:
        what = "takes the byte order mark for part of the first name"
        yield 1, what, "Save the file as UTF-8 without a BOM."
    lines = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n")
    names = [line.decode(errors="replace").strip() for line in lines]
    last_named = max((number for number, name in enumerate(names, 1) if name), default=0)
    use_lf = "Save the file with Unix (LF) line ends."
    for number, (line, name) in enumerate(zip(lines, names, strict=True), 1):
        if not name:
            if reader.counts_lines:
                yield number, "counts this empty line as a class, and stops", "Remove the line."
            elif number < last_named:
                what = "takes this empty line for a name, which shifts every later label"
                yield number, what, "Remove the line."
            continue
        if "\r" in name:
            yield number, "does not take a CR alone for the end of a line", use_lf
        elif reader.keeps_cr and b"\r" in line:
            yield number, "takes the CR of a CRLF for part of the name", use_lf
        if reader.draws_glyphs and not line.isascii():
            what = "has glyphs only for ASCII, and reads outside them when it draws this name"
            yield number, what, "Spell the name in ASCII."
        if reader.draws_glyphs and len(line) > _LONGEST_NAME:
            what = "copies names into buffers of a fixed size, which this one can overrun"
            yield number, what, f"Shorten it to {_LONGEST_NAME} bytes."
