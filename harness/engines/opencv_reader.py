"""Run darknet files in OpenCV 4, and give each layer's output.

It is imported where the user has OpenCV 4. For our own copy it runs as a script,
`opencv_reader.py COPY`, and so it imports nothing of ours. The script reads the plan as one line
of JSON, and then each input as raw floats.
"""

import json
import math
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np


@dataclass
class Plan:
    """What to run, and which layers to show."""

    cfg: str
    weights: str
    shape: list[int]  # of one input
    ends: list[int]  # the layers that a deployed network is asked for
    skipped: list[int]
    activations: list[str]
    end_tag: int  # closes each image's outputs


def layer_outputs(
    cv2: Any, plan: Plan, inputs: Iterable[np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each input's layers in order, with their indices, and then the end tag."""
    # Fusing layers overwrites their outputs, so a second copy shows the inner ones.
    deployed = cv2.dnn.readNetFromDarknet(plan.cfg, plan.weights)
    unfused = cv2.dnn.readNetFromDarknet(plan.cfg, plan.weights)
    unfused.enableFusion(False)
    names = _last_names(list(unfused.getLayerNames()), plan.activations)
    inner = [index for index in names if index not in plan.ends + plan.skipped]
    for image in inputs:
        outputs: dict[int, np.ndarray] = {}
        for model, wanted in ((unfused, inner), (deployed, plan.ends)):
            model.setInput(image)
            found = model.forward([names[index] for index in wanted]) if wanted else ()
            for index, output in zip(wanted, found, strict=True):
                outputs[index] = np.array(output, np.float32)  # a copy: OpenCV reuses its own
        for index in sorted(outputs):
            yield index, outputs.pop(index).ravel()
        yield plan.end_tag, np.zeros(0, np.float32)


def _last_names(names: list[str], activations: list[str]) -> dict[int, str]:
    """Return the name of the last OpenCV layer of each darknet layer.

    OpenCV splits a layer into several, and numbers an activation as the layer after it.
    """
    found = {}
    for name in names:
        kind, _, number = name.rpartition("_")
        if number.isdecimal():
            index = int(number) - 1 if kind in activations else int(number)
            found[index] = name
        else:  # a region layer, after the permutation that bears its number
            found[max(found)] = name
    return found


def _main() -> None:
    """Write records, as records.py reads them."""
    sys.path.insert(0, sys.argv[1])
    import cv2

    plan = Plan(**json.loads(sys.stdin.buffer.readline()))
    read_input = partial(sys.stdin.buffer.read, 4 * math.prod(plan.shape))
    inputs = (np.frombuffer(data, np.float32).reshape(plan.shape) for data in iter(read_input, b""))
    try:
        for tag, values in layer_outputs(cv2, plan, inputs):
            sys.stdout.buffer.write(struct.pack("=ii", tag, values.size))
            sys.stdout.buffer.write(values.data)
            sys.stdout.buffer.flush()
    except cv2.error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
