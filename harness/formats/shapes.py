"""Each kind's output shape and its arrays in file order.

Mirrors make_*_layer and parser.c:load_weights_upto. The array order is written here only.
"""

import math

from harness.formats.layer import Layer, Shape, dims

NORM = ("gamma", "mean", "variance")


def _slide(layer: Layer, channels: int, padding: int) -> Shape:
    """Slide a window. `padding` is the total over both sides."""
    for key in ("stride_x", "stride_y"):
        layer.options[key] = layer.options.get(key) or layer["stride"]
    _, h, w = layer.inputs[0]
    size = layer["size"]
    layer.require(
        min(h, w) + padding >= size,
        "size",
        f"a window of {size} does not fit its {h}×{w} input. Raise width and height in [net].",
    )
    h = (h + padding - size) // layer["stride_y"] + 1
    return channels, h, (w + padding - size) // layer["stride_x"] + 1


def same(layer: Layer) -> Shape:
    return layer.inputs[0]


def convolutional(layer: Layer) -> Shape:
    c, n, size, groups = layer.inputs[0][0], layer["filters"], layer["size"], layer["groups"]
    layer.require(
        c % groups == 0 and n % groups == 0,
        "groups",
        f"expected groups to divide {c} channels and {n} filters, found {groups}.",
    )
    if layer["pad"]:
        layer.options["padding"] = size // 2
    if size == 1:
        layer.options["dilation"] = 1
    layer.require(
        layer["dilation"] == 1 or 2 * layer["padding"] == size - 1,
        "dilation",
        "darknet computes dilation correctly only with an odd size and pad=1.",
    )
    vectors = ("beta", *NORM) if layer["batch_normalize"] else ("bias",)
    layer.arrays = dict.fromkeys(vectors, (n,)) | {"kernel": (n, c // groups, size, size)}
    return _slide(layer, n, 2 * layer["padding"])


def connected(layer: Layer) -> Shape:
    n, normalised = layer["output"], layer["batch_normalize"]
    layer.arrays = {"beta" if normalised else "bias": (n,)}
    layer.arrays["kernel"] = (n, math.prod(layer.inputs[0]))
    layer.arrays |= dict.fromkeys(NORM if normalised else (), (n,))
    return n, 1, 1


def batchnorm(layer: Layer) -> Shape:
    layer.arrays = dict.fromkeys(("beta", *NORM), layer.inputs[0][:1])
    return layer.inputs[0]


def local(layer: Layer) -> Shape:
    size = layer["size"]
    layer.require(
        layer["pad"] == 0 or (layer["pad"], size) == (1, 3),
        "pad",
        "darknet pads a local layer correctly only with size=3 and pad=1.",
    )
    n, h, w = shape = _slide(layer, layer["filters"], 2 * layer["pad"])
    layer.arrays = {"bias": shape, "kernel": (h * w, n, layer.inputs[0][0], size, size)}
    return shape


def pool(layer: Layer) -> Shape:
    layer.options["size"] = layer["size"] or layer["stride"]
    if layer["padding"] is None:
        layer.options["padding"] = layer["size"] - 1
    layer.require(
        layer["padding"] <= 2 * (layer["size"] - 1),
        "padding",
        f"padding={layer['padding']} leaves a window with no pixel in it. Lower it.",
    )
    return _slide(layer, layer.inputs[0][0], layer["padding"])


def avgpool(layer: Layer) -> Shape:
    return layer.inputs[0][0], 1, 1


def route(layer: Layer) -> Shape:
    found, groups = ", ".join(map(dims, layer.inputs)), layer["groups"]
    layer.require(
        len({shape[1:] for shape in layer.inputs}) == 1,
        "layers",
        f"expected sources of one height and width, found {found}. "
        "Check the layer numbers, and that width and height in [net] are multiples of 32.",
    )
    layer.require(
        layer["group_id"] < groups and all(c % groups == 0 for c, _, _ in layer.inputs),
        "groups",
        f"cannot take group {layer['group_id']} of {groups} from {found}.",
    )
    return sum(c for c, _, _ in layer.inputs) // groups, *layer.inputs[0][1:]


def shortcut(layer: Layer) -> Shape:
    c, h, w = layer.inputs[0]
    for _, h2, w2 in layer.inputs[1:]:
        layer.require(
            (h // h2, h2 // h) == (w // w2, w2 // w), "from", f"cannot add {h2}×{w2} to {h}×{w}."
        )
    if layer["weights_type"] != "none":
        per_channel = layer["weights_type"] == "per_channel"
        layer.arrays = {"mix": (len(layer.inputs), c if per_channel else 1)}
    return c, h, w


def product(layer: Layer) -> Shape:
    gate, (c, h, w) = layer.inputs
    wanted = (c, h, w) if layer.kind == "sam" else (1, h, w) if layer["scale_wh"] else (c, 1, 1)
    layer.require(gate == wanted, "from", f"expected a gate of {dims(wanted)}, found {dims(gate)}.")
    return c, h, w


def upsample(layer: Layer) -> Shape:
    c, h, w = layer.inputs[0]
    return c, h * layer["stride"], w * layer["stride"]


def reorg(layer: Layer) -> Shape:
    (c, h, w), s = layer.inputs[0], layer["stride"]
    if layer.options.get("extra"):
        return c * h * w + layer["extra"], 1, 1
    fits = layer.kind == "reorg3d" or c % (s * s) == 0
    if layer["reverse"]:
        layer.require(fits, "stride", f"cannot spread {c} channels over {s}×{s} blocks.")
        return c // (s * s), h * s, w * s
    layer.require(
        fits and h % s == 0 and w % s == 0, "stride", f"stride {s} does not divide {c}×{h}×{w}."
    )
    return c * s * s, h // s, w // s


def crop(layer: Layer) -> Shape:
    c, h, w = layer.inputs[0]
    shape = c, layer["crop_height"], layer["crop_width"]
    layer.require(shape[1] <= h and shape[2] <= w, "", f"cannot crop {dims(shape)} from {h}×{w}.")
    return shape


def softmax(layer: Layer) -> Shape:
    count = math.prod(layer.inputs[0])
    layer.require(count % layer["groups"] == 0, "groups", f"groups must divide {count} values.")
    layer.require(layer["temperature"] > 0, "temperature", "expected a temperature above 0.")
    return layer.inputs[0]


def entries(head: Layer) -> int:
    """How many values a head reads for each anchor."""
    return int(head["classes"]) + (9 if head.kind == "Gaussian_yolo" else 5)


def anchored(layer: Layer) -> Shape:
    num = layer["num"]
    mask = layer.options["mask"] = layer.options.get("mask") or tuple(range(num))
    layer.require(min(mask) >= 0 and max(mask) < num, "mask", f"expected a mask below num={num}.")
    given = len(layer["anchors"])
    layer.require(
        given % 2 == 0 and given >= 2 * (max(mask) + 1),
        "anchors",
        f"expected {2 * num} numbers in anchors for num={num}, found {given}. "
        "Write a width and a height for each anchor.",
    )
    # Anchors past num, and places past the last anchor, take no part in inference.
    layer.options["anchors"] = layer["anchors"][: 2 * num]
    layer.options["num"] = len(layer["anchors"]) // 2
    wanted, found = len(mask) * entries(layer), layer.inputs[0][0]
    layer.require(
        wanted == found,
        "classes",
        f"{len(mask)} anchors and {layer['classes']} classes need {wanted} channels, found "
        f"{found}. Correct classes, or set filters={wanted} in the convolution before it.",
    )
    return layer.inputs[0]


def detection(layer: Layer) -> Shape:
    layer.require(layer["coords"] == 4 and layer["rescore"], "", "expected coords=4, rescore=1.")
    wanted = layer["side"] ** 2 * (5 * layer["num"] + layer["classes"])
    found = math.prod(layer.inputs[0])
    layer.require(wanted == found, "classes", f"expected {wanted} inputs, found {found}.")
    return found, 1, 1
