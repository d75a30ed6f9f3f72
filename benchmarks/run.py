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
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import harness
from benchmarks import by_hand
from benchmarks.timing import Row, table
from harness.engines.settings import settle
from harness.engines.tarball import source_tarball
from harness.formats.network import read_network
from harness.images import find_images
from tests.support.common import COMMAND, ROOT, params_of
from tests.support.detectors import ANCHORS, YoloV3
from tests.support.seeded import seeded

IMAGES = [str(path) for path in find_images([])]
CFG, MODEL = "source/cfg/yolov3.cfg", "tests.support.detectors:YoloV3"
HAND = [sys.executable, "-m", "benchmarks.by_hand"]
_REMOTE = "import harness.engines.container as c, harness.cli; c.is_local = lambda client: False"
AS_IF_REMOTE = [sys.executable, "-c", f"{_REMOTE}; harness.cli.main()"]


def prepare():
    """Darknet's source, and YOLOv3 under hand-written keys and under keys with layer indices."""
    Path("source").mkdir()
    tarball = source_tarball(settle({}))
    subprocess.run(["tar", "-xf", tarball, "-C", "source", "--strip-components=1"], check=True)
    state = seeded(YoloV3, entries=85).state_dict()
    torch.save({f"module.{k}": v for k, v in state.items() if "num_batches" not in k}, "v3.pth")
    indexed = {}
    for i, params in params_of("v3.pth", read_network(CFG)).items():
        for key in sorted(params.keys.values(), key=list(state).index):
            name = "batch_norm" if "bn" in key else "conv"
            indexed[f"module_list.{i}.{name}_{i}.{key.rpartition('.')[2]}"] = state[key]
    torch.save(indexed, "indexed.pth")


def headline(arguments):
    files = ["cfg/yolov3.cfg", "../hand.weights"]
    options = {"cwd": "source", "stdin": "".join(f"{path}\n" for path in IMAGES)}
    script = Row("by hand: convert", [*HAND, "convert", "v3.pth", "hand.weights"])
    infer = Row("by hand: PyTorch", [*HAND, "infer", "v3.pth", *IMAGES])
    darknets = {}
    if not arguments.skip_stock:
        subprocess.run(["make", "-j2", "-C", "source"], capture_output=True, check=True)
        command = ["./darknet", "detect", *files]
        darknets["stock"] = Row("by hand: stock darknet", command, once=True, **options)
    if arguments.darknet:
        command = [arguments.darknet, "detector", "test", "cfg/coco.data", *files, "-dont_show"]
        darknets["yours"] = Row("by hand: your darknet", [*command, "-thresh", "0.5"], **options)
    routes = {name: [script, infer, darknet] for name, darknet in darknets.items()}
    check = ["check", "v3.pth", "--cfg", CFG, "--engine"]
    harness.build(engine="native")
    rows = [
        Row("check, native", [*COMMAND, *check, "native"], routes),
        Row("check --model, native", [*COMMAND, *check, "native", "--model", MODEL], routes),
    ]
    with suppress(harness.EngineError):
        harness.build(engine="docker")
        rows.append(Row("check, docker", [*COMMAND, *check, "docker"], routes))
        rows.append(Row("check, docker, as if remote", [*AS_IF_REMOTE, *check, "docker"], routes))
    many = [*COMMAND, *check, "native", *["--images", ROOT / "images/photos"] * 10]
    convert, plain = [*COMMAND, "convert", "--cfg", CFG, "-o", "ours.weights"], {"script": [script]}
    rows += [
        Row("check, native, 50 images", many, once=True),
        Row("convert, keys with indices", [*convert, "indexed.pth"], plain),
        Row("convert, other keys", [*convert, "v3.pth"], plain),
    ]
    return [script, infer, *darknets.values(), *rows]


def in_process(name, repeat):
    calls = {
        "script": partial(by_hand.convert, "v3.pth", "new.weights"),
        "convert": partial(harness.convert, "indexed.pth", cfg=CFG, output="new.weights"),
        "load and write alone": partial(by_hand.least, "indexed.pth", "new.weights"),
    }
    times = {what: [] for what in calls}
    for what, call in [*calls.items()] * 7 * repeat:
        Path("new.weights").unlink(missing_ok=True)
        start = time.perf_counter()
        call()
        times[what].append(time.perf_counter() - start)
    for what, seconds in times.items():
        ratio = statistics.median(times["script"]) / (median := statistics.median(seconds))
        print(f"{f'{what}, {name}':32} {median:7.2f} s {'':10}  {ratio:.2f}× script", flush=True)


def others():
    imported = Row("import torch", [sys.executable, "-c", "import torch"])
    scale = {"import torch": [imported]}
    demo = [*COMMAND, "demo", "--engine", "native"]
    export = ["export", "v3.pth", "--model", MODEL, "--anchors", ",".join(map(str, ANCHORS))]
    export += ["--size", "416", "-o", "e", "--engine", "native"]
    adapt = ["adapt", "hand.weights", "--cfg", CFG, "--channels", "4", "--keep-classes", "0,2"]
    return [
        imported,
        Row("--help", [*COMMAND, "--help"], scale),
        Row("inspect", [*COMMAND, "inspect", "hand.weights", "--cfg", CFG], scale),
        Row("demo", demo),
        Row("demo, 500 images", [*demo, *["--images", ROOT / "images/photos"] * 100]),
        Row("demo, cold", demo, once=True, env={"DARKNET_HARNESS_CACHE": os.path.abspath("cold")}),
        Row("export at 416, validated", [*COMMAND, *export]),
        Row("adapt", [*COMMAND, *adapt, "-o", "a"]),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--darknet", type=lambda p: os.path.abspath(shutil.which(p) or p))
    parser.add_argument("--skip-stock", action="store_true", help="it takes two minutes")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare()
        table(headline(arguments), arguments.repeat)
        # The script is quicker where earlier work has left it a large heap, so show both.
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            fresh.submit(in_process, "new heap", arguments.repeat).result()
        in_process("used heap", arguments.repeat)
        table(others(), arguments.repeat)
