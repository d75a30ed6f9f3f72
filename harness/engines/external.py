"""The user's own darknet: boxes from its command line, and layers from its library."""

import json
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.detection.detections import ROW
from harness.engines import probe
from harness.engines.job import (
    CFG,
    DATA,
    LIST,
    WEIGHTS,
    Description,
    Host,
    Job,
    Process,
    stopped_early,
)
from harness.engines.local import Local
from harness.engines.probe import Plan
from harness.engines.records import END, NOTHING, PRINTED, Record, read_records
from harness.errors import BadInput, EngineError
from harness.files import sha256
from harness.forks.fork import Fork
from harness.forks.known import ALEXEYAB, HANK, ORIGINAL
from harness.images.pictures import encode

_MARK = b"==== end of text ====\n"  # between the command line's output and the library's records
_GLYPH_CODES = range(32, 127)  # as in image.c:load_alphabet
_GLYPH_SIZES = range(8)
_MOST_BANNER = 1 << 16  # bytes
_HEADLESS = "env -u DISPLAY -u WAYLAND_DISPLAY NVIDIA_TF32_OVERRIDE=0"


@dataclass
class External:
    """An `Engine` for a darknet that we did not build."""

    about: Description
    host: Host
    binary: str
    library: Path | None

    @contextmanager
    def run(self, job: Job, threads: int) -> Iterator[Iterator[Record]]:
        """Run its command line for the boxes, and then its library for the layers."""
        job.stage(self.about.fork)
        # Its own loader reads only pictures, and `detector test` needs a head.
        prints = bool(job.net.heads) and all(name.endswith(".ppm") for name in job.images)
        if not prints and not self.library:
            raise EngineError(
                f"{self.binary} has no CPU libdarknet.so beside it, so only a detector on ordinary "
                "pictures can be checked. Build its library, or use --engine auto."
            )
        steps = [self._command(job)] if prints else []
        steps.append(f"echo; printf %s {shlex.quote(_MARK.decode())}")
        if self.library:
            steps.append(self._probe(job))
        script = "; ".join([f"export OMP_NUM_THREADS={threads}", *steps])
        with self.host.start(script, job) as process:
            yield self._records(process, job, prints)

    def _command(self, job: Job) -> str:
        """Return the `detector test` command that prints every image's boxes."""
        # -out keeps the original from opening a window, and makes the others write JSON.
        command = f"{_HEADLESS} {shlex.quote(self.binary)} detector test {DATA} {CFG} {WEIGHTS} "
        command += f"-thresh {np.format_float_positional(np.float32(job.threshold))} -out out.json"
        if self.about.fork.writes_json:
            # hank-ai's would take an old out.json for an image.
            return f"rm -f out.json; {command} -dont_show <{LIST} >&2 || exit; cat out.json"
        _write_blank_glyphs(job.folder)
        return f"{command} <{LIST}"

    def _probe(self, job: Job) -> str:
        """Return the command that reads every layer through the library. See probe.py."""
        net = job.net
        fork = self.about.fork
        for name in job.images:
            job.input(name).tofile(job.folder / f"{name}.floats")
        skipped = ("cost", "region") if fork.permutes_region else ("cost",)
        shown = [layer.index for layer in net.layers if layer.kind not in skipped]
        plan = Plan(
            library=str(self.library),
            fork=fork.name,
            shape=list(net.shape),
            inner_layers=[index for index in shown if index != net.output.index],
            last_layer=net.output.index,
            last_size=math.prod(net.output.shape) if net.output.index in shown else 0,
            classes=net.classes if net.heads else 0,
            threshold=job.threshold,
        )
        command = [sys.executable, "-I", probe.__file__, json.dumps(asdict(plan))]
        return f"{shlex.join(command)} <{LIST}"

    def _records(self, process: Process, job: Job, prints: bool) -> Iterator[Record]:
        """Put each image's printed boxes among the library's records for it."""
        text = _text_before_the_mark(process)
        printed = parse_json(text) if self.about.fork.writes_json else parse_labels(text)
        if prints and len(printed) != len(job.images):
            process.stdout.read()
            raise stopped_early(process)
        ends = [(END, NOTHING)] * len(job.images)
        for tag, values in read_records(process.stdout) if self.library else ends:
            if tag == END and prints:
                yield PRINTED, printed.pop(0)
            yield tag, values
        raise stopped_early(process)


def _write_blank_glyphs(folder: Path) -> None:
    """The original draws labels from data/labels/CODE_SIZE.png, and stops if one is missing."""
    labels = folder / "data/labels"
    labels.mkdir(parents=True, exist_ok=True)
    glyph = encode(np.zeros((8, 8, 3), np.uint8))
    for code in _GLYPH_CODES:
        for size in _GLYPH_SIZES:
            (labels / f"{code}_{size}.png").write_bytes(glyph)


def _text_before_the_mark(process: Process) -> str:
    lines = []
    while (line := process.stdout.readline()) not in (b"", _MARK):
        lines.append(line)
    return b"".join(lines).decode(errors="replace")


def parse_labels(text: str) -> list[np.ndarray]:
    """Return each image's rows from the original's output, which has percents and no boxes."""
    if not text.rstrip().endswith("Enter Image Path:"):  # it stopped early
        return []
    no_box = [math.nan] * 4
    images = []
    for block in text.split(": Predicted in ")[1:]:
        found = re.findall(r"^c(\d+): (\d+)%$", block, re.MULTILINE)
        rows = [[*no_box, int(label), int(percent) / 100] for label, percent in found]
        images.append(np.reshape(rows, (-1, ROW)))
    return images


def parse_json(text: str) -> list[np.ndarray]:
    """Return each image's rows from the newer forks' JSON, which has six decimals."""
    # C prints these two otherwise than Python's JSON reader takes them.
    text = re.sub(r":-?nan\b", ":NaN", text).replace(":inf", ":Infinity")
    try:
        frames = json.loads(text)
    except ValueError:
        return []
    return [np.reshape(list(map(_row, frame["objects"])), (-1, ROW)) for frame in frames]


def _row(detection: dict[str, Any]) -> list[float]:
    place = detection["relative_coordinates"]
    box = [place[key] for key in ("center_x", "center_y", "width", "height")]
    return [*box, detection["class_id"], detection["confidence"]]


def recognise(banner: str) -> tuple[Fork, bool] | None:
    """The fork, and whether it says that it uses a GPU, from what `--version` prints."""
    if re.search(r"Darknet [Vv]\d", banner):
        return HANK, "CUDA runtime" in banner
    if re.search("GPU isn't used|CUDA-version", banner):
        return ALEXEYAB, "CUDA-version" in banner
    return (ORIGINAL, False) if "Not an option" in banner else None


def open_external(host: Host, binary: str, image: str = "") -> External:
    """Ask a binary which fork it is, and look for its library."""
    library = None
    build = f"{binary} in {image}"
    if isinstance(host, Local):
        binary = _local_executable(binary)
        build = f"{binary}, SHA-256 {sha256(binary)}"
        library = _library(Path(binary).resolve().parent)
    with host.start(f"timeout -s KILL 20 {shlex.quote(binary)} --version 2>&1") as process:
        banner = process.stdout.read(_MOST_BANNER).decode(errors="replace")
    if not (known := recognise(banner)):
        raise EngineError(
            f"{binary} does not answer --version as any known darknet does: "
            f"{banner[-300:].strip()!r}. Check that it is darknet and that it runs."
        )
    fork, gpu = known
    if library and b"libcudart" in library.read_bytes():
        gpu = True
        library = None  # its layers stay on the device
    notes: tuple[str, ...] = ()
    if not library:
        seen = "boxes" if fork.writes_json else "classes and whole-percent scores"
        notes = (f"Only {seen} were compared: this build of {fork.title} has no usable library.",)
    return External(Description("external", fork, build, gpu, notes), host, binary, library)


def _local_executable(binary: str) -> str:
    """Return the absolute path of a darknet that was given by its path or by its name."""
    if not shutil.which("timeout"):
        raise EngineError(
            "--darknet needs the `timeout` command. Install GNU coreutils (on macOS: brew "
            "install coreutils), or use --image."
        )
    found = shutil.which(os.path.abspath(binary)) or shutil.which(binary)
    if not found:
        raise BadInput(f"{binary}: expected darknet's executable, found none. Check the path.")
    return os.path.abspath(found)


def _library(folder: Path) -> Path | None:
    """Look beside the binary, in hank-ai's build tree, and under its installation prefix."""
    places = (".", "../src-lib", "../lib", "../lib/darknet")
    paths = (folder / place / "libdarknet.so" for place in places)
    return next(filter(Path.is_file, paths), None)
