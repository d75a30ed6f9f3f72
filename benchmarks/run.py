"""Time the harness beside the same job done by hand. docs/benchmarks.md has the method.

python -m benchmarks.run [--darknet PATH] [--skip-stock] [--repeat N]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import torch

import harness
from benchmarks import by_hand
from harness.engines import container, recipe
from harness.engines.settings import settle
from harness.formats.network import read_network
from harness.images import find_images
from harness.source import read_source
from tests.support.common import COMMAND, ROOT
from tests.support.detectors import ANCHORS, YoloV3
from tests.support.seeded import seeded

IMAGES = [str(path) for path in find_images([])]
CFG, MODEL = "source/cfg/yolov3.cfg", "tests.support.detectors:YoloV3"
HAND = [sys.executable, "-m", "benchmarks.by_hand"]


def measure(command, memory, cwd=None, stdin="", env=None):
    """Seconds, and with `memory` the peak of all its processes' resident memory, in MiB."""
    env, peak, done = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}), [0], threading.Event()

    def watch():
        while memory and not done.wait(0.02):
            with suppress(psutil.Error):
                peak.append(sum(p.memory_info().rss for p in [child, *child.children(True)]))

    start, pipes = time.perf_counter(), dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    child = psutil.Popen(command, cwd=cwd, env=env, stderr=subprocess.STDOUT, text=True, **pipes)
    threading.Thread(target=watch).start()
    log = child.communicate(stdin)[0]
    done.set()
    assert child.returncode == 0, log
    return time.perf_counter() - start, max(peak) >> 20


class Table:
    def __init__(self, repeat):
        self.repeat = repeat

    def row(self, name, command, baselines=None, repeat=None, **options):
        # Watching the memory takes time, so that is a run of its own unless there is only one.
        seconds, memory = measure(command, True, **options)
        if repeat != 1:
            seconds = statistics.median(
                measure(command, False, **options)[0] for _ in range(self.repeat)
            )
        ratios = ", ".join(f"{time / seconds:.2f}× {n}" for n, time in (baselines or {}).items())
        print(f"{name:46} {seconds:7.2f} s {memory:6} MiB  {ratios}", flush=True)
        return seconds


def prepare():
    """Darknet's source, and YOLOv3 under hand-written keys and under keys with layer indices."""
    Path("source").mkdir()
    tarball = recipe.source_tarball(settle({}))
    subprocess.run(["tar", "-xf", tarball, "-C", "source", "--strip-components=1"], check=True)
    state = seeded(YoloV3, entries=85).state_dict()
    torch.save({f"module.{k}": v for k, v in state.items() if "num_batches" not in k}, "v3.pth")
    indexed = {}
    for i, params in read_source("v3.pth", read_network(CFG), {}).params.items():
        for key in sorted(params.keys.values(), key=list(state).index):
            name = "batch_norm" if "bn" in key else "conv"
            indexed[f"module_list.{i}.{name}_{i}.{key.rpartition('.')[2]}"] = state[key]
    torch.save(indexed, "indexed.pth")


def headline(table, arguments):
    convert = table.row("by hand: convert", [*HAND, "convert", "v3.pth", "hand.weights"])
    rest = convert + table.row("by hand: PyTorch", [*HAND, "infer", "v3.pth", *IMAGES])
    files, baselines = ["cfg/yolov3.cfg", "../hand.weights"], {}
    options = {"cwd": "source", "stdin": "".join(f"{path}\n" for path in IMAGES)}
    if not arguments.skip_stock:
        subprocess.run(["make", "-j2", "-C", "source"], capture_output=True, check=True)
        command = ["./darknet", "detect", *files]
        baselines["stock"] = rest + table.row(
            "by hand: stock darknet", command, repeat=1, **options
        )
    if arguments.darknet:
        command = [arguments.darknet, "detector", "test", "cfg/coco.data", *files, "-dont_show"]
        command += ["-thresh", "0.5"]
        baselines["yours"] = rest + table.row("by hand: your darknet", command, **options)
    check, engines = [*COMMAND, "check", "v3.pth", "--cfg", CFG, "--engine"], ["native"]
    with suppress(harness.EngineError):
        engines += ["docker"] * bool(container.connect())
    for engine in engines:
        harness.build(engine=engine)
        table.row(f"check, {engine}", [*check, engine], baselines)
    table.row("check --model, native", [*check, "native", "--model", MODEL], baselines)
    table.row(
        "check, native, 50 images",
        [*check, "native", *["--images", ROOT / "images/photos"] * 10],
        repeat=1,
    )
    command = [*COMMAND, "convert", "--cfg", CFG, "-o", "ours.weights"]
    table.row("convert, keys with indices", [*command, "indexed.pth"], {"script": convert})
    table.row("convert, with the audit", [*command, "v3.pth"], {"script": convert})


def in_process(table):
    def seconds(function, *args, **options):
        Path("new.weights").unlink(missing_ok=True)
        start = time.perf_counter()
        function(*args, **options)
        return time.perf_counter() - start

    # In turns, because the machine's speed drifts.
    pairs = [
        (
            seconds(by_hand.convert, "v3.pth", "new.weights"),
            seconds(harness.convert, "indexed.pth", cfg=CFG, output="new.weights"),
        )
        for _ in range(7 * table.repeat)
    ]
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"{'convert, in process':46} {ours:7.2f} s {'':10}  {theirs / ours:.2f}× script")


def others(table):
    torch_time = {"import torch": table.row("import torch", [sys.executable, "-c", "import torch"])}
    table.row("--help", [*COMMAND, "--help"], torch_time)
    table.row("inspect", [*COMMAND, "inspect", "hand.weights", "--cfg", CFG], torch_time)
    demo = [*COMMAND, "demo", "--engine", "native"]
    table.row("demo", demo)
    table.row("demo, 500 images", [*demo, *["--images", ROOT / "images/photos"] * 100])
    table.row("demo, cold", demo, repeat=1, env={"DARKNET_HARNESS_CACHE": os.path.abspath("cold")})
    export = ["export", "v3.pth", "--model", MODEL, "--anchors", ",".join(map(str, ANCHORS))]
    table.row(
        "export at 416, validated",
        [*COMMAND, *export, "--size", "416", "-o", "e", "--engine", "native"],
    )
    adapt = ["adapt", "hand.weights", "--cfg", CFG, "--channels", "4", "--keep-classes", "0,2"]
    table.row("adapt", [*COMMAND, *adapt, "-o", "a"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--darknet", type=lambda p: os.path.abspath(shutil.which(p) or p))
    parser.add_argument("--skip-stock", action="store_true", help="it takes two minutes")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare()
        headline(table := Table(arguments.repeat), arguments)
        in_process(table)
        others(table)
