"""The cfg and arrays of a module from `load`, after training or surgery has changed it."""

from torch import Tensor, nn

from harness.formats import cfg
from harness.formats.head_layout import layout_of
from harness.formats.layer import IMAGE, Layer, dims
from harness.formats.network import Network, parse_network
from harness.formats.params import DARKNET_EPS, KERNEL_TENSORS, Params
from harness.reference.module import KEYS, Block, Darknet

USE_EXPORT = "Write it with harness.export, which makes a new cfg."
_BARE_KERNEL_KEYS = {
    name: key for key, name in KERNEL_TENSORS.items()
}  # for a part that is no Block


def kernel_of(part: nn.Module) -> nn.Module | None:
    """Return the convolution or linear layer in one of `Darknet.layers`, or None.

    The part may be a Block, or such a module by itself.
    """
    inner = part.conv if isinstance(part, Block) else part
    return inner if isinstance(inner, nn.Conv2d | nn.Linear) else None


def matching_network(module: Darknet) -> Network:
    """Return the module's cfg with the channels, filters and classes that its tensors have now."""
    net = module.net
    changes = []
    for index, sizes in _current_sizes(module).items():
        layer = net.layers[index]
        changed = {key: size for key, size in sizes.items() if size != layer[key]}
        changes.append((layer.section, changed))
    channels = _input_channels(module)
    if channels != net.shape[0]:
        changes.append((net.section, {"channels": channels}))
    return parse_network(cfg.edit(net.text, changes), net.file)


def _current_sizes(module: Darknet) -> dict[int, dict[str, int]]:
    """Return, by layer, the values that its tensors imply for the cfg's keys."""
    net = module.net
    sizes: dict[int, dict[str, int]] = {}
    for layer, part in zip(net.layers, module.layers, strict=False):
        kernel = kernel_of(part)
        if isinstance(kernel, nn.Linear) and layer.kind == "connected":
            sizes[layer.index] = {"output": kernel.out_features}
        elif isinstance(kernel, nn.Conv2d) and layer.kind == "convolutional":
            sizes[layer.index] = {"filters": kernel.out_channels, "groups": kernel.groups}
    for head in net.heads:
        filters = sizes.get(head.input_indices[0], {}).get("filters")
        if filters and "mask" in head.options:
            classes = layout_of(head).class_count(filters, len(head["mask"]))
            sizes[head.index] = {"classes": classes}
    return sizes


def _input_channels(module: Darknet) -> int:
    """Return the number of channels that the module takes now.

    Layers before the first convolution take any number, so the image's change in proportion to that
    convolution's.
    """
    net = module.net
    first = net.weighted[0] if net.weighted else net.readers[IMAGE][0]
    kernel = kernel_of(module.layers[first.index])
    if not isinstance(kernel, nn.Conv2d):
        return net.shape[0]
    return net.shape[0] * kernel.in_channels // first.inputs[0][0]


def current_params(module: Darknet, net: Network) -> dict[int, Params]:
    """Return the arrays of a module in float32 on the CPU. They share its memory."""
    return {layer.index: _params(layer, module.layers[layer.index]) for layer in net.weighted}


def _params(layer: Layer, part: nn.Module) -> Params:
    """Return the arrays of one of `Darknet.layers`. Refuse any that its section cannot hold."""
    state: dict[str, Tensor] = part.state_dict()
    keys = KEYS if isinstance(part, Block) else _BARE_KERNEL_KEYS
    arrays = {name: state[key].contiguous().numpy() for name, key in keys.items() if key in state}
    for name, shape in layer.arrays.items():
        if name == "bias" and name not in arrays:  # zeros are written
            continue
        found = dims(arrays[name].shape) if name in arrays else "none"
        layer.require(
            found == dims(shape),
            "",
            f"expected a {name} of {dims(shape)} in layers[{layer.index}], found {found}. "
            f"{USE_EXPORT}",
        )
    layer.require(
        ("variance" in arrays) == ("variance" in layer.arrays),
        "",
        f"layers[{layer.index}] has a batch norm, and this section has none. {USE_EXPORT}",
    )
    norm = getattr(part, "bn", None)
    return Params(arrays, getattr(norm, "eps", DARKNET_EPS))
