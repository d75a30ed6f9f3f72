"""What `detect` found, as text, JSON and pictures."""

import dataclasses
import json
import struct
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from harness.console import printable
from harness.images.decoding import as_picture
from harness.images.pictures import encode
from harness.inference.results import Detected, ImageDetections, Method
from harness.report.data import SCHEMA
from harness.report.picture import DARKNET, SIDE, contact_sheet, draw_box, on_a_tile

JSON_MARK = b'"detected"'
# A text chunk in each picture that we draw. Only a PNG that has it is ever replaced.
PNG_MARK = b"tEXtSoftware\0darknet-harness"
_END_OF_PNG_HEADER = 33  # bytes: the signature and IHDR, which has to come first
_SIDES = 384, 1920  # the range of a picture's longer side, in which its labels can be read


def method_lines(method: Method) -> list[tuple[str, str]]:
    """Rows of a heading and its text."""
    width, height = method.size
    suppression = (
        f"scores above {method.threshold:g}, suppressed within a class above an IoU of "
        f"{method.overlap:g}, at most {method.max_boxes} an image"
    )
    return [
        ("File", f"{method.file}, with {method.cfg}" if method.cfg else method.file),
        ("Run by", method.computed_by),
        ("Fit", f"{method.fit} to {width}×{height}, {method.fit_origin}"),
        ("Boxes", suppression),
    ]


def headed(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [f"  {heading + ':':10} {value}" for heading, value in rows]


def as_text(lines: Sequence[str]) -> str:
    """A class name or a path can neither drive the terminal nor start a line of its own."""
    return printable("\n".join(line.replace("\n", " ") for line in lines))


def text(result: Detected) -> str:
    lines = list(result.notes)
    for number, image in enumerate(result.images, 1):
        title = image.path or f"Image {number}"
        lines.append(title if image.boxes else f"{title}: nothing found")
        longest = max((len(box.name) for box in image.boxes), default=0)
        for box in image.boxes:
            left, top, width, height = box.box
            place = f"left {left:.0f}, top {top:.0f}, width {width:.0f}, height {height:.0f}"
            lines.append(f"  {box.name:{longest}}  {box.score:.2f}  {place}")
    count = sum(len(image.boxes) for image in result.images)
    lines.append(f"Boxes: {count}. Images: {len(result.images)}.")
    return as_text([*lines, *headed(method_lines(result.method))])


def as_json(result: Detected) -> bytes:
    record = {"schema": SCHEMA, "kind": "detected"} | dataclasses.asdict(result)
    return json.dumps(record, indent=1, allow_nan=False).encode() + b"\n"


def as_png(pixels: np.ndarray, found: ImageDetections) -> bytes:
    return _marked_png(_drawn(pixels, found, int(np.clip(max(found.size), *_SIDES))))


def tile(pixels: np.ndarray, found: ImageDetections) -> np.ndarray:
    return on_a_tile(_drawn(pixels, found, SIDE))


def as_sheet(tiles: list[np.ndarray]) -> bytes:
    return _marked_png(contact_sheet(tiles))


def _drawn(pixels: np.ndarray, found: ImageDetections, longest: int) -> np.ndarray:
    picture = Image.fromarray(as_picture(pixels, longest))
    for box in reversed(found.boxes):  # the best on top
        place = np.multiply(box.box, longest / max(found.size))
        draw_box(picture, place, DARKNET, 2, f"{box.name} {box.score:.2f}")
    return np.asarray(picture)


def _marked_png(picture: np.ndarray) -> bytes:
    png = encode(picture)
    length = struct.pack(">I", len(PNG_MARK) - len(b"tEXt"))
    chunk = length + PNG_MARK + struct.pack(">I", zlib.crc32(PNG_MARK))
    return png[:_END_OF_PNG_HEADER] + chunk + png[_END_OF_PNG_HEADER:]
