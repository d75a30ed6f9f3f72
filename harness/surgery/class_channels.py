"""Find the layers of a cfg whose channels are the classes, by following them back from the end."""

from collections.abc import Sequence

from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network

ADAPT_THE_MODULE = "Change the PyTorch module with harness.set_classes, and export that."
# Channel n of their output stands for what channel n of each input does.
_ORDER_KEEPING_KINDS = (
    *("avgpool", "maxpool", "local_avgpool", "upsample", "crop", "dropout", "cost"),
    *("activation", "logistic", "batchnorm", "softmax", "l2norm"),
    *("route", "shortcut", "sam", "scale_channels"),
)


def passes_channels_on(layer: Layer) -> bool:
    """Whether its channels are those of its inputs, as in a pool or a depthwise convolution."""
    channels = layer.shape[0]
    if any(shape[0] != channels for shape in layer.inputs):
        return False
    groups = layer.options.get("groups", 1)
    if layer.kind == "convolutional":
        return bool(groups == channels > 1)
    has_more_structure = groups > 1 or "tree_file" in layer.options or "mix" in layer.arrays
    return layer.kind in _ORDER_KEEPING_KINDS and not has_more_structure


def carriers(net: Network, end: Layer) -> list[Layer]:
    """Return `end` and the layers that hand their channels on to it, in the cfg's order.

    Those that do not themselves pass channels on are the ones that make the classes.
    """
    found = {end.index}
    for layer in reversed(net.layers[: end.index + 1]):
        if layer.index in found and passes_channels_on(layer):
            found.update(layer.input_indices)
    return [net.layers[index] for index in sorted(found - {IMAGE})]


def class_layers(net: Network) -> set[int]:
    """Return the indices of the layers whose arrays give the class scores."""
    ends = [net.layers[head.input_indices[0]] for head in net.heads] or [net.output]
    found = {layer.index for end in ends for layer in carriers(net, end) if layer.arrays}
    return found or {layer.index for layer in net.weighted[-1:]}


def require_no_other_reader(
    net: Network, layers: Sequence[Layer], fix: str = ADAPT_THE_MODULE
) -> None:
    """Refuse if anything but these layers reads their channels. It would expect the old ones."""
    changing = {layer.index for layer in layers}
    for layer in layers:
        for reader in net.readers[layer.index]:
            follows = reader.is_head or passes_channels_on(reader)
            reader.require(
                reader.kind == "cost" or (follows and reader.index in changing),
                "",
                f"it reads what would change, so it cannot keep its weights. {fix}",
            )
