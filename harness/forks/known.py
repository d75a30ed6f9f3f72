"""The four forks."""

import math
from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.forks import command_lines
from harness.forks.dialects import darknet, hank, opencv
from harness.forks.fork import Build, Fork, NamesReader
from harness.formats.kinds import CV, A, H, P
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import OPENCV_EPS

_JSON_FLOOR = 0.005  # network.c:detection_to_json leaves out lower scores


def _original(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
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


def _newer(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
    if layer.kind == "shortcut":
        if any(shape[1:] != layer.shape[1:] for shape in layer.inputs):
            yield "from", "cannot add layers of different sizes"
        source = net.layers[layer.sources[1]]
        if source.inputs[0] == layer.shape and source.shape[0] < layer.shape[0]:
            yield "from", "reads past the end of the narrower layer"
    if layer.kind == "region" and not layer["softmax"]:
        yield "softmax", "leaves class scores raw without softmax=1"
    if layer is net.layers[-1] and all(
        x.kind == "connected" or min(x.inputs[0][1:]) == 1 for x in net.layers
    ):
        yield "", "crashes on a network in which no layer reads an image"
    yield from _local_workspace(net, layer)


def _opencv(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
    if layer.kind == "shortcut" and (layer.sources[2:] or layer.inputs[1][1:] != layer.shape[1:]):
        yield "from", "adds only two layers of one size"
    flat = any(i >= 0 and net.layers[i].kind == "connected" for i in layer.sources)
    if flat and layer.kind not in ("connected", "dropout", "softmax", "cost"):
        yield "", "cannot treat a connected layer's output as an image"
    if layer.kind == "region" and not layer["softmax"]:
        yield "softmax", "leaves class scores raw without softmax=1"
    if layer.kind == "softmax" and layer.shape[1:] != (1, 1):
        yield "", "takes the softmax over channels, where darknet takes it over the whole tensor"
    if any(i >= 0 and net.layers[i].is_head for i in layer.sources) and layer.kind != "cost":
        yield "", "cannot treat a head's output, which it has decoded, as an image"
    if layer.kind == "route" and layer["groups"] > 1 and len(layer.sources) > 1:
        yield "groups", "takes a group only from a single layer"
    if layer.kind == "crop" and not layer["noadjust"]:
        yield "noadjust", "crops only with noadjust=1"
    if layer.kind in ("crop", "connected") and _opencv_lost_the_size(net, layer):
        yield "", "loses track of the map's size at the route or scale_channels before this layer"
    if layer.kind == "connected":
        yield from _opencv_connected(net, layer)
    if _takes_opencvs_depthwise_path(layer) and min(layer.inputs[0][1:]) == 1:
        yield "", "miscomputes a depthwise 3×3 kernel on a map of one row or column"


def _takes_opencvs_depthwise_path(layer: Layer) -> bool:
    if layer.kind != "convolutional" or (layer["size"], layer["padding"]) != (3, 1):
        return False
    return bool(1 < layer["groups"] == layer.shape[0] == layer.inputs[0][0] and layer["stride"] < 3)


def _opencv_lost_the_size(net: Network, layer: Layer) -> bool:
    """Its reader carries the size from each section to the next, whatever a layer really reads."""
    for earlier in reversed(net.layers[1 : layer.index]):
        if earlier.kind in ("avgpool", "connected"):
            return False
        jumps = earlier.shape[1:] != net.layers[earlier.index - 1].shape[1:]
        if earlier.kind in ("route", "scale_channels") and jumps:
            return True
    return False


def _opencv_connected(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
    if layer["batch_normalize"]:
        yield "batch_normalize", "reads this layer's batch norm in a convolution's order"
    if layer.index == 0:
        return
    _, height, width = layer.inputs[0]
    if height == 1 < width:
        yield "", "miscounts the inputs from a map that is one row high"
    if height > 1 and any(x.kind == "route" for x in net.readers[layer.sources[0]]):
        yield "", "miscounts the channels of this layer's input when a route reads it too"


def _alexeyab(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
    if layer.kind == "shortcut" and layer.arrays and layer["weights_normalization"] == "none":
        yield "weights_type", "needs weights_normalization with weights_type"
    yield from _newer(net, layer)


def _hank(net: Network, layer: Layer) -> Iterator[tuple[str, str]]:
    if layer is net.layers[-1] and layer.is_head and (net.shape[1] % 32 or net.shape[2] % 32):
        yield "", "needs a width and height that are multiples of 32"
    yield from _newer(net, layer)


def _strided_pointwise(net: Network) -> Iterator[Difference]:
    for layer in net.layers:
        if layer.kind == "convolutional" and layer["size"] == 1 and layer["stride"] > 1:
            message = (
                f"{layer.place('stride')}: {ORIGINAL.title} ignores the stride of a 1×1 kernel."
            )
            fix = (
                f"Put a [maxpool] with size=1, stride={layer['stride']} before it and set its own "
                "stride to 1, as `export` does. The weights stay the same."
            )
            yield Difference(Cause.STRIDED_1X1, layer.index, message, fix)


ORIGINAL: Fork = Fork(
    P,
    "the original darknet",
    _original,
    (_strided_pointwise,),
    cpu_adds_eps_after_root=True,
    always_letterboxes=True,
    reads_huge_versions=True,
    command_line=command_lines.original,
    pointwise_overwrites_gradient=True,
    stops_without_glyphs=True,
    trains_square_classifiers=True,
    dialect=darknet.ORIGINAL,
    names_reader=NamesReader(keeps_cr=True, draws_glyphs=True),
)
ALEXEYAB = Fork(
    A,
    "AlexeyAB's darknet",
    _alexeyab,
    has_nms_kind=True,
    lowest_printed_score=_JSON_FLOOR,
    crops_for_classifiers=True,
    command_line=command_lines.alexeyab,
    cpu_trains_by_kind=True,
    dialect=darknet.ALEXEYAB,
    names_reader=NamesReader(draws_glyphs=True),
    build=Build(
        without_avx="`make AVX=0`", without_fast_math="`make OPTS=-O3`", elu_overflows=True
    ),
    writes_json=True,
    permutes_region=True,
)
HANK = Fork(
    H,
    "hank-ai's darknet",
    _hank,
    reads_partial_weights=False,
    command_line=command_lines.hank,
    cpu_trains_by_kind=True,
    has_nms_kind=True,
    lowest_printed_score=_JSON_FLOOR,
    dialect=hank.DIALECT,
    names_reader=NamesReader(counts_lines=True),
    build=Build(
        without_avx="`cmake -DENABLE_SSE_AND_AVX=OFF`",
        without_fast_math="`cmake -DCMAKE_BUILD_TYPE=RelWithDebInfo`",
        elu_overflows=True,
    ),
    writes_json=True,
    permutes_region=True,
)
OPENCV = Fork(
    CV,
    "OpenCV 4",
    _opencv,
    norm_eps=OPENCV_EPS,
    leaves_fit_to_caller=True,
    aligns_corners=False,
    suppresses=False,
    region_overlap=0.4,
    dialect=opencv.DIALECT,
    names_reader=NamesReader(keeps_bom=False),  # its caller reads them, by line
    score_floors={"yolo": 0.2, "region": 0.001},
    activates_by_kind=False,
    unfolds_pointwise=True,
)
FORKS = {fork.name: fork for fork in (ORIGINAL, ALEXEYAB, HANK, OPENCV)}
