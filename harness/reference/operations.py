"""What each kind without a kernel computes, before its activation. Mirrors forward_*_layer.

ONNX files are traced from these. So they assign to no slice, and never read the batch's size.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.formats.layer import Layer
from harness.reference import heads
from harness.reference.sizes import sizes_of

# From network.c:fuse_conv_batchnorm, which normalises the weights of a [shortcut] for `detect`.
_LEAST_RELU_WEIGHT = 0.001
_WEIGHT_SUM_EPS = 1e-4


def _padded(layer: Layer, x: Tensor, value: float) -> Tensor:
    """Pad a pool's input with `value`. An odd row or column goes below and to the right."""
    before = layer["padding"] // 2
    after = layer["padding"] - before
    return F.pad(x, (before, after, before, after), value=value) if after else x


def maxpool(layer: Layer, x: Tensor) -> Tensor:
    """Darknet's padding may be odd, and a window ignores the padded cells."""
    size = layer["size"]
    stride = (layer["stride_y"], layer["stride_x"])
    before = layer["padding"] // 2

    def window_counts(padding: int) -> list[int]:
        sides = zip(sizes_of(x)[1:], stride, strict=True)
        return [(side + padding - size) // step + 1 for side, step in sides]

    # Torch pads both sides alike, without a copy. That serves if no window reaches the odd cell.
    even_padding_serves = window_counts(2 * before) == window_counts(layer["padding"])
    if before <= size // 2 and even_padding_serves:
        return F.max_pool2d(x, size, stride, before)
    return F.max_pool2d(_padded(layer, x, -torch.inf), size, stride)


def local_avgpool(layer: Layer, x: Tensor) -> Tensor:
    """Each window's mean is taken over the image only, without the padding."""
    stride = (layer["stride_y"], layer["stride_x"])

    def pooled(values: Tensor) -> Tensor:
        return F.avg_pool2d(_padded(layer, values, 0), layer["size"], stride)

    ones = x.new_ones(1, 1, *sizes_of(x)[1:])
    return pooled(x) / pooled(ones)


def _group(layer: Layer, x: Tensor) -> Tensor:
    """Return the part of the channels that a route's `groups` and `group_id` select."""
    count = sizes_of(x)[0] // layer["groups"]
    start = count * layer["group_id"]
    return x[:, start : start + count]


def route(layer: Layer, *inputs: Tensor) -> Tensor:
    if layer["groups"] > 1:
        inputs = tuple(_group(layer, x) for x in inputs)
    return inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1)


def shortcut(layer: Layer, x: Tensor, *others: Tensor, mix: Tensor | None = None) -> Tensor:
    """Add `others` to `x`. `mix` holds the layer's own weights, if it has a weights_type."""
    if mix is not None:
        return _weighted_sum(x, others, _normalised_mix(layer, mix))
    alpha = layer["alpha"]
    for other in others:
        if layer["beta"] != 1:
            other = other * layer["beta"]
        if alpha != 1:  # it applies only where something is added
            overlap = _laid_over(x.new_ones(1, *sizes_of(other)), sizes_of(x))
            x = x * (overlap * alpha + (1 - overlap))
        x = _added(x, other)
    return x


def _normalised_mix(layer: Layer, mix: Tensor) -> Tensor:
    """Return the weights as weights_normalization leaves them. There is a row for each input."""
    if layer["weights_normalization"] == "none":
        return mix
    if layer["weights_normalization"] == "relu":
        positive = mix.clamp(min=_LEAST_RELU_WEIGHT)
    else:
        positive = (mix - mix.amax(0)).exp()
    return positive / (_WEIGHT_SUM_EPS + positive.sum(0))


def _weighted_sum(x: Tensor, others: tuple[Tensor, ...], mix: Tensor) -> Tensor:
    gains = mix[:, :, None, None]
    x = x * gains[0]
    for other, gain in zip(others, gains[1:], strict=True):
        shared_channels = min(sizes_of(x)[0], sizes_of(other)[0])
        x = _added(x, other[:, :shared_channels] * gain[:shared_channels])
    return x


def _added(x: Tensor, other: Tensor) -> Tensor:
    """Add a tensor of any shape to `x`, as darknet does."""
    channels, *size = sizes_of(other)
    if (
        channels < sizes_of(x)[0] and tuple(size) == sizes_of(x)[1:]
    ):  # in a form that `export` takes
        return torch.cat([x[:, :channels] + other, x[:, channels:]], 1)
    return x + _laid_over(other, sizes_of(x))


def _laid_over(other: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `other` in `shape`, with zeros wherever darknet adds nothing (blas.c:shortcut_cpu).

    Surplus channels are dropped. A larger map is sampled, and a smaller one is spread out.
    """
    own_shape = sizes_of(other)
    if own_shape == shape:
        return other
    full_channels, full_height, full_width = shape
    channels, height, width = map(min, own_shape, shape)
    step = max(own_shape[2] // full_width, 1)
    spread = max(full_width // own_shape[2], 1)
    other = other[:, :channels, : height * step : step, : width * step : step]
    if spread > 1:  # zeros go between its cells
        gaps = (0, spread - 1, 0, 0, 0, spread - 1)
        other = F.pad(other.reshape(-1, channels * height, 1, width, 1), gaps)
        other = other.reshape(-1, channels, height * spread, width * spread)
        other = other[:, :, :full_height, :full_width]
    channels, height, width = sizes_of(other)
    missing = (0, full_width - width, 0, full_height - height, 0, full_channels - channels)
    return F.pad(other, missing)


def upsample(layer: Layer, x: Tensor) -> Tensor:
    x = F.interpolate(x, scale_factor=layer["stride"])
    return x if layer["scale"] == 1 else x * float(layer["scale"])


def reorg(layer: Layer, x: Tensor) -> Tensor:
    """This is not space-to-depth: blas.c:reorg_cpu reads its input as if it had another shape."""
    channels, height, width = sizes_of(x)
    stride = layer["stride"]
    depth = channels // stride**2
    if layer["extra"]:
        x = F.pad(x.flatten(1), (0, layer["extra"]))
    elif layer["reverse"]:
        x = x.reshape(-1, stride, stride, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(-1, depth, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(-1, *layer.shape)


def reorg3d(layer: Layer, x: Tensor) -> Tensor:
    """This is space-to-depth, with all the channels of one position in a block kept together."""
    channels, height, width = sizes_of(x)
    stride = layer["stride"]
    rows = height // stride
    columns = width // stride
    x = x.reshape(-1, channels, rows, stride, columns, stride).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(-1, channels * stride**2, rows, columns)


def crop(layer: Layer, x: Tensor) -> Tensor:
    """Cut out the middle. Unless noadjust=1, also take 0..1 to -1..1."""
    _, crop_height, crop_width = layer.shape
    _, height, width = sizes_of(x)
    top = (height - crop_height) // 2
    left = (width - crop_width) // 2
    x = x[:, :, top : top + crop_height, left : left + crop_width]
    return x if layer["noadjust"] else 2 * x - 1


def normalization(layer: Layer, x: Tensor) -> Tensor:
    """This is AlexNet's local response normalisation, over a window of `size` channels."""
    size = layer["size"]
    channels = sizes_of(x)[0]
    squares = x * x
    padded = F.pad(squares, (0, 0, 0, 0, (size - 1) // 2, size // 2))
    window = padded[:, :channels]
    for start in range(1, size):
        window = window + padded[:, start : start + channels]
    # Darknet's running sum never adds channel size // 2, but does subtract it later.
    if size // 2 < channels:
        window = window - squares[:, size // 2 : size // 2 + 1]
    return x * (window * float(layer["alpha"]) + float(layer["kappa"])).pow(-layer["beta"])


def softmax(layer: Layer, x: Tensor) -> Tensor:
    flat = x.flatten(1)
    if layer["temperature"] != 1:
        flat = flat / layer["temperature"]
    if tree_groups := layer.options.get("tree_groups"):
        y = torch.cat([group.softmax(1) for group in flat.split(tree_groups, 1)], 1)
    else:
        y = flat.reshape(-1, sizes_of(flat)[0] // layer["groups"]).softmax(1)
    return y.reshape(-1, *sizes_of(x))


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "maxpool": maxpool,
    "local_avgpool": local_avgpool,
    "avgpool": lambda layer, x: x.mean((2, 3), keepdim=True),
    "route": route,
    "shortcut": shortcut,
    **dict.fromkeys(("scale_channels", "sam"), lambda layer, gate, x: gate * x),
    "upsample": upsample,
    "reorg": reorg,
    "reorg3d": reorg3d,
    "crop": crop,
    **dict.fromkeys(("dropout", "activation", "cost", "batchnorm"), lambda layer, x: x),
    "logistic": lambda layer, x: x.sigmoid(),
    "l2norm": lambda layer, x: x / x.norm(dim=1, keepdim=True),
    "normalization": normalization,
    "softmax": softmax,
    "yolo": heads.yolo,
    "Gaussian_yolo": heads.gaussian_yolo,
    "region": heads.region,
    "detection": heads.detection,
}
