"""Check every cfg in some folders, with seeded weights, on one engine.

    python -m scripts.sweep FOLDER...

The DARKNET_HARNESS_* variables choose the engine. Inputs larger than 416 are scaled down.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import harness
from harness.engines.choice import choose_engine, named_engine
from harness.engines.settings import read_settings
from harness.forks.support import misreadings
from harness.formats.network import read_network
from harness.images import find_images
from tests.support.seeded import resized, seeded_checkpoint


def outcome(path: Path, folder: Path) -> tuple[str, str]:
    try:
        net = read_network(path)
    except harness.BadInput as error:
        return "refused", str(error)
    try:
        engine = named_engine(read_settings({})) or choose_engine(read_settings({}), net)
    except harness.BadInput as error:
        return "not for this engine", str(error)
    if wrong := misreadings(net, engine.about.fork):
        return "not for this engine", str(wrong[0])
    if max(net.shape[1:]) > 448 and net.heads:
        path = resized(path, folder, 384)
    try:
        result = harness.check(seeded_checkpoint(path, folder), cfg=path, images=find_images([])[0])
    except harness.HarnessError as error:
        return "error", str(error)
    return result.verdict, f"{result.smallest_tolerance} {result.evidence} {result.message}"


if __name__ == "__main__":
    counts = Counter[str]()
    for path in (p for folder in sys.argv[1:] for p in sorted(Path(folder).rglob("*.cfg"))):
        with tempfile.TemporaryDirectory() as folder:
            kind, details = outcome(path, Path(folder))
        counts[kind] += 1
        print(f"{path.name}: {kind}: {details}", flush=True)
    print(dict(counts))
