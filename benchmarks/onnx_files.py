"""Time several ONNX files of one model in ONNX Runtime, on one thread.

    python -m benchmarks.onnx_files OURS.onnx THEIRS.onnx

The files take turns, and the clock is CPU time, so that a busy machine slows them alike.
"""

import statistics
import sys
import time

from harness.engines.onnx_runtime import OnnxModel
from harness.images import photograph

ROUNDS = 60
WARM_UP = 3  # rounds in which the runtime still plans its memory


def milliseconds(paths: list[str]) -> dict[str, list[float]]:
    models = {path: OnnxModel(path, threads=1) for path in paths}
    images = {path: photograph(model.shape) for path, model in models.items()}
    times: dict[str, list[float]] = {path: [] for path in paths}
    for _ in range(WARM_UP + ROUNDS):
        for path, model in models.items():
            start = time.process_time()
            model.run(images[path])
            times[path].append(1000 * (time.process_time() - start))
    return {path: each[WARM_UP:] for path, each in times.items()}


if __name__ == "__main__":
    for path, times in milliseconds(sys.argv[1:]).items():
        print(f"{path}: median {statistics.median(times):.1f} ms, fastest {min(times):.1f} ms")
