"""Faults to plant in a correct conversion, each with the cause and the layer to be named."""

import struct
from dataclasses import dataclass

import numpy as np

from harness.formats.params import stored
from harness.formats.weights import HEADER


@dataclass
class Fault:
    name: str
    cause: str
    layer: int | None
    data: bytes


def _with_kernel(change):
    return lambda a: a | {"kernel": change(a["kernel"])}


def _reordered(*names):
    return lambda a: {name: a[name] for name in names}


def _one_filter(kernel):
    kernel = kernel.copy()
    kernel[np.abs(kernel).reshape(len(kernel), -1).max(1).argsort()[len(kernel) // 2]] *= -1
    return kernel


def _normalised(layer):
    return "variance" in layer.arrays


def _wide(layer):
    return layer.options.get("size", 1) > 1


# name: cause, which layers can have it, and the change to a layer's arrays
IN_A_LAYER = {
    "beta and gamma swapped": (
        "bn-order",
        _normalised,
        _reordered("gamma", "beta", "mean", "variance", "kernel"),
    ),
    "mean and variance swapped": (
        "bn-order",
        _normalised,
        _reordered("beta", "gamma", "variance", "mean", "kernel"),
    ),
    "state dict order": (
        "bn-order",
        _normalised,
        _reordered("kernel", "gamma", "beta", "mean", "variance"),
    ),
    "HWIO": ("kernel-layout", bool, _with_kernel(lambda k: k.transpose(2, 3, 1, 0))),
    "in and out swapped": (
        "kernel-layout",
        lambda layer: layer.arrays["kernel"][1] > 1,
        _with_kernel(lambda k: k.swapaxes(0, 1)),
    ),
    "kernel transposed": ("kernel-layout", _wide, _with_kernel(lambda k: k.swapaxes(2, 3))),
    "kernel flipped": ("kernel-layout", _wide, _with_kernel(lambda k: k[:, :, ::-1, ::-1])),
    "rounded to half": ("half-precision", bool, _with_kernel(lambda k: k.astype("f2"))),
    "one wrong filter": ("wrong-filter", bool, _with_kernel(_one_filter)),
    "epsilon 1e-3 added": (
        "bn-eps",
        _normalised,
        lambda a: a | {"variance": a["variance"] + 1e-3},
    ),
}


def _spread(layers):
    return list({x.index: x for x in (layers[0], layers[len(layers) // 2], layers[-1])}.values())


def faults(net, params):
    """In files as another converter would write them: plain copies of the tensors."""
    right = {x.index: stored(x, params[x.index], verbatim=True) for x in net.weighted}

    def payload(changes=None, dtype="<f4"):
        layers = (right | (changes or {})).values()
        return b"".join(a.astype(dtype).tobytes() for arrays in layers for a in arrays.values())

    for name, (cause, fits, change) in IN_A_LAYER.items():
        layers = [x for x in net.weighted if fits(x)]
        if cause == "bn-eps":  # elsewhere it changes nothing that float32 could show
            layers = [x for x in layers if right[x.index]["variance"].min() < 1]
        for layer in _spread(layers):
            data = HEADER + payload({layer.index: change(right[layer.index])})
            yield Fault(name, cause, layer.index, data)
    whole = HEADER + payload()
    for layer in _spread(net.weighted):
        cut = whole[: 20 + 4 * layer.start + 2 * layer.floats]
        yield Fault("file cut off", "short-file", layer.index, cut)
    for layer in _spread(net.weighted[:-1]):
        data = HEADER + payload({layer.index: {}})
        yield Fault("layer skipped", "layer-skipped", layer.index, data)
        at = 20 + 4 * layer.start
        yield Fault("stray bytes", "long-file", layer.index, whole[:at] + bytes(44) + whole[at:])
    for a, b in zip(net.weighted, net.weighted[1:], strict=False):
        if a in _spread(net.weighted[:-1]):
            data = HEADER + payload({a.index: right[b.index], b.index: right[a.index]})
            yield Fault("layers swapped", "layers-swapped", a.index, data)
    yield Fault("extra bytes at the end", "long-file", None, whole + bytes(400))
    for name, header in {
        "20-byte header, version 0.0": struct.pack("<iiiQ", 0, 0, 0, 0),
        "16-byte header, version 0.2": struct.pack("<iiii", 0, 2, 0, 0),
        "no header": b"",
    }.items():
        yield Fault(name, "header", 0, header + payload())
    yield Fault("two bytes a value", "half-precision", 0, HEADER + payload(dtype="<f2"))
    std = np.float32([0.229, 0.224, 0.225])[:, None, None]
    for name, cause, change in (
        ("BGR", "rgb-bgr", lambda k: k[:, ::-1]),
        ("input of 0..255", "normalisation", lambda k: k / 255),
        ("divided by a deviation", "normalisation", lambda k: k / std),
    ):
        yield Fault(name, cause, 0, HEADER + payload({0: _with_kernel(change)(right[0])}))
    for route in (x for x in net.layers if x.kind == "route" and len(x.input_indices) > 1):
        reader = net.readers[route.index][0].index
        rolled = _with_kernel(lambda k, n=route.inputs[0][0]: np.roll(k, -n, 1))(right[reader])
        data = HEADER + payload({reader: rolled})
        yield Fault("reversed concatenation", "reversed-concat", route.index, data)
