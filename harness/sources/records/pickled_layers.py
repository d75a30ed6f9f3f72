"""Compare a pickled model's modules with the layers of a cfg."""

from collections.abc import Iterator
from typing import Any

from harness.causes import Cause, Difference
from harness.formats.kinds import ACTIVATIONS
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.sources.added_layers import starts_floored_swish
from harness.sources.records.layer_habits import (
    USE_EXPORT,
    squashes_for_head,
)
from harness.sources.records.pickled import (
    Modules,
    class_name,
    has_padding_modules,
    height_and_width,
    module_prefix,
    parent,
    settings,
)
from harness.sources.records.pickled_activations import (
    certain_activation,
    is_gate,
    possible_activations,
)
from harness.sources.records.pickled_resampling import resampling_differences
from harness.sources.records.pickled_wording import (
    as_text,
    layer_difference,
    set_option,
    setting_difference,
)
from harness.sources.source import Source


def output_paths(source: Source) -> dict[int, str]:
    """Return by layer the path of the pickled module whose output is activated.

    That is the layer's batch norm if it has one, and otherwise its kernel.
    """
    modules = source.checkpoint.modules if source.checkpoint else {}
    prefix = module_prefix(source)
    paths = {
        index: prefix + parent(params.keys.get("variance", params.key))
        for index, params in source.params.items()
        if params.keys and "activation" in source.net.layers[index].options
    }
    return {index: path for index, path in paths.items() if path in modules}


def cfg_activation(net: Network, layer: Layer) -> str:
    """Return the activation that the cfg applies to a layer's output, short of decoding boxes."""
    if squashes_for_head(net, layer):
        return "linear"
    readers = net.readers[layer.index]
    reader_kinds = [reader.kind for reader in readers]
    is_activated_apart = layer["activation"] == "linear" and reader_kinds == ["activation"]
    if starts_floored_swish(net, layer) or is_activated_apart:
        layer = readers[0]
    return "leaky" if layer["activation"] == "revleaky" else layer["activation"]


def confirmed_activations(source: Source, modules: Modules) -> set[int]:
    """Return the layers whose activation the pickled model shows to be the cfg's."""
    net = source.net
    return {
        index
        for index, path in output_paths(source).items()
        if certain_activation(modules, path) == cfg_activation(net, net.layers[index])
    }


def layer_differences(source: Source, modules: Modules) -> Iterator[Difference]:
    """Yield where the cfg's activations, convolutions or resampling are not the pickled model's."""
    net = source.net
    paths = output_paths(source)
    may_pad_apart = has_padding_modules(modules)
    for index, path in paths.items():
        layer = net.layers[index]
        yield from activation_difference(net, layer, modules, path)
        convolution = modules.get(parent(source.params[index].key))
        if layer.kind == "convolutional" and class_name(convolution) == "Conv2d":
            yield from _convolution_differences(net, layer, settings(convolution))
            yield from _padding_difference(layer, settings(convolution), may_pad_apart)
    yield from resampling_differences(net, modules, paths)


def activation_difference(
    net: Network, layer: Layer, modules: Modules, path: str
) -> Iterator[Difference]:
    """Yield a difference if the module at `path` cannot have the cfg's activation."""
    ours = cfg_activation(net, layer)
    if certain := certain_activation(modules, path):
        theirs = [certain]
    elif ours == "linear" or is_gate(ours):  # the block's main activation does not rule these out
        return
    else:
        theirs = possible_activations(modules, path)
    is_decoding = squashes_for_head(net, layer) and theirs == ["logistic"]
    if theirs and ours not in theirs and not is_decoding:
        fix = set_option(layer, "activation", theirs[0]) if theirs[0] in ACTIVATIONS else USE_EXPORT
        written = f"activation={layer['activation']}"
        yield layer_difference(
            Cause.ACTIVATION, layer, "activation", written, " or ".join(theirs), fix
        )


def _convolution_differences(
    net: Network, layer: Layer, state: dict[Any, Any]
) -> Iterator[Difference]:
    """Compare the stride, the dilation and the groups with the settings of a Conv2d."""
    step = _subsampling(net, layer)
    stride = step * layer["stride_y"], step * layer["stride_x"]
    yield from setting_difference(Cause.STRIDE, layer, "stride", stride, state.get("stride"))
    if layer["size"] > 1:
        dilation = layer["dilation"], layer["dilation"]
        yield from setting_difference(
            Cause.OPERATION, layer, "dilation", dilation, state.get("dilation")
        )
    groups = layer["groups"], layer["groups"]
    yield from setting_difference(Cause.OPERATION, layer, "groups", groups, state.get("groups"))


def _padding_difference(
    layer: Layer, state: dict[Any, Any], may_pad_apart: bool
) -> Iterator[Difference]:
    """Compare the padding with a Conv2d's. With `may_pad_apart`, one of 0 is no evidence."""
    dilation, _ = height_and_width(state.get("dilation")) or (1, 1)
    setting = state.get("padding")
    if isinstance(setting, str):
        setting = dilation * (layer["size"] - 1) / 2 if setting == "same" else 0
    padding = height_and_width(setting)
    if not padding or (may_pad_apart and not any(padding)):
        return
    mode = state.get("padding_mode")
    if any(padding) and isinstance(mode, str) and mode != "zeros":
        ours = "padding with zeros"
        yield layer_difference(Cause.PADDING, layer, "pad", ours, f"{mode} padding", USE_EXPORT)
        return
    steps = padding[0] / (dilation or 1)  # darknet counts padding in steps of the dilation
    is_square = padding[0] == padding[1]
    if is_square and steps == layer["padding"]:
        return
    fix = USE_EXPORT
    if is_square and float(steps).is_integer():
        fix = f"Write padding={steps:g}, and no pad, in the section at line {layer.line()}."
    ours = f"a padding of {layer['padding'] * layer['dilation']}"
    yield layer_difference(Cause.PADDING, layer, "pad", ours, as_text(padding), fix)


def _subsampling(net: Network, layer: Layer) -> int:
    """Return the stride of a pool of size 1 before this layer, or 1 if there is none.

    `export` moves the stride of a 1×1 kernel into such a pool.
    """
    if layer.input_indices[0] == IMAGE:
        return 1
    before = net.layers[layer.input_indices[0]]
    return before["stride"] if before.kind == "maxpool" and before["size"] == 1 else 1
