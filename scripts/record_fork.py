"""Record what a darknet gives on our small networks, as fixtures for tests/unit/test_forks.py.

python -m scripts.record_fork PATH/TO/darknet

The build needs its libdarknet.so, which is how we read the layers.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np

import harness
from harness.engines.external import open_external
from harness.engines.folders import scratch
from harness.engines.job import WEIGHTS, Job
from harness.engines.local import Local
from harness.engines.records import BOX_STAGES, END
from harness.formats.network import read_network
from harness.images import fit
from tests.support.common import ASTRONAUT, ROOT, cfg_file
from tests.support.networks import fixed
from tests.support.seeded import seeded_checkpoint


def record(engine, body):
    """Run one network, and return its files, its input and each layer's output by name."""
    with scratch() as folder, contextlib.chdir(folder.parent):
        cfg = cfg_file(body, 64, 32)
        net = read_network(cfg)
        harness.convert(seeded_checkpoint(cfg, Path()), cfg=cfg, output=folder / WEIGHTS)
        job = Job(folder, net, 60, threshold=0.1)
        job.add_image(fit(ASTRONAUT, net.shape)[0])
        saved = {}
        with engine.run(job, 1) as records:
            for tag, values in records:
                if tag == END:
                    break
                if tag not in BOX_STAGES:
                    saved[f"layer{tag}"] = values
        if not saved:
            sys.exit(
                f"Expected libdarknet.so beside {engine.binary}, but it gave no layers. "
                "Build AlexeyAB's with `make LIBSO=1`. No fixture was changed."
            )
        files = [WEIGHTS, "net.cfg", "out.json"] if net.heads else [WEIGHTS, "net.cfg"]
        for name in files:
            saved[name] = np.fromfile(folder / name, np.uint8)
        return saved | {"input": job.input(job.images[0])}


if __name__ == "__main__":
    engine = open_external(Local(), sys.argv[1])
    fork = engine.about.fork.name
    recordings = {name: record(engine, body) for name, body in fixed(fork).items()}
    target = ROOT / "tests/fixtures" / fork
    target.mkdir(exist_ok=True)
    banner = subprocess.run([engine.binary, "--version"], capture_output=True, text=True)
    lines = (banner.stderr + banner.stdout).splitlines()
    (target / "version.txt").write_text("\n".join(lines[:3]) + "\n")
    for name, arrays in recordings.items():
        np.savez_compressed(target / name, **arrays)
