"""Read every layer through the library of the user's own darknet, and write the tap's records.

Runs as a child process, because darknet ends the process on any error.
Standard input names the images; NAME.floats holds each one.
"""

import ctypes as c
import os
import struct
import sys
from typing import Any

CANDIDATES, BOXES, END = -1, -2, -4  # as in records.py, which this isolated process cannot import


class Image(c.Structure):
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


def main(path: str, fork: str, threshold: str, classes: str, layers: str, size: str) -> None:
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    library = c.CDLL(path)

    def call(name: str, returns: Any, *arguments: Any) -> Any:
        function = library[name]
        function.restype = returns
        return function(*arguments)

    def emit(tag: int, data: bytes) -> None:
        out.write(struct.pack("=ii", tag, len(data) // 4))
        out.write(data)
        out.flush()

    def emit_boxes(tag: int, found: Any, count: int) -> None:
        rows = (
            struct.pack("=6f", *box.box, label, score)
            for box in found[:count]
            for label, score in enumerate(box.prob[: int(classes)])
            if score > 0
        )
        emit(tag, b"".join(rows))

    original, accessor = fork == "pjreddie", "get_network_image_layer"
    loader = "load_network" if original else "load_network_custom"
    net = whole = c.c_void_p(call(loader, c.c_void_p, b"net.cfg", b"net.weights", 0, 1))
    if original:
        call("set_batch_network", None, net, 1)  # as `detect` does, whatever the cfg says
    elif fork == "alexeyab":
        # Its accessor takes the network by value. Surplus bytes on the stack do no harm.
        length = c.CDLL(None).malloc_usable_size(net)
        fields = {"_fields_": [("bytes", c.c_char * length)]}
        whole = type("Network", (c.Structure,), fields).from_address(net.value or 0)  # type: ignore[attr-defined]
    elif fork == "hank":
        accessor = "_Z23get_network_image_layerRN7Darknet7NetworkEi"
    channels, height, width = map(int, size.split(","))
    *indices, last, outputs = map(int, layers.split(","))
    for name in sys.stdin.read().split():
        with open(f"{name}.floats", "rb") as file:
            pixels = file.read(4 * channels * height * width)
        output = call(
            "network_predict" if original else "network_predict_ptr", c.c_void_p, net, pixels
        )
        for index in indices:
            image = call(accessor, Image, whole, index)
            if image.data:
                emit(index, c.string_at(image.data, 4 * image.w * image.h * image.c))
        if outputs:  # a last layer such as softmax has no shape for the accessor
            emit(last, c.string_at(output, 4 * outputs))
        if original and int(classes):
            count, limit = c.c_int(), c.c_float(float(threshold))
            arguments = (net, width, height, limit, c.c_float(0.5), None, 1, c.byref(count))
            found = call("get_network_boxes", c.POINTER(Detection), *arguments)
            emit_boxes(CANDIDATES, found, count.value)
            call("do_nms_sort", None, found, count, int(classes), c.c_float(0.45))
            emit_boxes(BOXES, found, count.value)
            call("free_detections", None, found, count)
        emit(END, b"")


if __name__ == "__main__":
    main(*sys.argv[1:])
