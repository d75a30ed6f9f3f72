"""Generated tasks, and the commands that we print, run in a shell with the real darknet."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from harness.engines import recipe
from harness.engines.settings import read_settings
from harness.engines.tapped import wheel_blas
from harness.formats import cfg
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from tests.support.common import ROOT

CLASSES = [f"{colour}_{way}" for colour in ("red", "green", "blue") for way in ("rows", "columns")]


def write_names(path="six.names"):
    Path(path).write_text("\n".join(CLASSES) + "\n")
    return Path(path)


def stripes(label, side, rng):
    """Noisy stripes, whose colour and direction give the class."""
    wave = np.sin(np.arange(side) * rng.uniform(0.6, 1.2) + rng.uniform(0, 6.3)) > 0
    pixels = rng.uniform(0, 0.4, (side, side, 3))
    pixels[:, :, label // 2] += 0.6 * (wave[None, :] if label % 2 else wave[:, None])
    return Image.fromarray((255 * pixels).astype(np.uint8))


def write_stripes(listing, side, count=120):
    """The list repeats them, since the original saves all weights after each pass through it."""
    rng = np.random.default_rng(0)
    folder = Path(listing).parent
    names = [f"{CLASSES[number % 6]}-{number}.png" for number in range(count)]
    for number, name in enumerate(names):
        stripes(number % 6, side, rng).save(folder / name)
    Path(listing).write_text("".join(f"{name}\n" for name in names) * 100)


def write_squares(listing, side, count=120):
    """A red or a green square on noise, with its box."""
    rng = np.random.default_rng(0)
    folder = Path(listing).parent
    for number in range(count):
        pixels = rng.integers(0, 100, (side, side, 3), np.uint8)
        size = int(rng.integers(side // 3, side // 2))
        left, top = rng.integers(0, side - size, 2)
        pixels[top : top + size, left : left + size, number % 2] = 255
        Image.fromarray(pixels).save(folder / f"square{number}.png")
        box = np.array([left + size / 2, top + size / 2, size, size]) / side
        (folder / f"square{number}.txt").write_text(f"{number % 2} {' '.join(map(str, box))}\n")
    Path(listing).write_text("".join(f"square{number}.png\n" for number in range(count)))


def set_in_net(path, **values):
    net = read_network(path)
    Path(path).write_text(cfg.edit(net.text, [(net.section, values)]))


def printed(lines, words):
    """The one printed command that has these words."""
    lines = lines.splitlines() if isinstance(lines, str) else lines
    (command,) = (line for line in lines if line.startswith("  ") and words in line)
    return command


def shell(command, darknet=None):
    """With `darknet` and `darknet-harness` on the path. Returns both output streams."""
    with tempfile.TemporaryDirectory() as tools:
        Path(tools, "darknet").symlink_to(darknet or recipe.build_native(read_settings({})))
        Path(tools, "darknet-harness").write_text(f'#!/bin/sh\n"{sys.executable}" -m harness "$@"')
        Path(tools, "darknet-harness").chmod(0o755)
        env = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        if blas := wheel_blas():  # as in a check. Darknet's own product is ten times slower
            env["DARKNET_HARNESS_BLAS"] = blas
        done = subprocess.run(
            ["sh", "-c", command],
            env=env,
            input="",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=900,
        )
    assert done.returncode == 0, done.stdout[-3000:]
    return done.stdout


def losses(log):
    found = re.findall(r"^ ?\d+(?:, [\d.]+)?: (\S+), \S+ avg", log, re.MULTILINE)
    return np.array(found, float)


def movements(cfg_path, before, after):
    """For each layer, how far its kernel moved as a share of its norm, and if anything moved."""
    old, new = WeightsFile(before), WeightsFile(after)
    shares, moved = {}, set()
    for layer in read_network(cfg_path).weighted:
        a, b = old.arrays(layer), new.arrays(layer)
        norm = np.linalg.norm(a["kernel"]) or 1
        shares[layer.index] = np.linalg.norm(b["kernel"] - a["kernel"]) / norm
        if not all(np.array_equal(a[name], b[name]) for name in a):
            moved.add(layer.index)
    return shares, moved


def check_command(lines):
    """The one under UNVALIDATED."""
    lines = lines.splitlines() if isinstance(lines, str) else lines
    (command,) = (line.partition(" run this: ")[2] for line in lines if " run this: " in line)
    return command
