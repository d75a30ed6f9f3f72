"""Time every command on darknet's files, through the command line and through Python.

python -m benchmarks.every_command MODEL.cfg MODEL.weights [MODEL.cfg MODEL.weights ...]

The scale is the model's own forward pass on five images, which is timed in the same run.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import harness
from benchmarks.timing import Row
from harness.formats.network import read_network
from harness.images import find_images
from tests.support.common import COMMAND

Call = tuple[str, object, dict[str, object]]  # a command, its file and its options


def calls(cfg: Path, weights: Path) -> dict[str, Call]:
    """Each job by its title. The later ones read the checkpoint that the first one writes."""
    photographs = find_images([])[0].parent
    return {
        "convert to .pth": ("convert", weights, {"cfg": cfg, "output": "model.pth"}),
        "convert to .weights": ("convert", "model.pth", {"cfg": cfg, "output": "model.weights"}),
        "convert to ONNX": ("convert", weights, {"cfg": cfg, "output": "model.onnx"}),
        "check a checkpoint": ("check", "model.pth", {"cfg": cfg}),
        "check .weights": ("check", "model.pth", {"cfg": cfg, "weights": "model.weights"}),
        "export": ("export", weights, {"cfg": cfg, "output": "exported"}),
        "detect": ("detect", weights, {"cfg": cfg, "images": photographs}),
        "adapt": ("adapt", weights, {"cfg": cfg, "channels": 4, "output": "adapted"}),
        "inspect": ("inspect", weights, {"cfg": cfg}),
    }


def seconds_in_python(work: Callable[[], object]) -> float:
    """Time the second call, since the first pays for the imports."""
    with contextlib.redirect_stderr(io.StringIO()):
        work()
        start = time.perf_counter()
        work()
    return time.perf_counter() - start


def seconds_as_a_process(command: str, file: object, options: dict[str, object]) -> float:
    flags = [f"--{name}={value}" for name, value in options.items()]
    row = Row(command, [*COMMAND, command, file, *flags])
    row.run(watched=False)
    return row.seconds


@torch.no_grad()
def seconds_for_five_images(cfg: Path, weights: Path) -> float:
    module = harness.load(cfg, weights)
    images = torch.rand(5, 1, *read_network(cfg).shape)
    return seconds_in_python(lambda: [module(image) for image in images])


def time_model(cfg: Path, weights: Path) -> None:
    scale = seconds_for_five_images(cfg, weights)
    print(f"\n{weights.name}: five forward passes take {scale:.2f} s")
    for title, (command, file, options) in calls(cfg, weights).items():
        in_python = seconds_in_python(partial(getattr(harness, command), file, **options))
        as_a_process = seconds_as_a_process(command, file, options)
        print(
            f"{title:20} command line {as_a_process:6.2f} s   Python {in_python:6.2f} s   "
            f"{in_python / scale:5.1f}× the forward passes",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=lambda path: Path(path).resolve())
    files = parser.parse_args().files
    for cfg, weights in zip(files[::2], files[1::2], strict=True):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            time_model(cfg, weights)
