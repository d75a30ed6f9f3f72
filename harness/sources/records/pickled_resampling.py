"""Compare a pickled model's pools and upsamplings with the cfg's.

They have no tensors, so no key says which module is which layer.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from harness.causes import Cause, Difference
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.added_layers import with_own_padding
from harness.sources.records.layer_habits import (
    USE_EXPORT,
    can_be_negative,
    pools_alike,
)
from harness.sources.records.pickled import (
    Modules,
    class_name,
    following,
    has_padding_modules,
    height_and_width,
    settings,
)
from harness.sources.records.pickled_activations import (
    activation_name,
)
from harness.sources.records.pickled_wording import (
    layer_difference,
    set_option,
    setting_difference,
)

_CLASSES = {
    "maxpool": ("MaxPool2d",),
    "upsample": ("Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"),
}
_NEAREST = ("nearest", "nearest-exact")  # the same at a whole factor


def resampling_differences(
    net: Network, modules: Modules, paths: dict[int, str]
) -> Iterator[Difference]:
    """Compare by position where a Sequential shows it, and with all modules if that finds nothing.

    `paths` is as `output_paths` returns it.
    """
    for kind in _CLASSES:
        layers = [with_own_padding(net, layer) for layer in net.layers if layer.kind == kind]
        by_position: list[Difference] = []
        for layer in layers:
            by_position += _compare_with_next_module(net, layer, modules, paths)
        yield from by_position or _compare_with_any_module(net, layers, modules)


def _compare_with_next_module(
    net: Network, layer: Layer, modules: Modules, paths: dict[int, str]
) -> Iterator[Difference]:
    """Compare a pool or an upsampling with the module after its convolution in a Sequential."""
    feeder = layer.input_indices[0]
    if feeder not in paths or len(net.readers[feeder]) > 1 or layer.options.get("size") == 1:
        return
    after = itertools.dropwhile(activation_name, following(modules, paths[feeder]))
    module = next(after, None)
    if layer.kind == "maxpool" and class_name(module) == "ZeroPad2d":
        if class_name(next(after, None)) == "MaxPool2d" and can_be_negative(net, feeder):
            ours = "padding that is ignored"
            yield layer_difference(
                Cause.POOL_PADDING, layer, "", ours, "padding with zeros", USE_EXPORT
            )
    elif layer.kind == "maxpool" and class_name(module) == "AvgPool2d":
        yield layer_difference(Cause.OPERATION, layer, "", "[maxpool]", "an average", USE_EXPORT)
    elif class_name(module) in _CLASSES[layer.kind]:
        yield from _compare(layer, module)


def _compare_with_any_module(
    net: Network, layers: list[Layer], modules: Modules
) -> Iterator[Difference]:
    """Yield a difference for each module that none of these layers, all of one kind, is like.

    This needs no knowledge of where `forward` calls the module.
    """
    if not layers:
        return
    kind = layers[0].kind
    by_identity = {id(module): module for module in modules.values()}
    candidates = [module for module in by_identity.values() if class_name(module) in _CLASSES[kind]]
    if len(candidates) > len(layers):  # so some may never be called
        return
    indices = {layer.index for layer in layers}
    is_chained = any(layer.input_indices[0] in indices for layer in layers)
    if kind == "maxpool" and is_chained:
        yield from _compare_chained_pools(net, layers, candidates)
        return
    may_pad_apart = has_padding_modules(modules)

    def compare(layer: Layer, module: object) -> list[Difference]:
        differences = list(_compare(layer, module))
        if may_pad_apart:
            return [found for found in differences if found.cause != Cause.POOL_PADDING]
        return differences

    unmatched = [layer for layer in layers if all(compare(layer, module) for module in candidates)]
    for module in candidates:
        if all(compare(layer, module) for layer in layers):
            # The layer with the fewest differences is likeliest to be the one that is meant.
            yield from min((compare(layer, module) for layer in unmatched or layers), key=len)


def _compare_chained_pools(
    net: Network, pools: list[Layer], modules: list[Any]
) -> Iterator[Difference]:
    """Compare the smallest window whose result is used with the model's smallest pool.

    Small pools in a row equal a large one, as in SPPF, so single layers cannot be compared.
    """
    windows: dict[int, int] = {}  # by pool, the side of what it and those before it cover
    for pool in pools:
        if pool["stride"] == 1 and pool["size"] > 1:
            windows[pool.index] = windows.get(pool.input_indices[0], 1) + pool["size"] - 1
    used = [
        index for index in windows if any(reader.kind != "maxpool" for reader in net.readers[index])
    ]
    sizes = []
    for state in map(settings, modules):
        size = height_and_width(state.get("kernel_size"))
        if size and height_and_width(state.get("stride")) == (1, 1):
            sizes.append(size)
    if used and sizes:
        smallest = min(used, key=windows.__getitem__)
        ours = windows[smallest], windows[smallest]
        yield from setting_difference(
            Cause.POOL_SIZE, net.layers[smallest], "size", ours, min(sizes)
        )


def _compare(layer: Layer, module: object) -> Iterator[Difference]:
    """Compare one pool or upsampling with one module of its kind."""
    state = settings(module)
    if layer.kind == "upsample":
        mode = state.get("mode")
        if isinstance(mode, str) and mode not in _NEAREST:
            yield layer_difference(
                Cause.OPERATION, layer, "", "nearest upsampling", mode, USE_EXPORT
            )
        stride = layer["stride"], layer["stride"]
        yield from setting_difference(
            Cause.STRIDE, layer, "stride", stride, state.get("scale_factor")
        )
        return
    size = layer["size"], layer["size"]
    stride = layer["stride_y"], layer["stride_x"]
    found = [
        *setting_difference(Cause.POOL_SIZE, layer, "size", size, state.get("kernel_size")),
        *setting_difference(Cause.STRIDE, layer, "stride", stride, state.get("stride")),
    ]
    yield from found or _compare_pool_padding(layer, state)


def _compare_pool_padding(layer: Layer, state: dict[Any, Any]) -> Iterator[Difference]:
    """Yield a difference if a pickled pool pads otherwise than the cfg's layer."""
    padding = height_and_width(state.get("padding"))
    if not padding or padding[0] != padding[1]:
        return
    each_side = int(padding[0])
    # Under ceil_mode the number of windows is not compared, only where they start.
    rounds_up = state.get("ceil_mode") is True
    starts_alike = layer["padding"] // 2 == each_side
    agrees = starts_alike if rounds_up else pools_alike(layer, each_side)
    if not agrees:
        total = 2 * each_side + int(rounds_up)
        ours = f"padding={layer['padding']} in all"
        fix = set_option(layer, "padding", total)
        yield layer_difference(Cause.POOL_PADDING, layer, "padding", ours, str(total), fix)
