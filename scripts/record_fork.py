"""Record what a darknet gives on our small networks, as fixtures for tests/unit/test_forks.py.

python -m scripts.record_fork PATH/TO/darknet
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
from harness.engines.records import END
from harness.formats.network import read_network
from harness.images import fit
from tests.support.common import ASTRONAUT, ROOT, cfg_file
from tests.support.networks import fixed
from tests.support.seeded import seeded_checkpoint


def record(engine, body):
    with scratch() as folder, contextlib.chdir(folder.parent):
        net = read_network(cfg := cfg_file(body, 64, 32))
        harness.convert(seeded_checkpoint(cfg, Path()), cfg=cfg, output=folder / WEIGHTS)
        job, saved = Job(folder, net, 60, threshold=0.1), {}
        job.add_image(fit(ASTRONAUT, net.shape)[0])
        with engine.run(job, 1) as records:
            while (item := next(records))[0] != END:
                saved |= {f"layer{item[0]}": item[1]} if item[0] >= 0 else {}
        for name in (WEIGHTS, "net.cfg", *["out.json"] * bool(net.heads)):
            saved[name] = np.fromfile(folder / name, np.uint8)
        return saved | {"input": job.input(job.images[0])}


if __name__ == "__main__":
    engine = open_external(Local(), sys.argv[1])
    target = ROOT / "tests/fixtures" / engine.about.fork.name
    target.mkdir(exist_ok=True)
    banner = subprocess.run([engine.binary, "--version"], capture_output=True, text=True)
    lines = (banner.stderr + banner.stdout).splitlines()
    (target / "version.txt").write_text("\n".join(lines[:3]) + "\n")
    for name, body in fixed(engine.about.fork.name).items():
        np.savez_compressed(target / name, **record(engine, body))
