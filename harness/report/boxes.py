"""What `detect` found, as text, JSON and pictures."""

import dataclasses
import struct
import zlib

import numpy as np
from PIL import Image

from harness.images.decoding import as_picture
from harness.images.pictures import encode
from harness.inference.results import Detected, ImageDetections, Method
from harness.report.data import json_bytes
from harness.report.picture import DARKNET, SIDE, THIN_LINE, contact_sheet, draw_box, on_a_tile
from harness.report.text import Row, as_text, headed

JSON_MARK = b'"detected"'
# A text chunk in each picture that we draw. Only a PNG that has it is ever replaced.
PNG_MARK = b"tEXtSoftware\0darknet-harness"
_END_OF_PNG_HEADER = 33  # bytes: the signature and IHDR, which has to come first
_SIDES = 384, 1920  # the range of a picture's longer side, in which its labels can be read


def method_rows(method: Method) -> list[Row]:
    """Say which file was run, by what, and with which fit and suppression."""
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


def text(result: Detected) -> str:
    """Return what `detect` prints: each image's boxes, and how they were found."""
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
    return as_text([*lines, *headed(method_rows(result.method))])


def as_json(result: Detected) -> bytes:
    return json_bytes({"kind": "detected"} | dataclasses.asdict(result))


def as_png(pixels: np.ndarray, found: ImageDetections) -> bytes:
    longest = int(np.clip(max(found.size), *_SIDES))
    return _marked_png(_drawn(pixels, found, longest))


def tile(pixels: np.ndarray, found: ImageDetections) -> np.ndarray:
    return on_a_tile(_drawn(pixels, found, SIDE))


def as_sheet(tiles: list[np.ndarray]) -> bytes:
    return _marked_png(contact_sheet(tiles))


def _drawn(pixels: np.ndarray, found: ImageDetections, longest: int) -> np.ndarray:
    """Return the image with its boxes, scaled so that its longer side is `longest`."""
    picture = Image.fromarray(as_picture(pixels, longest))
    for box in reversed(found.boxes):  # the best on top
        place = np.multiply(box.box, longest / max(found.size))
        draw_box(picture, place, DARKNET, THIN_LINE, f"{box.name} {box.score:.2f}")
    return np.asarray(picture)


def _marked_png(picture: np.ndarray) -> bytes:
    """Encode a picture as a PNG that holds PNG_MARK."""
    png = encode(picture)
    length = struct.pack(">I", len(PNG_MARK) - len(b"tEXt"))
    checksum = struct.pack(">I", zlib.crc32(PNG_MARK))
    chunk = length + PNG_MARK + checksum
    return png[:_END_OF_PNG_HEADER] + chunk + png[_END_OF_PNG_HEADER:]
