"""Hold a pickled model's modules against the layers of a cfg."""

import itertools
from collections.abc import Iterator
from typing import Any

from harness.causes import Cause, Difference
from harness.formats.kinds import ACTIVATIONS
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.sources.added_layers import as_the_model_pools, is_raised
from harness.sources.records.layer_habits import (
    EXPORT,
    can_be_negative,
    pools_alike,
    squashes_for_head,
)
from harness.sources.records.pickled import (
    class_name,
    following,
    module_prefix,
    pair,
    parent,
    settings,
)
from harness.sources.records.pickled_activations import (
    activation_name,
    certain_activation,
    is_gate,
    possible_activations,
)
from harness.sources.source import Source

Modules = dict[str, Any]
_CLASSES = {
    "maxpool": ("MaxPool2d",),
    "upsample": ("Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"),
}
_NEAREST = ("nearest", "nearest-exact")  # the same at a whole factor


def output_paths(source: Source) -> dict[int, str]:
    """By layer, the pickled module whose output is activated: its batch norm, or its kernel."""
    modules = source.checkpoint.modules if source.checkpoint else {}
    prefix = module_prefix(source)
    paths = {
        index: prefix + parent(params.keys.get("variance", params.key))
        for index, params in source.params.items()
        if params.keys and "activation" in source.net.layers[index].options
    }
    return {index: path for index, path in paths.items() if path in modules}


def cfg_activation(net: Network, layer: Layer) -> str:
    """What the cfg applies to a layer's output, short of decoding boxes."""
    readers = net.readers[layer.index]
    if squashes_for_head(net, layer):
        return "linear"
    kinds = [reader.kind for reader in readers]
    if is_raised(net, layer) or (layer["activation"] == "linear" and kinds == ["activation"]):
        layer = readers[0]
    return "leaky" if layer["activation"] == "revleaky" else layer["activation"]


def confirmed_activations(source: Source, modules: Modules) -> set[int]:
    """The layers whose activation the pickled model shows to be the cfg's."""
    net = source.net
    return {
        index
        for index, path in output_paths(source).items()
        if certain_activation(modules, path) == cfg_activation(net, net.layers[index])
    }


def layer_differences(source: Source, modules: Modules) -> Iterator[Difference]:
    net = source.net
    paths = output_paths(source)
    has_pads = any("Pad" in class_name(module) for module in modules.values())
    for index, path in paths.items():
        layer = net.layers[index]
        yield from activation_difference(net, layer, modules, path)
        kernel = modules.get(parent(source.params[index].key))
        if layer.kind == "convolutional" and class_name(kernel) == "Conv2d":
            yield from _convolution(net, layer, settings(kernel), has_pads)
    for kind in _CLASSES:
        layers = [as_the_model_pools(net, layer) for layer in net.layers if layer.kind == kind]
        tied = [found for layer in layers for found in _tied(net, layer, modules, paths)]
        yield from tied or _untied(net, layers, modules)


def _differs(cause: Cause, layer: Layer, key: str, ours: str, theirs: str, fix: str) -> Difference:
    message = f"{layer.place(key)}: the cfg has {ours}, and the pickled model {theirs}."
    return Difference(cause, layer.index, message, fix)


def _set(layer: Layer, key: str, value: object) -> str:
    return f"Set {key}={value} at line {layer.line(key)}."


def activation_difference(
    net: Network, layer: Layer, modules: Modules, path: str
) -> Iterator[Difference]:
    ours = cfg_activation(net, layer)
    if certain := certain_activation(modules, path):
        theirs = [certain]
    elif ours == "linear" or is_gate(ours):
        return
    else:
        theirs = possible_activations(modules, path)
    is_decoding = squashes_for_head(net, layer) and theirs == ["logistic"]
    if theirs and ours not in theirs and not is_decoding:
        fix = _set(layer, "activation", theirs[0]) if theirs[0] in ACTIVATIONS else EXPORT
        written = f"activation={layer['activation']}"
        yield _differs(Cause.ACTIVATION, layer, "activation", written, " or ".join(theirs), fix)


def _convolution(
    net: Network, layer: Layer, state: dict[Any, Any], has_pads: bool
) -> Iterator[Difference]:
    """`has_pads` says that the model may pad with a module of its own."""
    step = _subsampling(net, layer)
    stride = step * layer["stride_y"], step * layer["stride_x"]
    yield from _window(Cause.STRIDE, layer, "stride", stride, state.get("stride"))
    if layer["size"] > 1:
        dilation = layer["dilation"], layer["dilation"]
        yield from _window(Cause.OPERATION, layer, "dilation", dilation, state.get("dilation"))
    yield from _window(
        Cause.OPERATION, layer, "groups", (layer["groups"],) * 2, state.get("groups")
    )

    dilations = pair(state.get("dilation")) or (1, 1)
    padding = state.get("padding")
    if isinstance(padding, str):
        padding = dilations[0] * (layer["size"] - 1) / 2 if padding == "same" else 0
    padding = pair(padding)
    if not padding or (has_pads and not any(padding)):
        return
    steps = padding[0] / (dilations[0] or 1)  # darknet counts padding in steps of the dilation
    mode = state.get("padding_mode")
    if any(padding) and isinstance(mode, str) and mode != "zeros":
        yield _differs(Cause.PADDING, layer, "pad", "padding with zeros", f"{mode} padding", EXPORT)
    elif padding[0] != padding[1] or steps != layer["padding"]:
        is_plain = padding[0] == padding[1] and float(steps).is_integer()
        fix = f"Write padding={steps:g}, and no pad, in the section at line {layer.line()}."
        ours = f"a padding of {layer['padding'] * layer['dilation']}"
        theirs = _spelled(padding)
        yield _differs(Cause.PADDING, layer, "pad", ours, theirs, fix if is_plain else EXPORT)


def _subsampling(net: Network, layer: Layer) -> int:
    """`export` moves the stride of a 1×1 kernel into a pool of size 1 before it."""
    before = None if layer.sources[0] == IMAGE else net.layers[layer.sources[0]]
    return before["stride"] if before and before.kind == "maxpool" and before["size"] == 1 else 1


def _spelled(values: tuple[float, float]) -> str:
    return f"{values[0]:g}" if values[0] == values[1] else f"{values[0]:g} by {values[1]:g}"


def _window(
    cause: Cause, layer: Layer, key: str, ours: tuple[float, float], setting: object
) -> Iterator[Difference]:
    theirs = pair(setting)
    if theirs and theirs != ours:
        fix = _set(layer, key, _spelled(theirs)) if theirs[0] == theirs[1] else EXPORT
        yield _differs(cause, layer, key, f"{key}={_spelled(ours)}", _spelled(theirs), fix)


def _tied(
    net: Network, layer: Layer, modules: Modules, paths: dict[int, str]
) -> Iterator[Difference]:
    """A pool or an upsampling that follows its convolution in a Sequential."""
    feeder = layer.sources[0]
    if feeder not in paths or len(net.readers[feeder]) > 1 or layer.options.get("size") == 1:
        return
    after = itertools.dropwhile(activation_name, following(modules, paths[feeder]))
    module = next(after, None)
    if layer.kind == "maxpool" and class_name(module) == "ZeroPad2d":
        if class_name(next(after, None)) == "MaxPool2d" and can_be_negative(net, feeder):
            ours = "padding that is ignored"
            yield _differs(Cause.POOL_PADDING, layer, "", ours, "padding with zeros", EXPORT)
    elif layer.kind == "maxpool" and class_name(module) == "AvgPool2d":
        yield _differs(Cause.OPERATION, layer, "", "[maxpool]", "an average", EXPORT)
    elif class_name(module) in _CLASSES[layer.kind]:
        yield from _resampling(layer, module)


def _untied(net: Network, layers: list[Layer], modules: Modules) -> Iterator[Difference]:
    """Wherever a pool or an upsampling is used, some layer of the cfg has to be like it."""
    if not layers:
        return
    kind = layers[0].kind
    found = {id(m): m for m in modules.values() if class_name(m) in _CLASSES[kind]}
    has_spare_modules = len(found) > len(layers)
    # Small pools in a row equal a large one, and a padding module changes a pool's own padding.
    indices = {layer.index for layer in layers}
    is_rewritten = any(layer.sources[0] in indices for layer in layers)
    has_pads = any("Pad" in class_name(module) for module in modules.values())
    if has_spare_modules:
        return
    if kind == "maxpool" and is_rewritten:
        yield from _chained_pools(net, layers, list(found.values()))
        return

    def compare(layer: Layer, module: object) -> list[Difference]:
        differences = _resampling(layer, module)
        return [d for d in differences if not (has_pads and d.cause == Cause.POOL_PADDING)]

    unmatched = [layer for layer in layers if all(compare(layer, m) for m in found.values())]
    for module in found.values():
        if all(compare(layer, module) for layer in layers):
            yield from min((compare(layer, module) for layer in unmatched or layers), key=len)


def _chained_pools(net: Network, pools: list[Layer], modules: list[Any]) -> Iterator[Difference]:
    """As in SPPF. The smallest window whose result is used has to be the model's smallest."""
    windows: dict[int, int] = {}
    for pool in pools:
        if pool["stride"] == 1 < pool["size"]:
            windows[pool.index] = windows.get(pool.sources[0], 1) + pool["size"] - 1
    used = [i for i in windows if any(x.kind != "maxpool" for x in net.readers[i])]
    states = [settings(module) for module in modules]
    sizes = [pair(own.get("kernel_size")) for own in states if pair(own.get("stride")) == (1, 1)]
    if used and any(sizes):
        first = min(used, key=windows.__getitem__)
        ours, theirs = (windows[first], windows[first]), min(filter(None, sizes))
        yield from _window(Cause.POOL_SIZE, net.layers[first], "size", ours, theirs)


def _resampling(layer: Layer, module: object) -> Iterator[Difference]:
    state = settings(module)
    if layer.kind == "upsample":
        mode = state.get("mode")
        if isinstance(mode, str) and mode not in _NEAREST:
            yield _differs(Cause.OPERATION, layer, "", "nearest upsampling", mode, EXPORT)
        stride = layer["stride"], layer["stride"]
        yield from _window(Cause.STRIDE, layer, "stride", stride, state.get("scale_factor"))
        return
    size = layer["size"], layer["size"]
    stride = layer["stride_y"], layer["stride_x"]
    found = [
        *_window(Cause.POOL_SIZE, layer, "size", size, state.get("kernel_size")),
        *_window(Cause.STRIDE, layer, "stride", stride, state.get("stride")),
    ]
    yield from found or _pool_padding(layer, state)


def _pool_padding(layer: Layer, state: dict[Any, Any]) -> Iterator[Difference]:
    padding = pair(state.get("padding"))
    if not padding or padding[0] != padding[1]:
        return
    each_side = int(padding[0])
    # Under ceil_mode the number of windows is not compared, only where they start.
    rounds_up = state.get("ceil_mode") is True
    if not (layer["padding"] // 2 == each_side if rounds_up else pools_alike(layer, each_side)):
        total = 2 * each_side + int(rounds_up)
        ours = f"padding={layer['padding']} in all"
        fix = _set(layer, "padding", total)
        yield _differs(Cause.POOL_PADDING, layer, "padding", ours, str(total), fix)
