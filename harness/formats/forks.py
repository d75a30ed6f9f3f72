"""What each fork would ignore or misread in a network, and a cfg that it accepts."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.formats import cfg
from harness.formats.kinds import ACTIVATIONS, ALL, CV, KINDS, A, H, P
from harness.formats.layer import Difference, Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, OPENCV_EPS, Params, as_original_cpu

TITLES = {
    P: "the original darknet",
    A: "AlexeyAB's darknet",
    H: "hank-ai's darknet",
    CV: "OpenCV 4",
}
TREE_FILE = "net.tree"
# Elsewhere these give all zeros on the CPU (activations.c:activate has no case for them).
_ONLY_ON = {
    **dict.fromkeys(("swish", "mish"), ("convolutional", "shortcut")),
    **{n: ("convolutional",) for n in ACTIVATIONS if n.startswith(("hard_mish", "normalize"))},
}


def norm_divisor(fork: str, cuda: bool) -> str:
    if fork == P and not cuda:
        return "sqrt(variance) + 1e-6"
    return f"sqrt(variance + {OPENCV_EPS if fork == CV else DARKNET_EPS:g})"


def as_read(params: Params, fork: str, cuda: bool) -> Params:
    """What a fork's batch norm makes of a file's arrays."""
    if fork == P and not cuda:
        return as_original_cpu(params)
    return replace(params, eps=OPENCV_EPS if fork == CV else DARKNET_EPS)


def misreadings(net: Network, fork: str) -> list[Difference]:
    found = []
    for layer in net.layers:
        for key, problem in _problems(net, layer, fork):
            message = f"{layer.place(key)}: {TITLES[fork]} {problem}."
            found.append(Difference("unsupported", layer.index, message, ""))
        if fork == P and _pointwise(layer) and layer["stride"] > 1:
            message = f"{layer.place('stride')}: {TITLES[P]} ignores the stride of a 1×1 kernel."
            fix = (
                f"Put a [maxpool] with size=1, stride={layer['stride']} before it and set its own "
                "stride to 1, as `export` does. The weights stay the same."
            )
            found.append(Difference("strided-1x1", layer.index, message, fix))
    return found


def runs_on(net: Network) -> list[str]:
    return portability(net)[0]


def portability(net: Network) -> tuple[list[str], list[str]]:
    """The forks that run the network, and notes that name them and say why the others do not."""
    problems = {fork: misreadings(net, fork) for fork in ALL}
    able = [fork for fork in ALL if not problems[fork]]
    titles = ", ".join(TITLES[fork] for fork in able)
    notes = [f"Runs on {titles}." if able else "No known darknet runs all of this cfg."]
    for first, *_ in filter(None, problems.values()):
        notes.append(f"Not for every fork: {first.message} {first.fix}".strip())
    return able, notes


def _pointwise(layer: Layer) -> bool:
    return layer.kind == "convolutional" and layer["size"] == 1


def _problems(net: Network, layer: Layer, fork: str) -> Iterator[tuple[str, str]]:
    kind = KINDS[layer.kind]
    if fork not in kind.forks:
        yield "", "cannot run this layer"
        return
    for name, key in kind.keys.items():
        plain = layer["stride"] if name in ("stride_x", "stride_y") else key.default
        if name in layer.section.values and fork not in key.forks and layer[name] != plain:
            yield name, f"ignores {name}={layer.section.values[name]}"
    activation = layer.options.get("activation", "linear")
    if fork not in ACTIVATIONS[activation]:
        yield "activation", f"does not compute activation={activation}"
    elif fork != CV and layer.kind not in _ONLY_ON.get(activation, KINDS):
        yield "activation", f"gives zeros for activation={activation} on this kind of layer"
    odd = _pointwise(layer) and (layer["padding"] or layer["stride_x"] == 1 < layer["stride_y"])
    if odd and fork != CV:
        yield "", "misreads a 1×1 kernel with padding, or with only a vertical stride"
    if layer.is_head and layer["classes"] != net.classes:
        yield "classes", "needs the same number of classes in every head"
    yield from {P: _original, A: _newer, H: _newer, CV: _opencv}[fork](net, layer, fork)


def _original(net: Network, layer: Layer, fork: str) -> Iterator[tuple[str, str]]:
    if layer.kind == "shortcut" and len(layer.sources) > 2:
        yield "from", "adds only the first layer in from"
    if layer is net.layers[-1] and net.heads and not layer.is_head:
        yield "", "takes the class count from the last layer, which is not a head"
    yield from _local_workspace(net, layer)


def _local_workspace(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
    def unfolded(x: Layer) -> int:
        return math.prod(x.shape[1:]) * math.prod(x.arrays["kernel"][-3:])

    if layer.kind == "local":
        others = [unfolded(x) for x in net.weighted if x.kind == "convolutional"]
        if max(others, default=0) < unfolded(layer):
            yield "", "overruns its workspace unless some convolution needs a larger one"


def _newer(net: Network, layer: Layer, fork: str) -> Iterator[tuple[str, str]]:
    if layer.kind == "shortcut":
        if any(shape[1:] != layer.shape[1:] for shape in layer.inputs):
            yield "from", "cannot add layers of different sizes"
        source = net.layers[layer.sources[1]]
        if source.inputs[0] == layer.shape and source.shape[0] < layer.shape[0]:
            yield "from", "reads past the end of the narrower layer"
        if fork == A and layer.arrays and layer["weights_normalization"] == "none":
            yield "weights_type", "needs weights_normalization with weights_type"
    if layer.kind == "region" and not layer["softmax"]:
        yield "softmax", "leaves class scores raw without softmax=1"
    if layer is net.layers[-1]:
        if fork == H and layer.is_head and (net.shape[1] % 32 or net.shape[2] % 32):
            yield "", "needs a width and height that are multiples of 32"
        if all(x.kind == "connected" or min(x.inputs[0][1:]) == 1 for x in net.layers):
            yield "", "crashes on a network in which no layer reads an image"
    yield from _local_workspace(net, layer)


def _opencv(net: Network, layer: Layer, fork: str) -> Iterator[tuple[str, str]]:
    if layer.kind == "shortcut" and (layer.sources[2:] or layer.inputs[1][1:] != layer.shape[1:]):
        yield "from", "adds only two layers of one size"
    flat = any(i >= 0 and net.layers[i].kind == "connected" for i in layer.sources)
    if flat and layer.kind not in ("connected", "dropout", "softmax"):
        yield "", "cannot treat a connected layer's output as an image"
    if layer.kind == "region" and not layer["softmax"]:
        yield "softmax", "leaves class scores raw without softmax=1"
    if layer.kind == "softmax" and layer.shape[1:] != (1, 1):
        yield "", "takes the softmax over channels, where darknet takes it over the whole tensor"


def clean_cfg(net: Network, fork: str) -> str:
    """The network as `fork` must be given it: batch 1, Unix line ends, no comments."""
    c, h, w = net.shape
    size = {"batch": 1, "subdivisions": 1, "channels": c, "height": h, "width": w}
    sections = [cfg.Section("net", {key: str(value) for key, value in size.items()})]
    for layer in net.layers:
        keys = KINDS[layer.kind].keys
        if fork == CV:
            # Its defaults are not darknet's, and its heads would threshold and suppress.
            names = [n for n in keys if fork in keys[n].forks and layer[n] not in (None, "")]
            values = {name: spell(layer[name]) for name in names}
            values |= {"thresh": "0", "nms_threshold": "0"} if layer.is_head else {}
        elif fork == H:
            # It stops at any key that it does not know, and at 1e-5 or +1.
            names = [n for n in layer.section.values if n in keys and fork in keys[n].forks]
            values = {name: spell(layer[name]) for name in names}
        else:
            # The user's own spelling, so that darknet's parser checks ours. `map` names a file.
            values = {k: v.removesuffix(",") for k, v in layer.section.values.items() if k != "map"}
        if values.get("tree"):
            values["tree"] = TREE_FILE
        sections.append(cfg.Section(layer.kind, values))
    return cfg.dump(sections)


def spell(value: object) -> str:
    """A value as every fork's parser reads it."""
    if isinstance(value, tuple | list):
        return ",".join(map(spell, value))
    if isinstance(value, float):
        return np.format_float_positional(np.float32(value), trim="-")
    return str(value)


def loader_note(channels: int) -> str:
    """What each fork's own image loader does for a network that does not take three channels."""
    start = f"Darknet is checked on raw {channels}-channel tensors. Its own image loaders differ: "
    if channels == 1:
        return start + "the original feeds the red channel, and AlexeyAB's and hank-ai's feed grey."
    fate = "the network reads past the image" if channels > 3 else "the last is ignored"
    return start + (
        f"the original and hank-ai's always load three channels, so {fate}; AlexeyAB's loads "
        "up to four. Feed the network through darknet's library instead."
    )
