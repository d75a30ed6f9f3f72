"""A job's files under fixed short names, and the interface of the engines that run it."""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Protocol

import numpy as np

from harness.engines.records import Record
from harness.errors import EngineError
from harness.forks.fork import Fork
from harness.forks.tidy import tidied
from harness.formats import cfg
from harness.formats.layer import COLOUR_CHANNELS, Layer
from harness.formats.network import Network, named_file
from harness.formats.weights import FLOAT_BYTES
from harness.images import to_input

CFG = "net.cfg"
WEIGHTS = "net.weights"
DATA = "cfg/coco.data"  # `darknet detect` looks nowhere else
LIST = "images.txt"

# A generous limit on a container's memory: a base, and room for so many copies of each float.
_BASE_MEMORY = 2 << 30
_WEIGHT_COPIES = 4
_OUTPUT_COPIES = 16
_SHAPE_BYTES = 12  # at the start of a .f32 file: three int32, as tap.c reads them
_LOG_LINES = 6
_KILLED = 128 + 9  # a shell's status after SIGKILL


def cores() -> int:
    """Return how many cores we may use: OMP_NUM_THREADS, or our share of the machine's."""
    if limit := os.environ.get("OMP_NUM_THREADS", "").strip():
        return max(1, int(limit)) if limit.isdecimal() else 1
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, count // workers)


@dataclass
class Job:
    """A folder with all that an engine needs to run one network on some images."""

    folder: Path
    net: Network
    timeout: float
    threshold: float = 0.5
    images: list[str] = field(default_factory=list)

    @property
    def memory(self) -> int:
        """The most bytes that darknet may need. It allocates training buffers even for inference.

        Those for the rest of a cfg's batch are never touched, and so do not count.
        """
        outputs = sum(math.prod(layer.shape) for layer in self.net.layers)
        floats = _WEIGHT_COPIES * self.net.floats + _OUTPUT_COPIES * outputs
        return _BASE_MEMORY + FLOAT_BYTES * floats

    def add_image(self, pixels: np.ndarray) -> None:
        """Store H×W×C pixels without loss: as a picture where darknet's loader can take one."""
        height, width, channels = pixels.shape
        if pixels.dtype == np.uint8 and channels == COLOUR_CHANNELS:
            name = f"{len(self.images)}.ppm"
            data = b"P6\n%d %d\n255\n" % (width, height) + pixels.tobytes()
        else:
            name = f"{len(self.images)}.f32"
            shape = np.array([channels, height, width], np.int32)
            data = shape.tobytes() + to_input(pixels).tobytes()
        (self.folder / name).write_bytes(data)
        self.images.append(name)

    def input(self, name: str) -> np.ndarray:
        """A stored image as the 1×C×H×W floats that darknet's loader makes of it."""
        path = self.folder / name
        if name.endswith(".f32"):
            return np.fromfile(path, np.float32, offset=_SHAPE_BYTES).reshape(1, *self.net.shape)
        _, height, width = self.net.shape
        pixels = np.fromfile(path, np.uint8)[-3 * height * width :]  # after the header
        return to_input(pixels.reshape(height, width, 3))

    def stage(self, fork: Fork) -> None:
        """Write what `darknet detect` looks for in its working folder."""
        (self.folder / "cfg").mkdir(exist_ok=True)
        (self.folder / CFG).write_bytes(cfg.encode(self._stage_cfg(fork)))
        self._write_lines(DATA, [f"classes={self.net.classes}", "names=net.names"])
        # Numbers stand in for the names, which darknet would copy into fixed buffers.
        count = self.net.classes if self.net.heads else 1
        self._write_lines("net.names", [f"c{i}" for i in range(count)])
        self._write_lines(LIST, self.images)

    def _write_lines(self, name: str, lines: list[str]) -> None:
        """Write with the line ends of Linux, where darknet runs even if we do not."""
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines), newline="\n")

    def _stage_cfg(self, fork: Fork) -> str:
        """The user's own text, edited only where `fork` could not run this job with it."""
        text = tidied(self.net, [fork])
        sections = cfg.parse(text, self.net.file)[1:]
        changes = []
        for layer, section in zip(self.net.layers, sections, strict=True):
            values = self._stage_named_files(layer, section)
            if fork.score_floor(layer) > self.threshold:
                values["thresh"] = "0"
            changes.append((section, values))
        return cfg.edit(text, changes)

    def _stage_named_files(self, layer: Layer, section: cfg.Section) -> dict[str, str]:
        """New names for the files that a section names, since a container sees only this folder."""
        names = {}
        if tree := layer.options.get("tree_file"):
            names["tree"] = f"{layer.index}.tree"
            shutil.copyfile(tree, self.folder / names["tree"])
        class_map = section.values.get("map")
        if class_map and os.path.isfile(named_file(self.net.file, class_map)):
            names["map"] = "empty.map"  # detection opens it, but does not use it
            (self.folder / names["map"]).touch()
        return names


@dataclass(frozen=True)
class Description:
    """What a verdict says about the engine that gave it."""

    name: str  # docker, native, opencv or external
    fork: Fork
    build: str  # enough to find the same build again
    cuda: bool = False
    notes: tuple[str, ...] = ()


class Engine(Protocol):
    """Something that runs darknet's files, and shows what it computes."""

    about: Description

    def run(self, job: Job, threads: int) -> AbstractContextManager[Iterator[Record]]:
        """Each image's records, closed by END. Leaving the block stops the engine."""


class Process(Protocol):
    """A script that a `Host` has started."""

    stdout: BufferedReader

    def log(self) -> str:
        """The end of its standard error."""


class Host(Protocol):
    """A place to run a shell script: this machine, or a container."""

    def start(self, script: str, job: Job | None = None) -> AbstractContextManager[Process]: ...


def with_status(script: str) -> str:
    """Make a script end its log with its exit status."""
    return f'({script}); echo "exit status $?" >&2'


def stopped_early(process: Process) -> EngineError:
    """Darknet exits with 0 on most errors, so missing output is what counts as failure."""
    log = "\n".join(process.log().strip().splitlines()[-_LOG_LINES:])
    if log.endswith(f"status {_KILLED}"):
        advice = "It was killed, most likely for lack of memory. Lower width and height in [net]."
    elif "CUDA" in log:
        advice = "Check with nvidia-smi that the GPU is usable, or leave out --cuda."
    else:
        advice = "Its lines above should say why. If not, its container may have stopped."
    return EngineError(f"Darknet stopped before it had predicted every image:\n{log}\n{advice}")
