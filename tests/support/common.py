"""The demo's files, and short ways to run things."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import torch

import harness
from harness.api.check import SAMPLE
from harness.files import shipped
from harness.report.text import text
from harness.sample.model import ShapesYolo
from harness.sources.read import read_source
from harness.sources.request import SourceRequest

ROOT = Path(__file__).parents[2]
CHECKPOINT, CFG = SAMPLE / "shapes.pt", SAMPLE / "shapes.cfg"
NAMES = SAMPLE / "shapes.names"
SCENES, PHOTOS = shipped("images/scenes"), shipped("images/photos")
SCENE, ASTRONAUT = SCENES / "scene1.png", PHOTOS / "astronaut.png"
COMMAND = [sys.executable, "-m", "harness"]
OWN_DARKNET = os.environ.get("DARKNET_HARNESS_DARKNET")
# For layers that the original darknet lacks.
NEWER_ENGINE = {"darknet": OWN_DARKNET} if OWN_DARKNET else {"engine": "opencv"}


def state():
    return torch.load(CHECKPOINT, weights_only=True)


def params_of(checkpoint, net):
    return read_source(SourceRequest(checkpoint), net).params


def sample(tensors=None):
    """The demo's trained module, or the same with other tensors."""
    model = ShapesYolo().eval()
    model.load_state_dict(tensors or state())
    return model


def edited_cfg(old, new, path="edited.cfg", count=1):
    """The demo's cfg with some text replaced."""
    text = CFG.read_text()
    assert old in text
    Path(path).write_bytes(text.replace(old, new, count).encode())
    return Path(path)


def saved(thing, path="model.pth", **options):
    torch.save(thing, path, **options)
    return Path(path)


def converted(source=CHECKPOINT, cfg=CFG, **options):
    """The bytes that `convert` writes, in the working folder."""
    return harness.convert(source, cfg=cfg, output="out.weights", **options).output.read_bytes()


def cfg_file(body, width=16, height=16, channels=3, path="net.cfg"):
    """`body` has spaces where a cfg has line ends."""
    size = f"[net] batch=1 subdivisions=1 width={width} height={height} channels={channels}"
    Path(path).write_text("\n".join(f"{size} {body}".split()) + "\n")
    return Path(path)


def cli(*arguments, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=600,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def passed(outcome):
    """A result, or an export's."""
    result = getattr(outcome, "result", outcome)
    assert result is not None, outcome.notes
    assert result.passed, text(result)
    return result


def pasted(text):
    """The keywords that pasting this text into a call gives."""
    (call,) = ast.parse(f"call({text})").body
    return {each.arg: ast.literal_eval(each.value) for each in call.value.keywords}


def found(result):
    return {Path(image.path).stem: {box.name for box in image.darknet} for image in result.images}


def finds_the_three(result):
    names = found(result)
    return "person" in names["astronaut"] and "cat" in names["chelsea"] and "cup" in names["coffee"]
