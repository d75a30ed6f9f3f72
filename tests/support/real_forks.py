"""Give a real fork the very bytes of a cfg or a names file, and see what it makes of them."""

import contextlib
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch

from harness import BadInput, EngineError
from harness.detection.detections import joined
from harness.detection.heads import decode
from harness.engines.job import CFG, DATA, WEIGHTS, Job
from harness.engines.records import CANDIDATES, END, PRINTED, prefetched
from harness.forks.portability import portability
from harness.forks.support import misreadings
from harness.forks.text import cfg_objections, names_objections
from harness.forks.tidy import tidied
from harness.formats import cfg
from harness.formats.network import parse_network, read_network
from harness.formats.params import Params
from harness.formats.weights import write_weights
from harness.images import to_input
from harness.reference.module import Darknet
from harness.verify.compare import layer_error
from tests.support.common import ROOT
from tests.support.untidy import NAMES, untidy_cfgs

TOLERANCE = 2e-3
BOXES = 12  # that the threshold lets through
THINNER = 8  # times fewer filters
SWISH_INPUTS = (-30, -88, -90)  # the lowest, either side of the margin and of the fault

# Objections that stand though a run may get away with it, each with the reason.
STRICTER = {
    "finds [0-9]+ entries in anchors": "It writes past a buffer. What that hits depends on malloc.",
    "takes inputs for": "A GPU build copies that many values of the image.",
    "does not compute activation=relu6": "It takes relu, the same until a value passes 6.",
    "has glyphs only for ASCII": "It reads before its table. What lies there depends on malloc.",
    "copies names into buffers": "Whether one overflows depends on how many names a box has.",
}


def digest(data):
    return hashlib.sha256(data if isinstance(data, bytes) else cfg.encode(data)).hexdigest()[:8]


def thin(net):
    """The same text with fewer filters and a small input, so that all of it can be run quickly."""
    changes = []
    for layer in net.weighted:
        if any(reader.is_head for reader in net.readers[layer.index]):
            continue
        counts = {key: layer.options.get(key, 1) for key in ("filters", "groups", "output")}
        fewer = {key: count // THINNER for key, count in counts.items() if count % THINNER == 0}
        changes.append((layer.section, fewer))
    for layers in (changes, []):
        for side in (64, 128, 256, net.shape[1]):
            size = {"width": side, "height": side}
            with contextlib.suppress(BadInput):
                return parse_network(cfg.edit(net.text, [(net.section, size), *layers]), net.file)
    return net


@cache
def published(shared):
    """Every cfg that we read, by its name."""
    nets = {}
    for path in sorted((shared / "cfg").rglob("*.cfg")):
        with contextlib.suppress(BadInput):
            nets[str(path.relative_to(shared / "cfg"))] = thin(read_network(path))
    return nets


@cache
def untidy():
    return {name: parse_network(text) for name, text in untidy_cfgs().items()}


def network(body, width=16, height=16):
    """`body` has spaces where a cfg has line ends."""
    text = f"[net] width={width} height={height} channels=3 {body}"
    return parse_network("\n".join(text.split()) + "\n")


def pools():
    """Either side of each condition under which an AVX build goes wrong."""
    windows = [
        (3, 1, 2),
        (5, 1, 4),
        (2, 1, 1),
        (2, 1, 2),
        (3, 1, 0),
        (2, 2, 1),
        (2, 2, 2),
        (3, 2, 2),
    ]
    nets = {}
    for size, stride, padding in windows:
        keys = f"size={size} stride={stride} padding={padding}"
        for width in (7, 8, 9, 10, 11, 12, 13, 24):
            nets[f"{keys} on {width}"] = network(f"[maxpool] {keys} [avgpool]", width, 8)
    return nets


def swish_down_to(lowest):
    """Layer 1 is a swish whose input runs from `lowest` to 0."""
    scaled = f"[upsample] stride=1 scale={lowest / 2}"
    return network(f"{scaled} [shortcut] from=0 activation=swish [avgpool]")


def _seeded_array(name, shape, rng):
    values = rng.random(shape, np.float32)
    if name in ("gamma", "variance", "mix"):
        return 0.6 + 0.3 * values
    if name == "kernel":  # keeps the variance of its input
        return (values - 0.5) * (12 / values[0].size) ** 0.5
    return values - 0.5


def _seeded_params(net):
    rng = np.random.default_rng(0)
    return {
        layer.index: Params({n: _seeded_array(n, shape, rng) for n, shape in layer.arrays.items()})
        for layer in net.weighted
    }


@torch.no_grad()
def _prepare(net, folder):
    """A job with seeded weights and one image, our layers for it, and our boxes."""
    params = _seeded_params(net)
    with open(folder / WEIGHTS, "wb") as file:
        write_weights(file, net.weighted, params)
    channels, height, width = net.shape
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    outputs = Darknet(net, params).outputs(torch.from_numpy(to_input(pixels)))
    layers = {layer.index: output.clone() for layer, output in outputs}
    job = Job(folder, net, timeout=60)
    job.add_image(pixels)
    if not net.heads:
        return job, layers, None
    heads = [decode(head, layers[head.index].numpy(), net.shape) for head in net.heads]
    # Low enough to show a few boxes of every head.
    job.threshold = float(min(np.sort(head.scores, None)[-BOXES:][0] for head in heads)) - 1e-4
    return job, layers, joined(heads)


def _among(rows, others):
    return all(np.isclose(others, row, TOLERANCE, TOLERANCE).all(1).any() for row in rows)


def _same_boxes(job, ours, tag, rows):
    if job.net.heads[0].kind == "detection":  # in pixels, and its layers say it all
        return len(rows) > 0
    sure = ours.above(job.threshold + TOLERANCE).rows()
    suppressed = tag == PRINTED or job.net.heads[0].kind == "region"
    if suppressed:
        sure = ours.above(ours.scores.max() - TOLERANCE).rows()
        found_best = any(_among([row], rows) for row in sure)
    else:
        found_best = _among(sure[:: len(sure) // 200 + 1], rows)
    return found_best and _among(rows[:200], ours.above(job.threshold - TOLERANCE).rows())


def computes(engine, net):
    """Whether the engine loads `net.text` as it is, and gives our layers and boxes."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("harness.engines.job.tidied", lambda net, forks: net.text),
    ):
        job, layers, boxes = _prepare(net, Path(folder))
        _link_glyphs(job.folder)
        agreed = []
        with contextlib.suppress(EngineError), engine.run(job, 1) as stream:
            with prefetched(stream, job.timeout) as records:
                for tag, values in records:
                    if tag == END:
                        return bool(agreed) and all(agreed)
                    if tag >= 0:
                        agreed.append(layer_error(layers[tag], values) < TOLERANCE)
                    elif tag in (CANDIDATES, PRINTED) and boxes:
                        agreed.append(_same_boxes(job, boxes, tag, values.reshape(-1, 6)))
        return False


@cache
def _glyphs():
    """The pictures of letters that darknet draws names with. They go when the process ends."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "labels").mkdir()
    glyph = cv2.imencode(".png", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    for code in range(32, 127):
        for size in range(8):
            Path(folder.name, f"labels/{code}_{size}.png").write_bytes(glyph)
    return folder


def _link_glyphs(folder):
    (folder / "data").symlink_to(_glyphs().name)


def tidy_copy(net, fork):
    """What `tidied` makes of a cfg that the fork objects to, if that is all that is wrong."""
    if cfg_objections(net, fork) and not misreadings(net, fork):
        return parse_network(tidied(net, [fork]), net.file)
    return None


def with_tidy_copies(nets, fork):
    """`nets`, and each tidy copy that is new, under a name of its own."""
    cases = dict(nets)
    texts = {net.text for net in nets.values()}
    for name, net in nets.items():
        copy = tidy_copy(net, fork)
        if copy and copy.text not in texts:
            texts.add(copy.text)
            cases[f"{name}, tidied"] = copy
    return cases


def _disagreement(obstacles, ran):
    """How our prediction departs from a run, if it does."""
    if not obstacles:
        return None if ran else "It failed, and we claim it."
    certain = [x for x in obstacles if not any(re.search(what, x.message) for what in STRICTER)]
    return f"It ran, but we say: {certain[0]}" if certain and ran else None


def disagreements(cases, fork, ran):
    """`ran` tells from a network whether the fork computed it."""
    found = {
        name: _disagreement(portability(net).obstacles[fork], ran(net))
        for name, net in cases.items()
    }
    return {name: problem for name, problem in found.items() if problem}


def names_disagreements(fork, ran):
    """`ran` tells from a names file's bytes whether its labels were ours."""
    found = {
        name: _disagreement(names_objections("a.names", data, fork), ran(data))
        for name, data in NAMES.items()
    }
    return {name: problem for name, problem in found.items() if problem}


def labels_are_ours(binary, fork, data):
    """Whether `detector test` draws its boxes and prints the names that we read, each in its place.

    The weights make every class certain in one box.
    """
    ours = [line.strip() for line in data.decode("utf-8-sig").splitlines() if line.strip()]
    body = "[convolutional] filters=8 size=32 stride=32 activation=linear [yolo] classes=3"
    net = network(f"{body} anchors=9,9", 32, 32)
    params = _seeded_params(net)
    params[0].arrays["kernel"][:] = 0
    params[0].arrays["bias"][:] = 0, 0, 0, 0, 20, 2.2, 1.39, 0.85  # 90%, 80% and 70%
    with tempfile.TemporaryDirectory() as name:
        job = Job(Path(name), net, timeout=60)
        with open(job.folder / WEIGHTS, "wb") as file:
            write_weights(file, net.weighted, params)
        job.add_image(np.zeros((480, 640, 3), np.uint8))  # its height picks the glyphs
        job.stage(fork)
        _link_glyphs(job.folder)
        (job.folder / "net.names").write_bytes(data)
        command = [binary, "detector", "test", DATA, CFG, WEIGHTS, job.images[0]]
        command += ["-dont_show"] if fork.writes_json else ["-out", "picture"]
        done = subprocess.run(command, cwd=name, capture_output=True, input=b"", timeout=60)
    printed = done.stdout.decode(errors="replace")
    patterns = [
        rf"(?m)^[ \t]*{re.escape(label)}[ \t]*(: |\tc=){percent}[.%]"
        for label, percent in zip(ours, (90, 80, 70), strict=True)
    ]
    return done.returncode == 0 and all(re.search(pattern, printed) for pattern in patterns)


def _record_file(fork):
    return ROOT / "tests/fixtures" / fork.name / "readings.txt"


def write_record(fork, rows):
    """A line for each file: its hash, whether the fork computed what we do, and its name."""
    lines = [f"{digest(data)} {'yes' if ran else 'no'} {name}\n" for data, ran, name in rows]
    _record_file(fork).write_text("".join(lines))


def read_record(fork):
    """By hash. A file that is not in it needs scripts/record_readings.py to be run again."""
    rows = (line.split() for line in _record_file(fork).read_text().splitlines())
    return {row[0]: row[1] == "yes" for row in rows}
