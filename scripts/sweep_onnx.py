"""Convert every cfg in some folders to ONNX, with seeded weights and a small input.

    python -m scripts.sweep_onnx [--darknet PATH] FOLDER...

That darknet judges the networks which neither of our engines runs.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import harness
from harness.checkpoint.audit import Audit, State
from harness.forks.known import OPENCV, ORIGINAL
from harness.forks.support import able_forks
from harness.formats.network import at_size, read_network
from tests.support.onnx_files import assert_batch_is_dynamic, seeded_weights, to_onnx
from tests.support.seeded import resized

MOST_WEIGHTS = 70_000_000
SIDE = 64  # pixels
# Seeded statistics fit so small an input badly, and the search for a better wiring takes minutes.
NO_AUDIT = Audit(State.CANNOT_TELL, "the weights are seeded")


def outcome(cfg: Path, folder: Path, darknet: str | None = None) -> tuple[str, str]:
    try:
        net = read_network(cfg)
    except harness.BadInput as error:
        return "not read", str(error)
    if net.floats >= MOST_WEIGHTS:
        return "too large", f"{net.floats:,} weights"
    with suppress(harness.BadInput):  # it takes only its own size
        at_size(net, (SIDE, SIDE))
        cfg = resized(cfg, folder, SIDE)
    if {ORIGINAL.name, OPENCV.name} & {fork.name for fork in able_forks(net)}:
        darknet = None
    output = folder / "model.onnx"
    try:
        weights = seeded_weights(cfg, folder)
        with patch("harness.sources.weights.audit", return_value=NO_AUDIT):
            result = to_onnx(weights, cfg, output, darknet=darknet).result
    except harness.HarnessError as error:
        return "error", str(error)
    if output.exists():
        assert_batch_is_dynamic(output)
    return result.verdict, f"{result.fork} {result.smallest_tolerance} {result.message}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--darknet")
    arguments = parser.parse_args()
    counts = Counter[str]()
    for path in (cfg for folder in arguments.folders for cfg in sorted(folder.rglob("*.cfg"))):
        with tempfile.TemporaryDirectory() as scratch:
            kind, details = outcome(path, Path(scratch), arguments.darknet)
        counts[kind] += 1
        print(f"{path.name}: {kind}: {details}", flush=True)
    print(dict(counts))
