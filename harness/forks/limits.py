"""What each fork cannot compute, beyond what the table of layer kinds says.

The function named for a fork is its `Fork.limits`. It looks at one layer, and yields the key at
fault (or "" for the whole layer) and the end of a sentence that starts with the fork's title.
"""

import math
from collections.abc import Iterable, Iterator

from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network

Problems = Iterator[tuple[str, str]]
_HANK_SIZE_STEP = 32  # its parser refuses a detector whose sides are not multiples of this
# These count their input's values, and hand on its width, height and channels without using them.
_HAND_ON_SHAPE = ("route", "dropout", "activation", "logistic")
_NEED_NO_SHAPE = (*_HAND_ON_SHAPE, "connected", "softmax", "cost", "detection")
_JOINS = ("route", "shortcut", "sam")
_KEEP_VECTORS = (*_JOINS, "scale_channels", "dropout", "softmax")


def original(net: Network, layer: Layer) -> Problems:
    if layer.kind == "shortcut" and len(layer.input_indices) > 2:
        yield "from", "adds only the first layer in from"
    if layer is net.layers[-1] and net.heads and not layer.is_head:
        yield "", "takes the class count from the last layer, which is not a head"
    yield from _shape_after_softmax(net, layer, layer.input_indices)
    yield from _local_workspace(net, layer)


def alexeyab(net: Network, layer: Layer) -> Problems:
    if layer.kind == "shortcut" and layer.arrays and layer["weights_normalization"] == "none":
        yield "weights_type", "needs weights_normalization with weights_type"
    yield from _shape_after_softmax(net, layer, layer.input_indices)
    yield from _newer_darknets(net, layer)


def hank(net: Network, layer: Layer) -> Problems:
    _, height, width = net.shape
    has_odd_size = height % _HANK_SIZE_STEP or width % _HANK_SIZE_STEP
    if layer is net.layers[-1] and layer.is_head and has_odd_size:
        yield "", f"needs a width and height that are multiples of {_HANK_SIZE_STEP}"
    # Its default build has no assertions, so only the input that gives the output's shape counts.
    yield from _shape_after_softmax(net, layer, [_shaping_input(layer)])
    yield from _newer_darknets(net, layer)


def opencv(net: Network, layer: Layer) -> Problems:
    """Yield what OpenCV's reader cannot compute of this layer, each with the key at fault."""
    input_layers = [net.layers[index] for index in layer.input_indices if index != IMAGE]
    if layer.kind == "shortcut" and (len(layer.inputs) > 2 or _adds_other_sizes(layer)):
        yield "from", "adds only two layers of one size"
    reads_vector = any(earlier.kind == "connected" for earlier in input_layers)
    if reads_vector and layer.kind not in ("connected", "dropout", "softmax", "cost"):
        yield "", "cannot treat a connected layer's output as an image"
    elif _opencv_misuses_a_vector(net, layer):
        yield "", "cannot treat what a [softmax] or [dropout] makes of a vector as an image"
    yield from _region_without_softmax(layer)
    if layer.kind == "softmax" and layer.shape[1:] != (1, 1):
        yield "", "takes the softmax over channels, where darknet takes it over the whole tensor"
    if any(earlier.is_head for earlier in input_layers) and layer.kind != "cost":
        yield "", "cannot treat a head's output, which it has decoded, as an image"
    if layer.kind == "route" and layer["groups"] > 1 and len(layer.input_indices) > 1:
        yield "groups", "takes a group only from a single layer"
    if layer.kind == "crop" and not layer["noadjust"]:
        yield "noadjust", "crops only with noadjust=1"
    if layer.kind in ("crop", "connected") and _opencv_lost_the_size(net, layer):
        yield "", "loses track of the map's size at the route or scale_channels before this layer"
    if layer.kind == "connected":
        yield from _opencv_connected(net, layer)
    if _takes_opencvs_depthwise_path(layer) and _reads_one_row_or_column(layer):
        yield "", "miscomputes a depthwise 3×3 kernel on a map of one row or column"


def _newer_darknets(net: Network, layer: Layer) -> Problems:
    """Yield the limits that hank-ai's darknet has inherited from AlexeyAB's."""
    if layer.kind == "shortcut":
        if _adds_other_sizes(layer):
            yield "from", "cannot add layers of different sizes"
        added = net.layers[layer.input_indices[1]]
        if added.inputs[0] == layer.shape and added.shape[0] < layer.shape[0]:
            yield "from", "reads past the end of the narrower layer"
    yield from _region_without_softmax(layer)
    if layer is net.layers[-1] and not any(map(_reads_an_image, net.layers)):
        yield "", "crashes on a network in which no layer reads an image"
    yield from _local_workspace(net, layer)


def _shape_after_softmax(net: Network, layer: Layer, indices: Iterable[int]) -> Problems:
    """softmax_layer.c:make_softmax_layer leaves the output's width, height and channels at 0."""
    if layer.kind in _NEED_NO_SHAPE:
        return
    todo = set(indices) - {IMAGE}
    while todo:
        earlier = net.layers[max(todo)]  # the latest first, so that none is visited twice
        todo.remove(earlier.index)
        if earlier.kind == "softmax":
            yield "", f"gives the output of {earlier} no shape, and this layer needs one"
            return
        if earlier.kind in _HAND_ON_SHAPE:
            todo |= set(earlier.input_indices) - {IMAGE}


def _shaping_input(layer: Layer) -> int:
    """Return the index of the input that the output's shape follows. A gate does not count."""
    return layer.input_indices[-1 if layer.kind in ("sam", "scale_channels") else 0]


def _opencv_misuses_a_vector(net: Network, layer: Layer) -> bool:
    """Whether it joins a vector with an image, or reads a vector where it needs an image."""
    are_vectors = {_is_opencv_vector(net, index) for index in layer.input_indices}
    if layer.kind in _JOINS:
        return len(are_vectors) > 1
    return any(are_vectors) and layer.kind not in (*_KEEP_VECTORS, "connected", "cost")


def _is_opencv_vector(net: Network, index: int) -> bool:
    """Whether OpenCV holds this output without a height and width, as a connected layer's."""
    while index != IMAGE and net.layers[index].kind in _KEEP_VECTORS:
        index = _shaping_input(net.layers[index])
    return index != IMAGE and net.layers[index].kind == "connected"


def _adds_other_sizes(shortcut: Layer) -> bool:
    return any(shape[1:] != shortcut.shape[1:] for shape in shortcut.inputs)


def _reads_one_row_or_column(layer: Layer) -> bool:
    _, height, width = layer.inputs[0]
    return height == 1 or width == 1


def _reads_an_image(layer: Layer) -> bool:
    return layer.kind != "connected" and not _reads_one_row_or_column(layer)


def _region_without_softmax(layer: Layer) -> Problems:
    if layer.kind == "region" and not layer["softmax"]:
        yield "softmax", "leaves class scores raw without softmax=1"


def _local_workspace(net: Network, layer: Layer) -> Problems:
    """A [local] layer unfolds its input into a workspace that is sized for the convolutions."""
    if layer.kind != "local":
        return
    convolutions = [other for other in net.weighted if other.kind == "convolutional"]
    workspace = max(map(_unfolded_size, convolutions), default=0)
    if workspace < _unfolded_size(layer):
        yield "", "overruns its workspace unless some convolution needs a larger one"


def _unfolded_size(layer: Layer) -> int:
    positions = math.prod(layer.shape[1:])
    window = math.prod(layer.arrays["kernel"][-3:])
    return positions * window


def _takes_opencvs_depthwise_path(layer: Layer) -> bool:
    """Whether OpenCV runs it with its special code for padded depthwise 3×3 kernels."""
    if layer.kind != "convolutional":
        return False
    is_depthwise = 1 < layer["groups"] == layer.shape[0] == layer.inputs[0][0]
    is_padded_3x3 = layer["size"] == 3 and layer["padding"] == 1
    return bool(is_depthwise and is_padded_3x3 and layer["stride"] <= 2)


def _opencv_lost_the_size(net: Network, layer: Layer) -> bool:
    """Whether OpenCV's reader has a wrong height and width when it gets to this layer.

    It carries the size from each section to the next, whatever a layer really reads.
    """
    for earlier in reversed(net.layers[1 : layer.index]):
        if earlier.kind in ("avgpool", "connected"):  # these set the size anew
            return False
        changes_size = earlier.shape[1:] != net.layers[earlier.index - 1].shape[1:]
        if earlier.kind in ("route", "scale_channels") and changes_size:
            return True
    return False


def _opencv_connected(net: Network, layer: Layer) -> Problems:
    """Yield the ways in which OpenCV's reader gets a [connected] layer wrong."""
    if layer["batch_normalize"]:
        yield "batch_normalize", "reads this layer's batch norm in a convolution's order"
    if layer.index == 0:
        return
    _, height, width = layer.inputs[0]
    if height == 1 and width > 1:
        yield "", "miscounts the inputs from a map that is one row high"
    readers = net.readers[layer.input_indices[0]]
    if height > 1 and any(reader.kind == "route" for reader in readers):
        yield "", "miscounts the channels of this layer's input when a route reads it too"
