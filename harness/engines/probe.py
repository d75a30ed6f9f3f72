"""Read every layer through the library of the user's own darknet, and write the tap's records.

Runs as a child process, because darknet ends the process on any error.
Standard input names the images; NAME.floats holds each one.
"""

import ctypes as c
import json
import os
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

# As in records.py, which this isolated process cannot import.
CANDIDATES = -1
BOXES = -2
END = -4

FLOAT = 4  # bytes
OVERLAP = 0.45  # these two are as in `darknet detect`
HIERARCHY_THRESHOLD = 0.5
ACCESSOR = "get_network_image_layer"
HANK_ACCESSOR = "_Z23get_network_image_layerRN7Darknet7NetworkEi"  # the same function in C++


class Image(c.Structure):
    """As in every fork's darknet.h."""

    _fields_ = (("w", c.c_int), ("h", c.c_int), ("c", c.c_int), ("data", c.c_void_p))


class Detection(c.Structure):
    """As in the original's darknet.h."""

    _fields_ = (
        ("box", c.c_float * 4),
        ("classes", c.c_int),
        ("prob", c.POINTER(c.c_float)),
        ("mask", c.c_void_p),
        ("objectness", c.c_float),
        ("sort_class", c.c_int),
    )


@dataclass
class Plan:
    """What to read. It is the script's one argument, as JSON."""

    library: str
    fork: str
    shape: list[int]  # of the input: channels, height and width
    inner_layers: list[int]
    last_layer: int
    last_size: int  # how many values the last layer has, or 0 to leave it out
    classes: int  # 0 where there are no boxes
    threshold: float


class Darknet:
    """A network in the library of one of the three forks, whose functions differ a little."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._library = c.CDLL(plan.library)
        self._is_original = plan.fork == "pjreddie"
        loader = "load_network" if self._is_original else "load_network_custom"
        self._net = c.c_void_p(self._call(loader, c.c_void_p, b"net.cfg", b"net.weights", 0, 1))
        if self._is_original:
            self._call("set_batch_network", None, self._net, 1)  # as `detect` does

    def records(self, pixels: bytes) -> Iterator[tuple[int, bytes]]:
        """Predict one image, and yield each tag with its floats."""
        plan = self._plan
        predict = "network_predict" if self._is_original else "network_predict_ptr"
        output = self._call(predict, c.c_void_p, self._net, pixels)
        for index in plan.inner_layers:
            image = self._layer_output(index)
            if image.data:
                yield index, c.string_at(image.data, FLOAT * image.w * image.h * image.c)
        if plan.last_size:  # a last layer such as softmax has no shape for the accessor
            yield plan.last_layer, c.string_at(output, FLOAT * plan.last_size)
        if self._is_original and plan.classes:  # the other forks print their boxes in full
            yield from self._boxes()
        yield END, b""

    def _call(self, name: str, returns: Any, *arguments: Any) -> Any:
        function = self._library[name]
        function.restype = returns
        return function(*arguments)

    def _layer_output(self, index: int) -> Image:
        if self._plan.fork == "hank":
            return self._call(HANK_ACCESSOR, Image, self._net, index)
        if self._plan.fork == "alexeyab":  # its accessor takes the network by value
            return self._call(ACCESSOR, Image, self._net_by_value, index)
        return self._call(ACCESSOR, Image, self._net, index)

    @cached_property
    def _net_by_value(self) -> c.Structure:
        """We do not know the struct's size, but surplus bytes on the stack do no harm."""
        length = c.CDLL(None).malloc_usable_size(self._net)

        class Network(c.Structure):
            _fields_ = (("bytes", c.c_char * length),)

        return Network.from_address(self._net.value or 0)

    def _boxes(self) -> Iterator[tuple[int, bytes]]:
        """Yield the boxes before and after suppression, by the steps of `test_detector`."""
        _, height, width = self._plan.shape
        count = c.c_int()
        thresholds = (c.c_float(self._plan.threshold), c.c_float(HIERARCHY_THRESHOLD))
        arguments = (self._net, width, height, *thresholds, None, 1, c.byref(count))
        found = self._call("get_network_boxes", c.POINTER(Detection), *arguments)
        yield CANDIDATES, self._rows(found[: count.value])
        self._call("do_nms_sort", None, found, count, self._plan.classes, c.c_float(OVERLAP))
        yield BOXES, self._rows(found[: count.value])
        self._call("free_detections", None, found, count)

    def _rows(self, detections: list[Detection]) -> bytes:
        return b"".join(
            struct.pack("=6f", *detection.box, label, score)
            for detection in detections
            for label, score in enumerate(detection.prob[: self._plan.classes])
            if score > 0
        )


def main(plan: Plan) -> None:
    """Write the records of every image that standard input names."""
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what darknet prints must not get among the records
    darknet = Darknet(plan)
    for name in sys.stdin.read().split():
        for tag, data in darknet.records(Path(f"{name}.floats").read_bytes()):
            out.write(struct.pack("=ii", tag, len(data) // FLOAT))
            out.write(data)
            out.flush()


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])))
