"""Faults of the builds that people make by default."""

from collections.abc import Iterator, Mapping

from harness.causes import Cause, Difference
from harness.forks.fork import Fork
from harness.formats.layer import Layer
from harness.formats.network import Network

# Beyond this, exp overflows a float32. -Ofast turns swish's 1 / infinity into NaN, and an ELU
# multiplies the infinity by 0.
LARGEST_EXPONENT = 88.7
EXP_SIGNS = {"swish": -1, "elu": 1, "selu": 1}  # of the input, as each activation gives it to exp
# YOLOv5n's lowest input runs from -47 to -107 over photographs, so a few images can miss by 2.3.
_MARGIN = 2.5
# How many outputs gemm.c:forward_maxpool_layer_avx computes at once.
_AVX_OUTPUTS_AT_STRIDE_1 = 8
_AVX_OUTPUTS_AT_STRIDE_2 = 4


def observed_layers(net: Network) -> list[Layer]:
    """Return the layers whose largest exponent `build_faults` needs to know."""
    return [layer for layer in net.layers if layer.options.get("activation") in EXP_SIGNS]


def build_faults(net: Network, fork: Fork, exponents: Mapping[int, float]) -> list[Difference]:
    """Return where the fork's default build miscomputes the network, in the order of layers.

    `exponents` has, by layer, the largest number that its activation was seen to give to exp.
    """
    found = [*_pool_faults(net, fork), *_overflows(net, fork, exponents)]
    return sorted(found, key=lambda difference: difference.layer or 0)


def _pool_faults(net: Network, fork: Fork) -> Iterator[Difference]:
    """Yield each [maxpool] that the fork's default build, with AVX, computes wrongly."""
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
    """Whether the AVX code computes this layer wrongly.

    gemm.c:forward_maxpool_layer_avx takes several outputs at once, where a row is long enough. It
    leaves a column of the window out of all of them if it is padding for the first.
    """
    if layer.kind != "maxpool" or layer["stride_x"] != layer["stride_y"]:
        return False
    padded_on_the_left = layer["padding"] // 2 > 0
    width = layer.shape[2]
    if layer["stride_x"] == 1:
        return bool(padded_on_the_left and width > _AVX_OUTPUTS_AT_STRIDE_1 + (layer["size"] - 1))
    halves = layer["size"] == layer["stride_x"] == 2
    return bool(padded_on_the_left and halves and width > _AVX_OUTPUTS_AT_STRIDE_2)


def _overflows(net: Network, fork: Fork, exponents: Mapping[int, float]) -> Iterator[Difference]:
    """Yield each activation that gives NaN in this fork, or comes within `_MARGIN` of it."""
    for layer in observed_layers(net):
        activation = layer["activation"]
        seen = exponents.get(layer.index, 0.0)
        if seen * _MARGIN < LARGEST_EXPONENT:
            continue
        if activation == "swish" and fork.build.without_fast_math:
            who = f"{fork.title}, built for the CPU with -Ofast as it is by default,"
            fix = f"Build it with {fork.build.without_fast_math}."
        elif activation != "swish" and fork.build.elu_overflows:
            who = fork.title
            fix = "Deploy on another fork, or use a build without this fault."
        else:
            continue
        sign = EXP_SIGNS[activation]
        message = (
            f"{layer.place('activation')}: {who} gives NaN where the input of {activation} is "
            f"{'above' if sign > 0 else 'below'} {sign * LARGEST_EXPONENT:g}. This one reached "
            f"{sign * seen:.0f}"
        )
        message += ", and other images can take it further." if seen < LARGEST_EXPONENT else "."
        yield Difference(Cause.ENGINE, layer.index, message, fix)
