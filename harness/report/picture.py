"""Both sides' boxes drawn on the images, side by side in one PNG."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from harness.images import preview
from harness.images.pictures import encode
from harness.report.text import shown
from harness.verify.result import ImageResult, Result

SIDE, COLUMNS, MOST_IMAGES = 384, 4, 12
TORCH, DARKNET, UNMATCHED = (255, 176, 0), (0, 183, 255), (207, 34, 46)
_FONT_SIZE, _LABEL_HEIGHT = 13, 16
_FARTHEST = 9999  # pixels. An overflowed box is still drawn


def _label(canvas: Image.Image, words: str, at: tuple[int, int], colour: tuple[int, ...]) -> None:
    """`at` is the lower left corner."""
    left, bottom = at
    top = bottom - _LABEL_HEIGHT
    draw = ImageDraw.Draw(canvas)
    width = draw.textlength(words, font_size=_FONT_SIZE)
    draw.rectangle((left, top, left + width + 4, bottom), colour)
    draw.text((left + 2, top), words, "black", font_size=_FONT_SIZE)


def _tile(image: ImageResult) -> np.ndarray:
    tile = Image.new("RGB", (SIDE, SIDE), "white")
    tile.paste(Image.fromarray(preview(Path(image.path), SIDE)))
    draw = ImageDraw.Draw(tile)
    for boxes, colour, thickness in ((image.torch, TORCH, 5), (image.darknet, DARKNET, 2)):
        for box in (box for box in boxes if box.box):
            scaled = np.nan_to_num(np.multiply(box.box, SIDE / max(image.size)))
            x, y, w, h = scaled.clip(-_FARTHEST, _FARTHEST).astype(int).tolist()
            out = thickness // 2  # Pillow draws inwards, and both sides' lines share a middle
            corners = (x - out, y - out, x + max(w, 0) + out, y + max(h, 0) + out)
            draw.rectangle(corners, outline=colour if box.matched else UNMATCHED, width=thickness)
            if colour == DARKNET:
                words = f"{ascii(box.name)[1:-1]} {box.score:.2f}"
                _label(tile, words, (x, max(y, _LABEL_HEIGHT)), colour)
    return np.pad(np.asarray(tile), ((2, 2), (2, 2), (0, 0)), constant_values=255)


def as_png(result: Result) -> bytes:
    tiles = [_tile(image) for image in shown(result, MOST_IMAGES)] or [
        np.zeros((SIDE, SIDE, 3), np.uint8)
    ]
    columns = min(COLUMNS, len(tiles))
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % columns)
    sheet = np.vstack([np.hstack(tiles[i : i + columns]) for i in range(0, len(tiles), columns)])
    canvas = Image.fromarray(np.pad(sheet, ((0, 26), (0, 0), (0, 0)), constant_values=255))
    for i, (words, colour) in enumerate((("PyTorch", TORCH), ("darknet", DARKNET))):
        _label(canvas, words, (4 + 70 * i, canvas.height - 5), colour)
    return encode(np.asarray(canvas))
