"""Faults of the builds that people make by default."""

from collections.abc import Iterator, Mapping

from harness.causes import Cause, Difference
from harness.forks.fork import Fork
from harness.formats.layer import Layer
from harness.formats.network import Network

# exp(-x) overflows a float32 below this, and -Ofast turns 1 / infinity into NaN.
SWISH_NAN_BELOW = -88.7
# YOLOv5n's lowest input runs from -47 to -107 over photographs, so a few images can miss by 2.3.
_SWISH_MARGIN = 2.5


def observed_layers(net: Network) -> list[Layer]:
    """The layers whose activation's lowest input `build_faults` wants to know."""
    return [layer for layer in net.layers if layer.options.get("activation") == "swish"]


def build_faults(net: Network, fork: Fork, lowest: Mapping[int, float]) -> list[Difference]:
    """`lowest` has the lowest input that each swish was seen to get, by layer."""
    found = [*_pool_faults(net, fork), *_swish_faults(net, fork, lowest)]
    return sorted(found, key=lambda difference: difference.layer or 0)


def _pool_faults(net: Network, fork: Fork) -> Iterator[Difference]:
    if not fork.build.without_avx:
        return
    for layer in filter(_avx_misses_the_left_edge, net.layers):
        message = (
            f"{layer.place()}: {fork.title}, built for the CPU with AVX as CMake does by default, "
            f"computes this pool wrongly at the left edge of a map {layer.shape[2]} wide."
        )
        fix = f"Build it with {fork.build.without_avx}."
        yield Difference(Cause.ENGINE, layer.index, message, fix)


def _avx_misses_the_left_edge(layer: Layer) -> bool:
    """gemm.c:forward_maxpool_layer_avx takes several outputs at once, where a row is long enough.

    It leaves a column of the window out of all of them if it is padding for the first.
    """
    if layer.kind != "maxpool" or layer["stride_x"] != layer["stride_y"]:
        return False
    padded_on_the_left = layer["padding"] // 2 > 0
    width = layer.shape[2]
    if layer["stride_x"] == 1:
        return bool(padded_on_the_left and width > 8 + (layer["size"] - 1))
    return bool(padded_on_the_left and layer["size"] == layer["stride_x"] == 2 and width > 4)


def _swish_faults(net: Network, fork: Fork, lowest: Mapping[int, float]) -> Iterator[Difference]:
    if not fork.build.without_fast_math:
        return
    for layer in observed_layers(net):
        seen = lowest.get(layer.index, 0.0)
        if seen * _SWISH_MARGIN > SWISH_NAN_BELOW:
            continue
        message = (
            f"{layer.place('activation')}: {fork.title}, built for the CPU with -Ofast as it is by "
            f"default, gives NaN for a swish input below {SWISH_NAN_BELOW:g}. This one reached "
            f"{seen:.0f}"
        )
        message += ", and other images can take it further." if seen > SWISH_NAN_BELOW else "."
        fix = f"Build it with {fork.build.without_fast_math}."
        yield Difference(Cause.ENGINE, layer.index, message, fix)
