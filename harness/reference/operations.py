"""What each kind without a kernel computes, before its activation. Mirrors forward_*_layer.

ONNX files are traced from these. So they assign to no slice, and never read the batch's size.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.formats.layer import Layer


def _sizes(x: Tensor) -> tuple[int, ...]:
    """All but the batch's. As plain numbers, they become constants of a trace."""
    return tuple(int(size) for size in x.shape[1:])


def _padded(layer: Layer, x: Tensor, value: float) -> Tensor:
    before = layer["padding"] // 2
    after = layer["padding"] - before
    return F.pad(x, (before, after, before, after), value=value) if after else x


def maxpool(layer: Layer, x: Tensor) -> Tensor:
    size = layer["size"]
    stride = layer["stride_y"], layer["stride_x"]
    before = layer["padding"] // 2

    def windows(padding: int) -> list[int]:
        sides = zip(_sizes(x)[1:], stride, strict=True)
        return [(side + padding - size) // step + 1 for side, step in sides]

    # Torch pads both sides alike, without a copy. That serves if no window reaches the odd cell.
    if before <= size // 2 and windows(2 * before) == windows(layer["padding"]):
        return F.max_pool2d(x, size, stride, before)
    return F.max_pool2d(_padded(layer, x, -torch.inf), size, stride)


def local_avgpool(layer: Layer, x: Tensor) -> Tensor:
    stride = layer["stride_y"], layer["stride_x"]
    total, cells = (
        F.avg_pool2d(_padded(layer, t, 0), layer["size"], stride)
        for t in (x, x.new_ones(1, 1, *_sizes(x)[1:]))
    )
    return total / cells


def _group(layer: Layer, x: Tensor) -> Tensor:
    count = _sizes(x)[0] // layer["groups"]
    start = count * layer["group_id"]
    return x[:, start : start + count]


def route(layer: Layer, *xs: Tensor) -> Tensor:
    if layer["groups"] > 1:
        xs = tuple(_group(layer, x) for x in xs)
    return xs[0] if len(xs) == 1 else torch.cat(xs, 1)


def shortcut(layer: Layer, x: Tensor, *others: Tensor, mix: Tensor | None = None) -> Tensor:
    gains: list[float | Tensor] = [layer["alpha"], *[layer["beta"]] * len(others)]
    if mix is not None:
        # As network.c:fuse_conv_batchnorm leaves them for `detect`.
        if layer["weights_normalization"] != "none":
            relu = layer["weights_normalization"] == "relu"
            mix = mix.clamp(min=0.001) if relu else (mix - mix.amax(0)).exp()
            mix = mix / (1e-4 + mix.sum(0))
        rows = mix[:, :, None, None]
        x, gains = x * rows[0], [1.0, *rows[1:]]
    for other, gain in zip(others, gains[1:], strict=True):
        if isinstance(gain, Tensor):
            shared = min(_sizes(x)[0], _sizes(other)[0])
            other = other[:, :shared] * gain[:shared]
        elif gain != 1:
            other = other * gain
        if gains[0] != 1:  # alpha applies only where something is added
            overlap = _laid_over(x.new_ones(1, *_sizes(other)), _sizes(x))
            x = x * (overlap * gains[0] + (1 - overlap))
        x = x + _laid_over(other, _sizes(x))
    return x


def _laid_over(other: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Only the overlap is added, and the larger side is sampled (blas.c:shortcut_cpu)."""
    own = _sizes(other)
    if own == shape:
        return other
    c, h, w = map(min, own, shape)
    step = max(own[2] // shape[2], 1)
    spread = max(shape[2] // own[2], 1)
    other = other[:, :c, : h * step : step, : w * step : step]
    if spread > 1:  # zeros go between its cells
        gaps = (0, spread - 1, 0, 0, 0, spread - 1)
        other = F.pad(other.reshape(-1, c * h, 1, w, 1), gaps)
        other = other.reshape(-1, c, h * spread, w * spread)[:, :, : shape[1], : shape[2]]
    channels, height, width = _sizes(other)
    return F.pad(other, (0, shape[2] - width, 0, shape[1] - height, 0, shape[0] - channels))


def upsample(layer: Layer, x: Tensor) -> Tensor:
    x = F.interpolate(x, scale_factor=layer["stride"])
    return x if layer["scale"] == 1 else x * float(layer["scale"])


def reorg(layer: Layer, x: Tensor) -> Tensor:
    """Not space-to-depth: it reads its input as if it had another shape (blas.c:reorg_cpu)."""
    c, h, w = _sizes(x)
    s = layer["stride"]
    if layer["extra"]:
        x = F.pad(x.flatten(1), (0, layer["extra"]))
    elif layer["reverse"]:
        x = x.reshape(-1, s, s, c // s**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(-1, c // s**2, h, s, w, s).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(-1, *layer.shape)


def reorg3d(layer: Layer, x: Tensor) -> Tensor:
    c, h, w = _sizes(x)
    s = layer["stride"]
    x = x.reshape(-1, c, h // s, s, w // s, s).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(-1, c * s * s, h // s, w // s)


def crop(layer: Layer, x: Tensor) -> Tensor:
    _, h, w = layer.shape
    _, height, width = _sizes(x)
    top = (height - h) // 2
    left = (width - w) // 2
    x = x[:, :, top : top + h, left : left + w]
    return x if layer["noadjust"] else 2 * x - 1


def normalization(layer: Layer, x: Tensor) -> Tensor:
    size = layer["size"]
    channels = _sizes(x)[0]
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
        y = flat.reshape(-1, _sizes(flat)[0] // layer["groups"]).softmax(1)
    return y.reshape(-1, *_sizes(x))


def _by_anchor(x: Tensor, count: int) -> Tensor:
    """As [batch, anchor, column, cell]."""
    channels, height, width = _sizes(x)
    return x.reshape(-1, count, channels // count, height * width)


def _joined(columns: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat(columns, 2).reshape(-1, *_sizes(like))


def _scaled(layer: Layer, xy: Tensor) -> Tensor:
    scale = float(layer["scale_x_y"])
    return xy if scale == 1 else xy * scale - (scale - 1) / 2


def yolo(layer: Layer, x: Tensor) -> Tensor:
    raw = _by_anchor(x, len(layer["mask"]))
    y = raw if layer["new_coords"] else raw.sigmoid()
    return _joined([_scaled(layer, y[:, :, :2]), raw[:, :, 2:4], y[:, :, 4:]], x)


def gaussian_yolo(layer: Layer, x: Tensor) -> Tensor:
    """Each of x, y, width and height is followed by its doubt."""
    raw = _by_anchor(x, len(layer["mask"]))
    y = raw.sigmoid()
    centre = [
        _scaled(layer, y[:, :, 0:1]),
        y[:, :, 1:2],
        _scaled(layer, y[:, :, 2:3]),
        y[:, :, 3:4],
    ]
    size = [raw[:, :, 4:5], y[:, :, 5:6], raw[:, :, 6:7], y[:, :, 7:8]]
    return _joined([*centre, *size, y[:, :, 8:]], x)


def region(layer: Layer, x: Tensor) -> Tensor:
    raw = _by_anchor(x, layer["num"])
    classes = raw[:, :, 5:].softmax(2) if layer["softmax"] else raw[:, :, 5:].sigmoid()
    return _joined([raw[:, :, :2].sigmoid(), raw[:, :, 2:4], raw[:, :, 4:5].sigmoid(), classes], x)


def detection(layer: Layer, x: Tensor) -> Tensor:
    x = x.flatten(1)
    count = layer["side"] ** 2 * layer["classes"]
    if layer["softmax"]:
        classes = x[:, :count].reshape(-1, layer["classes"]).softmax(1)
        x = torch.cat([classes.reshape(-1, count), x[:, count:]], 1)
    return x[:, :, None, None]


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
    "yolo": yolo,
    "Gaussian_yolo": gaussian_yolo,
    "region": region,
    "detection": detection,
}
