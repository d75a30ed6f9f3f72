"""What the layers that decode YOLOv8's boxes cost: python -m benchmarks.decoding DARKNET...

It needs ultralytics. Each DARKNET is a build of AlexeyAB's or hank-ai's. The model is a seeded
YOLOv8n with 80 classes at 640×640, whose small body makes the decoding's share the largest.
"""

import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from ultralytics.nn.tasks import DetectionModel

import harness
from benchmarks.timing import Row
from harness.images import find_images
from tests.support.seeded import seeded

CLASSES = 80
TURNS = 5
# `detector test` needs a head. This one, on the smallest map, costs 0.06% of the multiplications.
TOKEN_HEAD = (
    f"\n[convolutional]\nfilters={5 + CLASSES}\nsize=1\nactivation=linear\n"
    f"\n[yolo]\nmask=0\nnum=1\nanchors=32,32\nclasses={CLASSES}\n"
)


def write_files() -> None:
    model = seeded(lambda: DetectionModel("yolov8n.yaml", nc=CLASSES, verbose=False))
    options = {"model": model, "size": (640, 640), "validate": False}
    harness.export(output="raw", raw=True, **options)
    harness.export(output="decoded", **options)
    with open("raw.cfg", "a") as cfg, open("raw.weights", "ab") as weights:
        cfg.write(TOKEN_HEAD)
        weights.write(np.full(5 + CLASSES, -9, "f4").tobytes())
        weights.write(np.zeros((5 + CLASSES, CLASSES), "f4").tobytes())
    Path("benchmark.data").write_text(f"classes={CLASSES}\nnames=decoded.names\n")


def seconds_for_an_image(darknet: str) -> dict[str, float]:
    """By the stem of the files. Start-up drops out of the difference between two runs."""
    photos = [f"{path}\n" for path in find_images([])]
    rows = {}
    for stem in ("raw", "decoded"):
        command = [darknet, "detector", "test", "benchmark.data", f"{stem}.cfg", f"{stem}.weights"]
        for count in (1, 3):
            rows[stem, count] = Row(stem, [*command, "-dont_show"], stdin="".join(photos * count))
    for _ in range(TURNS):
        for row in rows.values():
            row.run(watched=False)
    return {
        stem: (rows[stem, 3].seconds - rows[stem, 1].seconds) / (2 * len(photos))
        for stem in ("raw", "decoded")
    }


def main(darknets: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_files()
        for darknet in darknets:
            seconds = seconds_for_an_image(darknet)
            share = seconds["decoded"] / seconds["raw"] - 1
            print(f"{darknet}: {seconds['raw']:.3f} s an image, and {share:.1%} more with decoding")


if __name__ == "__main__":
    main([os.path.abspath(path) for path in sys.argv[1:]])
