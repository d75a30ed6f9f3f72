"""The original's `detector test` on the user's very files, with no harness in between."""

import re
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np

from harness.engines import recipe
from harness.engines.settings import read_settings
from tests.support.common import NAMES, SCENE


def detect_by_hand(cfg, weights, names=NAMES, image=SCENE, threshold=0.5):
    """Each printed label with its percentage. A crash prints none."""
    glyph = cv2.imencode(".png", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data/labels").mkdir(parents=True)
        for code in range(32, 127):
            for size in range(8):
                Path(folder, f"data/labels/{code}_{size}.png").write_bytes(glyph)
        Path(folder, "net.data").write_text(f"names={Path(names).absolute()}\n")
        files = [Path(path).absolute() for path in (cfg, weights, image)]
        command = [recipe.build_native(read_settings({})), "detector", "test", "net.data", *files]
        done = subprocess.run(
            [*command, "-thresh", str(threshold)], cwd=folder, capture_output=True, text=True
        )
    found = re.findall(r"^(.*): (\d+)%$", done.stdout, re.MULTILINE)
    return [(label, int(percent)) for label, percent in found]
