"""Time whole processes, and watch their memory."""

import os
import statistics
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from tests.support.common import ROOT


@dataclass
class Row:
    name: str
    command: list[object]
    baselines: dict[str, list["Row"]] = field(default_factory=dict)  # each is its rows' sum
    once: bool = False
    cwd: str | None = None
    stdin: str = ""
    env: dict[str, str] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    memory: int = 0  # the peak of all its processes together, in bytes

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def run(self, watched: bool) -> None:
        env, done = os.environ | {"PYTHONPATH": str(ROOT)} | self.env, threading.Event()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        start = time.perf_counter()
        child = psutil.Popen(self.command, cwd=self.cwd, env=env, text=True, **pipes)
        if watched:
            threading.Thread(target=self._watch, args=(child, done)).start()
        log = child.communicate(self.stdin)[0]
        if self.once or not watched:  # watching takes time
            self.times.append(time.perf_counter() - start)
        done.set()
        assert child.returncode == 0, log

    def _watch(self, child: psutil.Process, done: threading.Event) -> None:
        while not done.wait(0.02):
            with suppress(psutil.Error):
                processes = {child, *child.children(True)}
                if "docker" in self.command:  # darknet is then the engine's child
                    processes |= {p for p in psutil.process_iter() if p.name() == "darknet"}
                self.memory = max(self.memory, sum(p.memory_info().rss for p in processes))


def table(rows: list[Row], repeat: int) -> None:
    """The rows take turns, because a machine's speed drifts."""
    for turn in range(1 + repeat):
        for row in rows:
            if not (turn and row.once):
                row.run(watched=not turn)
    for row in rows:
        ratios = ", ".join(
            f"{sum(part.seconds for part in parts) / row.seconds:.2f}× {name}"
            for name, parts in row.baselines.items()
        )
        print(f"{row.name:32} {row.seconds:7.2f} s {row.memory >> 20:6} MiB  {ratios}", flush=True)
