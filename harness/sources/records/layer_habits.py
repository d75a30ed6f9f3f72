"""Find where a code base computes a layer otherwise than the cfg says."""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.sources.records.code_bases import CfgReader, CodeBase, Padding, has_pattern
from harness.sources.source import Source

USE_EXPORT = "Use `export --model`, which writes a cfg that computes what your model does."
_NEVER_NEGATIVE = ("relu", "relu6", "logistic")
_IDLE_KINDS = ("dropout", "cost")  # skipping these changes nothing
# Keys that none of the code bases applies. 1 is the neutral value of each.
_IGNORED_KEYS = {
    "convolutional": ("dilation",),
    "upsample": ("scale",),
    "shortcut": ("alpha", "beta"),
}


def layer_habits(source: Source, base: CodeBase, who: str) -> Iterator[Difference]:
    """Yield where the code base's layers are not the cfg's. Messages name it as `who`."""
    net = source.net
    for layer in net.layers:
        params = source.params.get(layer.index)
        if params and (params.lift or not params.keys):  # a layer that we added or split
            continue
        if base.reader:
            yield from _reader_habits(net, layer, base.reader, who)
        elif params and "activation" in layer.options and not feeds_head(net, layer):
            activation = _fixed_activation(base, params.key) or layer["activation"]
            yield from _other_activation(layer, activation, who)


def _fixed_activation(base: CodeBase, key: str) -> str | None:
    """Return the activation that the code base gives the kernel with this key, if it is known."""
    for pattern, activation in base.activations.items():
        if has_pattern(key, pattern):
            return activation
    return None


def feeds_head(net: Network, layer: Layer) -> bool:
    return any(reader.is_head for reader in net.readers[layer.index])


def squashes_for_head(net: Network, layer: Layer) -> bool:
    """Whether the layer's logistic belongs to the decoding of boxes, as under new_coords=1."""
    new_coords = any(reader.options.get("new_coords") for reader in net.readers[layer.index])
    return new_coords and layer.options.get("activation") == "logistic"


def can_be_negative(net: Network, index: int) -> bool:
    """Whether a layer's output can be negative. Only then does a maxpool notice added zeros."""
    while index != IMAGE and net.layers[index].kind in ("maxpool", "dropout"):
        index = net.layers[index].input_indices[0]
    return index != IMAGE and net.layers[index].options.get("activation") not in _NEVER_NEGATIVE


def pools_alike(layer: Layer, padding: int) -> bool:
    """Whether the layer has the windows of a pool that is padded by this much on each side."""
    _, height, width = layer.inputs[0]
    cells = tuple(
        (length + 2 * padding - layer["size"]) // layer[stride] + 1
        for length, stride in ((height, "stride_y"), (width, "stride_x"))
    )
    return layer["padding"] // 2 == padding and cells == layer.shape[1:]


def _reader_habits(net: Network, layer: Layer, reader: CfgReader, who: str) -> Iterator[Difference]:
    """Yield where a code base that reads a cfg builds this layer otherwise than darknet does."""
    is_computed = layer.kind in reader.kinds or layer.kind == "convolutional"
    if not is_computed:
        if not (layer.arrays or layer.is_head or layer.kind in _IDLE_KINDS):
            message = f"{layer.place()}: {who} skips this layer, or computes it in another way."
            yield Difference(Cause.OPERATION, layer.index, message, USE_EXPORT)
        return
    if "activation" in layer.options and not squashes_for_head(net, layer):
        known = {"convolutional": reader.activations, "shortcut": reader.shortcut_activations}
        if layer["activation"] not in known.get(layer.kind, ()):
            yield from _other_activation(layer, "linear", who)
    yield from _ignored_keys(layer, who)
    if layer.kind == "convolutional":
        yield from _convolution_padding(layer, reader.padding, who)
    elif layer.kind == "maxpool":
        yield from _pool_padding(net, layer, reader, who)
    elif layer.kind == "route" and layer["groups"] > 1:
        yield from _route_groups(layer, reader, who)
    elif layer.kind == "shortcut" and layer.arrays:
        message = f"{layer.place('weights_type')}: {who} takes the sigmoid of these weights."
        yield Difference(Cause.OPERATION, layer.index, message, USE_EXPORT)


def _other_activation(layer: Layer, activation: str, who: str) -> Iterator[Difference]:
    if layer["activation"] != activation:
        message = (
            f"{layer.place('activation')}: the cfg has activation={layer['activation']}, and "
            f"{who} makes this layer {activation}."
        )
        fix = f"Set activation={activation} at line {layer.line('activation')}."
        yield Difference(Cause.ACTIVATION, layer.index, message, fix)


def _ignored_keys(layer: Layer, who: str) -> Iterator[Difference]:
    """Yield the options that change the layer in darknet, and that the code base does not read."""
    for key in _IGNORED_KEYS.get(layer.kind, ()):
        if layer[key] != 1:
            yield _ignored_key(Cause.OPERATION, layer, key, who)
    if "stride_x" in layer.options and "stride" in layer.section.values:
        for key in ("stride_x", "stride_y"):
            if layer[key] != layer["stride"]:
                yield _ignored_key(Cause.STRIDE, layer, key, who)


def _ignored_key(cause: Cause, layer: Layer, key: str, who: str) -> Difference:
    message = f"{layer.place(key)}: {who} ignores {key}={layer[key]:g}."
    return Difference(cause, layer.index, message, f"Remove line {layer.line(key)}.")


def _convolution_padding(layer: Layer, rule: Padding, who: str) -> Iterator[Difference]:
    """Yield a difference if the code base's rule pads this convolution otherwise."""
    centred = (layer["size"] - 1) // 2
    if rule is Padding.CENTRED or (rule is Padding.CENTRED_IF_PAD and layer["pad"]):
        padding = centred
    elif "pad" in layer.section.values and not layer["pad"]:
        padding = 0
    else:  # without `pad` these code bases cannot load a cfg, so the user wrote this one for us
        return
    if padding != layer["padding"]:
        message = (
            f"{layer.place('pad')}: the cfg pads by {layer['padding']}, and {who} by {padding}."
        )
        fix = f"Write padding={padding}, and no pad, in the section at line {layer.line()}."
        yield Difference(Cause.PADDING, layer.index, message, fix)


def _pool_padding(net: Network, layer: Layer, reader: CfgReader, who: str) -> Iterator[Difference]:
    """Yield a difference if the code base pads this pool by another amount, or with zeros."""
    size = layer["size"]
    has_default_padding = layer["padding"] == size - 1
    if reader.centres_pools and (size, layer["stride"]) == (2, 1):
        if can_be_negative(net, layer.input_indices[0]) or not has_default_padding:
            message = (
                f"{layer.place()}: {who} pads this pool with zeros, which win over negative values "
                "in the last row and column. Darknet ignores its padding."
            )
            yield Difference(Cause.POOL_PADDING, layer.index, message, USE_EXPORT)
        return
    if reader.centres_pools or size == layer["stride"]:
        each_side = (size - 1) // 2 if reader.centres_pools else 0
        total = 2 * each_side
        agrees = pools_alike(layer, each_side)
    else:
        total = size - 1
        agrees = has_default_padding
    if not agrees:
        message = (
            f"{layer.place('padding')}: the cfg pads this pool by {layer['padding']} in all, and "
            f"{who} by {total}."
        )
        fix = f"Set padding={total} at line {layer.line('padding')}."
        yield Difference(Cause.POOL_PADDING, layer.index, message, fix)


def _route_groups(layer: Layer, reader: CfgReader, who: str) -> Iterator[Difference]:
    """Yield a difference if the code base takes other channels from this route with groups."""
    if reader.takes_first_group and layer["group_id"]:
        message = f"{layer.place('group_id')}: {who} can take only the first half of the channels."
        fix = f"Set group_id=0 at line {layer.line('group_id')}."
        yield Difference(Cause.OPERATION, layer.index, message, fix)
    elif reader.splits_after_joining and len(layer.input_indices) > 1:
        message = (
            f"{layer.place('groups')}: {who} takes a group of the joined channels, and darknet a "
            "group of each source."
        )
        yield Difference(Cause.OPERATION, layer.index, message, USE_EXPORT)
