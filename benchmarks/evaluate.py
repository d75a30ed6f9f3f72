"""Time `evaluate` against `darknet detector map`, on the same images and in one run.

python -m benchmarks.evaluate MODEL.weights MODEL.cfg MODEL.names DATA DARKNET [DARKNET ...]

DATA is a folder of labelled images. Each DARKNET is a build of AlexeyAB's or hank-ai's fork.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import Row
from harness.datasets.opening import open_data_set
from harness.formats.names import read_names


def write_data_set(folder: Path, source: Path, names: Path, count: int) -> Path:
    """`count` images in darknet's layout. hank-ai's would follow a symbolic link."""
    images = open_data_set([source], None).images
    paths = []
    for number in range(count):
        image = images[number % len(images)]
        path = folder / f"{number}{image.path.suffix}"
        if number < len(images):
            shutil.copyfile(image.path, path)
        else:
            os.link(paths[number % len(images)], path)
        labels = image.label_file.read_bytes() if image.label_file else b""
        path.with_suffix(".txt").write_bytes(labels)
        paths.append(path)
    listing = folder / "valid.list"
    listing.write_text("".join(f"{path}\n" for path in paths))
    entries = {"classes": len(read_names(names)), "names": names, "backup": folder}
    entries |= {"train": listing, "valid": listing}
    data = folder / "set.data"
    data.write_text("".join(f"{key}={value}\n" for key, value in entries.items()))
    return data


def cpu_seconds(row: Row, watched: bool) -> float:
    """Run it once."""
    before = os.times()
    row.run(watched)
    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "cfg", "names", "data"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("darknet", nargs="+", type=os.path.abspath)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        data = write_data_set(Path(folder), options.data, options.names, options.images)
        ours = [sys.executable, "-m", "harness", "evaluate", options.weights]
        rows = [Row("evaluate", [*ours, "--cfg", options.cfg, "--images", data])]
        for binary in options.darknet:
            command = [binary, "detector", "map", data, options.cfg, options.weights]
            rows.append(Row(binary, command, cwd=folder))
        # The rows take turns, because a machine's speed drifts. The first turn watches memory.
        turns = [
            [cpu_seconds(row, watched=not turn) for row in rows]
            for turn in range(1 + options.repeat)
        ]
    cpu = [statistics.median(times) for times in zip(*turns, strict=True)]
    for row, seconds in zip(rows, cpu, strict=True):
        print(
            f"{row.seconds:7.2f} s ({row.seconds / rows[0].seconds:.2f}×)  "
            f"CPU {seconds:7.2f} s ({seconds / cpu[0]:.2f}×)  {row.memory >> 20:5} MiB  {row.name}"
        )


if __name__ == "__main__":
    main()
