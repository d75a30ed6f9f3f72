"""Run darknet files in OpenCV 4, and give each layer's output.

It is imported where the user has OpenCV 4. For our own copy it runs as a script,
`opencv_reader.py COPY < plan.json`, and so it imports nothing of ours.
"""

import json
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Plan:
    cfg: str
    weights: str
    inputs: list[str]  # .npy files
    ends: list[int]  # the layers that a deployed network is asked for
    skipped: list[int]
    activations: list[str]
    end_tag: int  # closes each image's outputs


def layer_outputs(cv2: Any, plan: Plan) -> Iterator[tuple[int, np.ndarray]]:
    # Fusing layers overwrites their outputs, so a second copy shows the inner ones.
    deployed = cv2.dnn.readNetFromDarknet(plan.cfg, plan.weights)
    unfused = cv2.dnn.readNetFromDarknet(plan.cfg, plan.weights)
    unfused.enableFusion(False)
    names = _last_names(list(unfused.getLayerNames()), plan.activations)
    inner = [index for index in names if index not in plan.ends + plan.skipped]
    for file in plan.inputs:
        outputs: dict[int, np.ndarray] = {}
        for model, wanted in ((unfused, inner), (deployed, plan.ends)):
            model.setInput(np.load(file))
            found = model.forward([names[index] for index in wanted]) if wanted else ()
            outputs |= {i: np.array(y, np.float32) for i, y in zip(wanted, found, strict=True)}
        for index in sorted(outputs):
            yield index, outputs.pop(index).ravel()
        yield plan.end_tag, np.zeros(0, np.float32)


def _last_names(names: list[str], activations: list[str]) -> dict[int, str]:
    """OpenCV splits a layer into several, and numbers an activation as the layer after it."""
    found = {}
    for name in names:
        kind, _, number = name.rpartition("_")
        if number.isdecimal():
            found[int(number) - (kind in activations)] = name
        else:  # a region layer, after the permutation that bears its number
            found[max(found)] = name
    return found


def _main() -> None:
    """Write records, as records.py reads them."""
    sys.path.insert(0, sys.argv[1])
    import cv2

    try:
        for tag, values in layer_outputs(cv2, Plan(**json.load(sys.stdin))):
            sys.stdout.buffer.write(struct.pack("=ii", tag, values.size))
            sys.stdout.buffer.write(values.data)
            sys.stdout.buffer.flush()
    except cv2.error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
