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
from dataclasses import dataclass
from pathlib import Path

import numpy as np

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
from harness.engines.records import END, NOTHING, PRINTED, Record, read_records
from harness.errors import BadInput, EngineError
from harness.files import sha256
from harness.forks.fork import Fork
from harness.forks.known import ALEXEYAB, HANK, ORIGINAL
from harness.images.pictures import encode

_MARK = b"\n==== end of text ====\n"
_HEADLESS = "env -u DISPLAY -u WAYLAND_DISPLAY NVIDIA_TF32_OVERRIDE=0"


@dataclass
class External:
    about: Description
    host: Host
    binary: str
    library: Path | None

    @contextmanager
    def run(self, job: Job, threads: int) -> Iterator[Iterator[Record]]:
        fork, net = self.about.fork, job.net
        job.stage(fork)
        # Its own loader reads only pictures, and `detector test` needs a head.
        prints = bool(net.heads) and all(name.endswith(".ppm") for name in job.images)
        if not prints and not self.library:
            raise EngineError(
                f"{self.binary} has no CPU libdarknet.so beside it, so only a detector on ordinary "
                "pictures can be checked. Build its library, or use --engine auto."
            )
        steps = [self._command(job)] if prints else []
        steps.append(f"printf %s {shlex.quote(_MARK.decode())}")
        if self.library:
            steps.append(self._probe(job))
        with self.host.start(
            f"export OMP_NUM_THREADS={threads}; {'; '.join(steps)}", job
        ) as process:
            yield self._records(process, job, prints)

    def _command(self, job: Job) -> str:
        # -out keeps the original from opening a window, and makes the others write JSON.
        command = f"{_HEADLESS} {shlex.quote(self.binary)} detector test {DATA} {CFG} {WEIGHTS} "
        command += f"-thresh {np.format_float_positional(np.float32(job.threshold))} -out out.json"
        if self.about.fork.writes_json:
            # hank-ai's would take an old out.json for an image.
            return f"rm -f out.json; {command} -dont_show <{LIST} >&2 || exit; cat out.json"
        glyph = encode(np.zeros((8, 8, 3), np.uint8))
        (job.folder / "data/labels").mkdir(parents=True, exist_ok=True)
        for name in (f"{code}_{size}.png" for code in range(32, 127) for size in range(8)):
            (job.folder / "data/labels" / name).write_bytes(glyph)
        return f"{command} <{LIST}"

    def _probe(self, job: Job) -> str:
        net, fork = job.net, self.about.fork
        for name in job.images:
            job.input(name).tofile(job.folder / f"{name}.floats")
        skipped = ("cost", "region") if fork.permutes_region else ("cost",)
        indices = [layer.index for layer in net.layers if layer.kind not in skipped]
        outputs = math.prod(net.output.shape) if net.output.index in indices else 0
        layers = [*(i for i in indices if i != net.output.index), net.output.index, outputs]
        arguments = [self.library, fork.name, job.threshold, net.classes if net.heads else 0]
        arguments += [",".join(map(str, numbers)) for numbers in (layers, net.shape)]
        command = [sys.executable, "-I", Path(__file__).with_name("probe.py"), *arguments]
        return f"{shlex.join(map(str, command))} <{LIST}"

    def _records(self, process: Process, job: Job, prints: bool) -> Iterator[Record]:
        lines = iter(process.stdout.readline, b"")
        text = b"".join(iter(lambda: next(lines, _MARK[1:]), _MARK[1:])).decode(errors="replace")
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


def parse_labels(text: str) -> list[np.ndarray]:
    """Each image's rows from the original's output, which has whole percents and no boxes."""
    images = []
    for block in text.split(": Predicted in ")[1:]:
        found = re.findall(r"^c(\d+): (\d+)%$", block, re.MULTILINE)
        rows = [[*[math.nan] * 4, int(label), int(percent) / 100] for label, percent in found]
        images.append(np.reshape(rows, (-1, 6)))
    return images if text.rstrip().endswith("Enter Image Path:") else []


def parse_json(text: str) -> list[np.ndarray]:
    """Each image's rows from the newer forks' JSON, which has six decimals."""
    text = re.sub(r":-?nan\b", ":NaN", text).replace(":inf", ":Infinity")
    try:
        frames = json.loads(text)
    except ValueError:
        return []
    images = []
    for frame in frames:
        rows = [
            [*(box["relative_coordinates"][k] for k in ("center_x", "center_y", "width", "height"))]
            + [box["class_id"], box["confidence"]]
            for box in frame["objects"]
        ]
        images.append(np.reshape(rows, (-1, 6)))
    return images


def recognise(banner: str) -> tuple[Fork, bool] | None:
    """The fork, and whether it says that it uses a GPU, from what `--version` prints."""
    if re.search(r"Darknet [Vv]\d", banner):
        return HANK, "CUDA runtime" in banner
    if re.search("GPU isn't used|CUDA-version", banner):
        return ALEXEYAB, "CUDA-version" in banner
    return (ORIGINAL, False) if "Not an option" in banner else None


def open_external(host: Host, binary: str, image: str = "") -> External:
    library, build = None, f"{binary} in {image}"
    if isinstance(host, Local):
        if not shutil.which("timeout"):
            raise EngineError(
                "--darknet needs the `timeout` command. Install GNU coreutils (on macOS: brew "
                "install coreutils), or use --image."
            )
        if not (found := shutil.which(os.path.abspath(binary)) or shutil.which(binary)):
            raise BadInput(f"{binary}: expected darknet's executable, found none. Check the path.")
        binary = os.path.abspath(found)
        build = f"{binary}, SHA-256 {sha256(binary)}"
        library = _library(Path(binary).resolve().parent)
    with host.start(f"timeout -s KILL 20 {shlex.quote(binary)} --version 2>&1") as process:
        banner = process.stdout.read(1 << 16).decode(errors="replace")
    if not (known := recognise(banner)):
        raise EngineError(
            f"{binary} does not answer --version as any known darknet does: "
            f"{banner[-300:].strip()!r}. Check that it is darknet and that it runs."
        )
    fork, gpu = known
    if library and b"libcudart" in library.read_bytes():
        library, gpu = None, True  # its layers stay on the device
    notes: tuple[str, ...] = ()
    if not library:
        seen = "boxes" if fork.writes_json else "classes and whole-percent scores"
        notes = (f"Only {seen} were compared: this build of {fork.title} has no usable library.",)
    return External(Description("external", fork, build, gpu, notes), host, binary, library)


def _library(folder: Path) -> Path | None:
    """Beside the binary, in hank-ai's build tree, or under the same installation prefix."""
    places = (".", "../src-lib", "../lib", "../lib/darknet")
    return next(filter(Path.is_file, (folder / p / "libdarknet.so" for p in places)), None)
