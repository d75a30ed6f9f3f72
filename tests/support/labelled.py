"""Labelled scenes for the demo's detector, and the same labels in other forms."""

import json
from pathlib import Path

import cv2
import numpy as np

from scripts.train_demo import SIZE, scene

SHAPES = ["circle", "square", "triangle"]


def write_scenes(folder, count, seed=5):
    """folder/images and folder/labels, with the boxes that the shapes were drawn in."""
    folder = Path(folder)
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels, shapes = scene(rng)
        cv2.imwrite(str(folder / f"images/{number}.png"), pixels[..., ::-1])
        lines = [
            f"{kind} {x / SIZE} {y / SIZE} {2 * r / SIZE} {2 * r / SIZE}\n"
            for kind, x, y, r in shapes
        ]
        (folder / f"labels/{number}.txt").write_text("".join(lines))
    return folder


def write_coco(folder, path, ids=(90, 3, 17)):
    """The labels of `write_scenes`, with `ids` for its classes."""
    images = []
    annotations = []
    for number, file in enumerate(sorted(Path(folder, "labels").iterdir())):
        entry = {"id": number, "file_name": f"{file.stem}.png", "width": SIZE, "height": SIZE}
        images.append(entry)
        for kind, x, y, w, h in np.loadtxt(file, ndmin=2):
            box = [(x - w / 2) * SIZE, (y - h / 2) * SIZE, w * SIZE, h * SIZE]
            annotations.append({"image_id": number, "category_id": ids[int(kind)], "bbox": box})
    categories = [{"id": key, "name": name} for key, name in zip(ids, SHAPES, strict=True)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    Path(path).write_text(json.dumps(document))
    return document
