"""Both sides' boxes drawn on the images, side by side in one PNG."""

from pathlib import Path

import cv2
import numpy as np

from harness.images import preview
from harness.report.text import shown, side_name
from harness.verify.result import ImageResult, Result

SIDE, COLUMNS, MOST_IMAGES = 384, 4, 12
TORCH, DARKNET, UNMATCHED = (0, 176, 255), (255, 183, 0), (46, 34, 207)  # BGR


def draw_label(
    canvas: np.ndarray, words: str, at: tuple[int, int], colour: tuple[int, ...]
) -> None:
    (width, height), _ = cv2.getTextSize(words, cv2.FONT_HERSHEY_SIMPLEX, 0.45, 1)
    cv2.rectangle(canvas, (at[0], at[1] - height - 6), (at[0] + width + 4, at[1]), colour, -1)
    cv2.putText(
        canvas,
        words,
        (at[0] + 2, at[1] - 4),
        cv2.FONT_HERSHEY_SIMPLEX,
        0.45,
        (0, 0, 0),
        1,
        cv2.LINE_AA,
    )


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
    tile = on_a_tile(preview(Path(image.path), SIDE))
    for boxes, colour, thickness in ((image.torch, TORCH, 5), (image.darknet, DARKNET, 2)):
        for box in (box for box in boxes if box.box):
            x, y, w, h = (
                np.clip(np.multiply(box.box, SIDE / max(image.size)), -9999, 9999)
                .astype(int)
                .tolist()
            )
            cv2.rectangle(tile, (x, y, w, h), colour if box.matched else UNMATCHED, thickness)
            if colour == DARKNET:
                draw_label(
                    tile, f"{ascii(box.name)[1:-1]} {box.score:.2f}", (x, max(y, 16)), colour
                )
    return tile


def as_png(result: Result) -> bytes:
    tiles = [_tile(image) for image in shown(result, MOST_IMAGES)]
    sheet = contact_sheet(tiles or [np.zeros((SIDE, SIDE, 3), np.uint8)])
    sheet = np.pad(sheet, ((0, 26), (0, 0), (0, 0)), constant_values=255)
    for i, (words, colour) in enumerate(((side_name(result), TORCH), ("darknet", DARKNET))):
        draw_label(sheet, words, (4 + 70 * i, len(sheet) - 5), colour)
    return cv2.imencode(".png", sheet)[1].tobytes()
