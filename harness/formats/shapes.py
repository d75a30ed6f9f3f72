"""Each kind's output shape, and its arrays in file order.

Mirrors make_*_layer and parser.c:load_weights_upto. The array order is written here only.

`KINDS` names one of these functions for each kind. It gets a layer whose input shapes are known,
refuses what darknet cannot compute, and returns the output's shape. As darknet's constructors do,
it also completes the layer: it sets `arrays`, and the options whose defaults depend on others.
"""

import math

from harness.formats.head_layout import BOX_ENTRIES, layout_of
from harness.formats.layer import Layer, Shape, dims

NORM = ("gamma", "mean", "variance")  # a batch norm's arrays, but for beta, which is stored first


def _slide(layer: Layer, channels: int, padding: int) -> Shape:
    """Return the output shape of a sliding window. `padding` is the total over both sides."""
    for key in ("stride_x", "stride_y"):
        layer.options[key] = layer.options.get(key) or layer["stride"]
    _, height, width = layer.inputs[0]
    size = layer["size"]
    layer.require(
        min(height, width) + padding >= size,
        "size",
        f"a window of {size} does not fit its {height}×{width} input. Raise width and height in "
        "[net].",
    )
    rows = (height + padding - size) // layer["stride_y"] + 1
    columns = (width + padding - size) // layer["stride_x"] + 1
    return channels, rows, columns


def same(layer: Layer) -> Shape:
    return layer.inputs[0]


def convolutional(layer: Layer) -> Shape:
    """Settle the padding and the dilation as darknet's parser does, and list the arrays."""
    channels = layer.inputs[0][0]
    filters = layer["filters"]
    size = layer["size"]
    groups = layer["groups"]
    layer.require(
        channels % groups == 0 and filters % groups == 0,
        "groups",
        f"expected groups to divide {channels} channels and {filters} filters, found {groups}.",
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
    layer.arrays = dict.fromkeys(vectors, (filters,))
    layer.arrays["kernel"] = (filters, channels // groups, size, size)
    return _slide(layer, filters, 2 * layer["padding"])


def connected(layer: Layer) -> Shape:
    """Unlike a convolution, it stores its batch norm after its kernel."""
    outputs = layer["output"]
    offset = "beta" if layer["batch_normalize"] else "bias"
    layer.arrays = {offset: (outputs,), "kernel": (outputs, math.prod(layer.inputs[0]))}
    if layer["batch_normalize"]:
        layer.arrays |= dict.fromkeys(NORM, (outputs,))
    return outputs, 1, 1


def batchnorm(layer: Layer) -> Shape:
    channels = layer.inputs[0][0]
    layer.arrays = dict.fromkeys(("beta", *NORM), (channels,))
    return layer.inputs[0]


def local(layer: Layer) -> Shape:
    """It is a convolution with its own kernel and bias at every position."""
    size = layer["size"]
    layer.require(
        layer["pad"] == 0 or (layer["pad"] == 1 and size == 3),
        "pad",
        "darknet pads a local layer correctly only with size=3 and pad=1.",
    )
    channels = layer.inputs[0][0]
    shape = _slide(layer, layer["filters"], 2 * layer["pad"])
    filters, height, width = shape
    layer.arrays = {"bias": shape, "kernel": (height * width, filters, channels, size, size)}
    return shape


def pool(layer: Layer) -> Shape:
    """Unlike a convolution's, its `padding` is the total over both sides."""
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
    """It joins the channels of its inputs, or one of `groups` equal parts of each."""
    found = ", ".join(map(dims, layer.inputs))
    groups = layer["groups"]
    channels = [shape[0] for shape in layer.inputs]
    layer.require(
        len({shape[1:] for shape in layer.inputs}) == 1,
        "layers",
        f"expected sources of one height and width, found {found}. "
        "Check the layer numbers, and that width and height in [net] are multiples of 32.",
    )
    layer.require(
        layer["group_id"] < groups and all(count % groups == 0 for count in channels),
        "groups",
        f"cannot take group {layer['group_id']} of {groups} from {found}.",
    )
    _, height, width = layer.inputs[0]
    return sum(channels) // groups, height, width


def shortcut(layer: Layer) -> Shape:
    """It may add a map of another size, if the ratio is the same along both sides."""
    channels, height, width = layer.inputs[0]
    for _, other_height, other_width in layer.inputs[1:]:
        grows_evenly = height // other_height == width // other_width
        shrinks_evenly = other_height // height == other_width // width
        layer.require(
            grows_evenly and shrinks_evenly,
            "from",
            f"cannot add {other_height}×{other_width} to {height}×{width}.",
        )
    if layer["weights_type"] != "none":
        weights_per_input = channels if layer["weights_type"] == "per_channel" else 1
        layer.arrays = {"mix": (len(layer.inputs), weights_per_input)}
    return channels, height, width


def product(layer: Layer) -> Shape:
    """[sam] and [scale_channels] multiply the layer in `from` by the previous one, the gate."""
    gate, gated = layer.inputs
    channels, height, width = gated
    if layer.kind == "sam":
        wanted = gated
    elif layer["scale_wh"]:
        wanted = (1, height, width)
    else:
        wanted = (channels, 1, 1)
    layer.require(gate == wanted, "from", f"expected a gate of {dims(wanted)}, found {dims(gate)}.")
    return gated


def upsample(layer: Layer) -> Shape:
    channels, height, width = layer.inputs[0]
    return channels, height * layer["stride"], width * layer["stride"]


def reorg(layer: Layer) -> Shape:
    """It trades blocks of stride × stride pixels for channels, or the reverse."""
    channels, height, width = layer.inputs[0]
    stride = layer["stride"]
    if layer.options.get("extra"):
        return channels * height * width + layer["extra"], 1, 1
    block = stride * stride
    channels_divide = layer.kind == "reorg3d" or channels % block == 0
    if layer["reverse"]:
        message = f"cannot spread {channels} channels over {stride}×{stride} blocks."
        layer.require(channels_divide, "stride", message)
        return channels // block, height * stride, width * stride
    layer.require(
        channels_divide and height % stride == 0 and width % stride == 0,
        "stride",
        f"stride {stride} does not divide {channels}×{height}×{width}.",
    )
    return channels * block, height // stride, width // stride


def crop(layer: Layer) -> Shape:
    channels, height, width = layer.inputs[0]
    shape = (channels, layer["crop_height"], layer["crop_width"])
    layer.require(
        layer["crop_height"] <= height and layer["crop_width"] <= width,
        "",
        f"cannot crop {dims(shape)} from {height}×{width}.",
    )
    return shape


def softmax(layer: Layer) -> Shape:
    count = math.prod(layer.inputs[0])
    layer.require(count % layer["groups"] == 0, "groups", f"groups must divide {count} values.")
    layer.require(layer["temperature"] > 0, "temperature", "expected a temperature above 0.")
    return layer.inputs[0]


def entries(head: Layer) -> int:
    """Return how many values a head reads for each anchor."""
    return layout_of(head).entry_count(head["classes"])


def anchored(layer: Layer) -> Shape:
    """A head lists `num` anchors, and uses those in `mask`, or all if there is no mask."""
    num = layer["num"]
    mask = layer.options.get("mask") or tuple(range(num))
    layer.options["mask"] = mask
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
    wanted = len(mask) * entries(layer)
    found = layer.inputs[0][0]
    layer.require(
        wanted == found,
        "classes",
        f"{len(mask)} anchors and {layer['classes']} classes need {wanted} channels, found "
        f"{found}. Correct classes, or set filters={wanted} in the convolution before it.",
    )
    return layer.inputs[0]


def detection(layer: Layer) -> Shape:
    """Each of YOLOv1's side × side cells has its classes, and `num` boxes with a confidence."""
    is_usual = layer["coords"] == BOX_ENTRIES and layer["rescore"]
    layer.require(is_usual, "", "expected coords=4, rescore=1.")
    per_cell = (BOX_ENTRIES + 1) * layer["num"] + layer["classes"]
    wanted = layer["side"] ** 2 * per_cell
    found = math.prod(layer.inputs[0])
    layer.require(wanted == found, "classes", f"expected {wanted} inputs, found {found}.")
    return found, 1, 1
