"""Both sides' boxes on a contact sheet."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from harness.images import preview
from harness.images.pictures import encode
from harness.report.text import shown, side_name
from harness.verify.result import ImageResult, Result

SIDE, COLUMNS, MOST_IMAGES = 384, 4, 12
TORCH, DARKNET, UNMATCHED = (255, 176, 0), (0, 183, 255), (207, 34, 46)
_FONT_SIZE, _LABEL_HEIGHT = 13, 16
_FARTHEST = 9999  # pixels. An overflowed box is still drawn

Colour = tuple[int, int, int]


def _draw_label(canvas: Image.Image, words: str, at: tuple[int, int], colour: Colour) -> None:
    """`at` is the lower left corner."""
    left, bottom = at
    top = bottom - _LABEL_HEIGHT
    draw = ImageDraw.Draw(canvas)
    width = draw.textlength(words, font_size=_FONT_SIZE)
    draw.rectangle((left, top, left + width + 4, bottom), colour)
    draw.text((left + 2, top), words, "black", font_size=_FONT_SIZE)


def draw_box(
    canvas: Image.Image, box: np.ndarray, colour: Colour, thickness: int, label: str = ""
) -> None:
    """`box` is left, top, width and height, in the canvas's pixels."""
    x, y, width, height = np.nan_to_num(box).clip(-_FARTHEST, _FARTHEST).astype(int).tolist()
    out = thickness // 2  # Pillow draws inwards, and both sides' lines share a middle
    corners = (x - out, y - out, x + max(width, 0) + out, y + max(height, 0) + out)
    ImageDraw.Draw(canvas).rectangle(corners, outline=colour, width=thickness)
    if label:
        _draw_label(canvas, ascii(label)[1:-1], (x, max(y, _LABEL_HEIGHT)), DARKNET)


def on_a_tile(picture: np.ndarray) -> np.ndarray:
    tile = np.full((SIDE, SIDE, 3), 255, np.uint8)
    tile[: picture.shape[0], : picture.shape[1]] = picture
    return tile


def contact_sheet(tiles: list[np.ndarray]) -> np.ndarray:
    tiles = [np.pad(tile, ((2, 2), (2, 2), (0, 0)), constant_values=255) for tile in tiles]
    columns = min(COLUMNS, len(tiles))
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % columns)
    return np.vstack([np.hstack(tiles[i : i + columns]) for i in range(0, len(tiles), columns)])


def _tile(image: ImageResult) -> np.ndarray:
    tile = Image.fromarray(on_a_tile(preview(Path(image.path), SIDE)))
    scale = SIDE / max(image.size)
    for boxes, colour, thickness in ((image.torch, TORCH, 5), (image.darknet, DARKNET, 2)):
        for box in (box for box in boxes if box.box):
            label = f"{box.name} {box.score:.2f}" if colour == DARKNET else ""
            outline = colour if box.matched else UNMATCHED
            draw_box(tile, np.multiply(box.box, scale), outline, thickness, label)
    return np.asarray(tile)


def as_png(result: Result) -> bytes:
    tiles = [_tile(image) for image in shown(result, MOST_IMAGES)]
    sheet = contact_sheet(tiles or [np.zeros((SIDE, SIDE, 3), np.uint8)])
    canvas = Image.fromarray(np.pad(sheet, ((0, 26), (0, 0), (0, 0)), constant_values=255))
    for i, (words, colour) in enumerate(((side_name(result), TORCH), ("darknet", DARKNET))):
        _draw_label(canvas, words, (4 + 70 * i, canvas.height - 5), colour)
    return encode(np.asarray(canvas))
