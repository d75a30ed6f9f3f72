"""Time the harness beside the same job done by hand. docs/benchmarks.md has the method.

python -m benchmarks.run [--darknet PATH] [--skip-stock] [--repeat N] [TABLE...]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import torch

import harness
from benchmarks.timing import Row, table
from harness.engines import recipe
from harness.engines.settings import read_settings
from harness.images import find_images
from tests.support.common import COMMAND, ROOT
from tests.support.detectors import ANCHORS, YoloV3
from tests.support.seeded import seeded

IMAGES = [str(path) for path in find_images([])]
CFG = "source/cfg/yolov3.cfg"
MODEL = "tests.support.detectors:YoloV3"
HAND = [sys.executable, "-m", "benchmarks.by_hand"]
ENTRIES = 85  # of each anchor: a box, its objectness and 80 classes
MANY_BOXES_LIFT = 2.8  # of each objectness logit, which gives about 180,000 candidate boxes
_REMOTE = "import harness.engines.container as c, harness.cli; c.is_local = lambda client: False"
AS_IF_REMOTE = [sys.executable, "-c", f"{_REMOTE}; harness.cli.main()"]


def prepare():
    """Darknet's source, and YOLOv3 under hand-written keys, with few boxes and with many."""
    Path("source").mkdir()
    tarball = recipe.source_tarball(read_settings({}))
    subprocess.run(["tar", "-xf", tarball, "-C", "source", "--strip-components=1"], check=True)
    state = seeded(YoloV3, entries=ENTRIES).state_dict()
    state = {f"module.{key}": value for key, value in state.items() if "num_batches" not in key}
    torch.save(state, "few.pth")
    for key, value in state.items():
        if key.endswith("conv_out.bias"):
            value[4::ENTRIES] += MANY_BOXES_LIFT
    torch.save(state, "many.pth")


def checks(checkpoint, arguments):
    """The steps by hand, and then our check with each engine."""
    files = ["cfg/yolov3.cfg", "../hand.weights"]
    options = {"cwd": "source", "stdin": "".join(f"{path}\n" for path in IMAGES)}
    script = Row("by hand: convert", [*HAND, "convert", checkpoint, "hand.weights"])
    infer = Row("by hand: PyTorch", [*HAND, "infer", checkpoint, *IMAGES])
    darknets = {}
    if not arguments.skip_stock:
        subprocess.run(["make", "-j2", "-C", "source"], capture_output=True, check=True)
        command = ["./darknet", "detect", *files]
        darknets["stock"] = Row("by hand: stock darknet", command, once=True, **options)
    if arguments.darknet:
        command = [arguments.darknet, "detector", "test", "cfg/coco.data", *files, "-dont_show"]
        darknets["yours"] = Row("by hand: your darknet", [*command, "-thresh", "0.5"], **options)
    routes = {name: [script, infer, darknet] for name, darknet in darknets.items()}
    check = ["check", checkpoint, "--cfg", CFG, "--engine"]
    harness.build(engine="native")
    rows = [Row("check, native", [*COMMAND, *check, "native"], routes)]
    with suppress(harness.EngineError):
        harness.build(engine="docker")
        rows.append(Row("check, docker", [*COMMAND, *check, "docker"], routes))
    return [script, infer, *darknets.values(), *rows]


def variants(arguments):
    check = ["check", "few.pth", "--cfg", CFG, "--engine"]
    plain = Row("check, native", [*COMMAND, *check, "native"])
    scale = {"the plain check": [plain]}
    fifty = ["--images", ROOT / "images/photos"] * 10
    rows = [
        plain,
        Row("check --model, native", [*COMMAND, *check, "native", "--model", MODEL], scale),
        Row("check, native, 50 images", [*COMMAND, *check, "native", *fifty], scale, once=True),
    ]
    with suppress(harness.EngineError):
        harness.build(engine="docker")
        rows.append(Row("check, docker, as if remote", [*AS_IF_REMOTE, *check, "docker"], scale))
    return rows


def commands(arguments):
    imported = Row("import torch", [sys.executable, "-c", "import torch"])
    script = Row("by hand: convert", [*HAND, "convert", "few.pth", "hand.weights"])
    scale = {"import torch": [imported]}
    convert = ["convert", "few.pth", "--cfg", CFG, "-o", "ours.weights"]
    demo = [*COMMAND, "demo", "--engine", "native"]
    export = ["export", "few.pth", "--model", MODEL, "--anchors", ",".join(map(str, ANCHORS))]
    export += ["--size", "416", "-o", "e", "--engine", "native"]
    adapt = ["adapt", "hand.weights", "--cfg", CFG, "--channels", "4", "--keep-classes", "0,2"]
    return [
        imported,
        script,
        Row("convert", [*COMMAND, *convert], {"the script": [script]}),
        Row("--help", [*COMMAND, "--help"], scale),
        Row("inspect", [*COMMAND, "inspect", "hand.weights", "--cfg", CFG], scale),
        Row("demo", demo),
        Row("demo, cold", demo, once=True, env={"DARKNET_HARNESS_CACHE": os.path.abspath("cold")}),
        Row("export at 416, validated", [*COMMAND, *export]),
        Row("adapt", [*COMMAND, *adapt, "-o", "a"]),
    ]


TABLES = {
    "check": lambda arguments: checks("few.pth", arguments),
    "many-boxes": lambda arguments: checks("many.pth", arguments),
    "variants": variants,
    "commands": commands,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; default: all")
    parser.add_argument("--darknet", type=lambda p: os.path.abspath(shutil.which(p) or p))
    parser.add_argument("--skip-stock", action="store_true", help="it takes minutes")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare()
        for name in arguments.tables or TABLES:
            print(f"\n{name}")
            table(TABLES[name](arguments), arguments.repeat)
