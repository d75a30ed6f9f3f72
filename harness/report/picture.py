"""Draw boxes on images, and both sides' boxes of a check on a contact sheet."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from harness.images import preview
from harness.images.pictures import encode
from harness.report.text import images_to_show, side_name
from harness.verify.result import ImageResult, Result

MOST_IMAGES = 12
COLUMNS = 4

TORCH = 255, 176, 0  # amber
DARKNET = 0, 183, 255  # blue
UNMATCHED = 207, 34, 46  # red
_WHITE = 255

# All in pixels.
SIDE = 384  # of a tile
THIN_LINE = 2
_THICK_LINE = 5  # PyTorch's, which stays visible under darknet's
_FONT_SIZE = 13
_LABEL_HEIGHT = 16
_MARGIN = 2  # around a tile, and beside a label's words
_LEGEND_HEIGHT = 26
_LEGEND_CORNER = 4, 5  # from the left and from the bottom
_LEGEND_STEP = 70
_FARTHEST = 9999  # so that a box whose numbers overflowed is still drawn

Colour = tuple[int, int, int]


def _draw_label(canvas: Image.Image, words: str, at: tuple[int, int], colour: Colour) -> None:
    """Write words on a patch of colour whose lower left corner is `at`."""
    left, bottom = at
    top = bottom - _LABEL_HEIGHT
    draw = ImageDraw.Draw(canvas)
    width = draw.textlength(words, font_size=_FONT_SIZE)
    draw.rectangle((left, top, left + width + 2 * _MARGIN, bottom), colour)
    draw.text((left + _MARGIN, top), words, "black", font_size=_FONT_SIZE)


def draw_box(
    canvas: Image.Image, box: np.ndarray, colour: Colour, thickness: int, label: str = ""
) -> None:
    """Outline a box, given as left, top, width and height in the canvas's pixels."""
    x, y, width, height = np.nan_to_num(box).clip(-_FARTHEST, _FARTHEST).astype(int).tolist()
    out = thickness // 2  # Pillow draws inwards, and both sides' lines share a middle
    corners = (x - out, y - out, x + max(width, 0) + out, y + max(height, 0) + out)
    ImageDraw.Draw(canvas).rectangle(corners, outline=colour, width=thickness)
    if label:
        escaped = ascii(label)[1:-1]  # without its quotes
        _draw_label(canvas, escaped, (x, max(y, _LABEL_HEIGHT)), DARKNET)


def on_a_tile(picture: np.ndarray) -> np.ndarray:
    """Put a picture in the upper left corner of a white square."""
    tile = np.full((SIDE, SIDE, 3), _WHITE, np.uint8)
    tile[: picture.shape[0], : picture.shape[1]] = picture
    return tile


def contact_sheet(tiles: list[np.ndarray]) -> np.ndarray:
    """Lay the tiles out in rows, with blank ones to fill the last."""
    margins = (_MARGIN, _MARGIN), (_MARGIN, _MARGIN), (0, 0)
    tiles = [np.pad(tile, margins, constant_values=_WHITE) for tile in tiles]
    columns = min(COLUMNS, len(tiles))
    while len(tiles) % columns:
        tiles.append(np.full_like(tiles[0], _WHITE))
    rows = [np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)]
    return np.vstack(rows)


def _tile(image: ImageResult) -> np.ndarray:
    """Return a small copy of the image, with darknet's boxes drawn over PyTorch's."""
    tile = Image.fromarray(on_a_tile(preview(Path(image.path), SIDE)))
    scale = SIDE / max(image.size)
    sides = (image.torch, TORCH, _THICK_LINE), (image.darknet, DARKNET, THIN_LINE)
    for boxes, colour, thickness in sides:
        for box in boxes:
            if not box.box:  # a classifier's score has no place
                continue
            label = f"{box.name} {box.score:.2f}" if colour == DARKNET else ""
            outline = colour if box.matched else UNMATCHED
            draw_box(tile, np.multiply(box.box, scale), outline, thickness, label)
    return np.asarray(tile)


def as_png(result: Result) -> bytes:
    tiles = [_tile(image) for image in images_to_show(result, MOST_IMAGES)]
    sheet = contact_sheet(tiles or [np.zeros((SIDE, SIDE, 3), np.uint8)])
    return encode(_with_legend(sheet, side_name(result)))


def _with_legend(sheet: np.ndarray, other_side: str) -> np.ndarray:
    """Add a strip below the sheet that says which colour is which side."""
    strip = (0, _LEGEND_HEIGHT), (0, 0), (0, 0)
    canvas = Image.fromarray(np.pad(sheet, strip, constant_values=_WHITE))
    left, from_bottom = _LEGEND_CORNER
    bottom = canvas.height - from_bottom
    _draw_label(canvas, other_side, (left, bottom), TORCH)
    _draw_label(canvas, "darknet", (left + _LEGEND_STEP, bottom), DARKNET)
    return np.asarray(canvas)
