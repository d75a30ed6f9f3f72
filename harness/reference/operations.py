"""What each kind without a kernel computes, before its activation. Mirrors forward_*_layer."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.formats.layer import Layer


def _padded(layer: Layer, x: Tensor, value: float) -> Tensor:
    before = layer["padding"] // 2
    after = layer["padding"] - before
    return F.pad(x, (before, after, before, after), value=value) if after else x


def maxpool(layer: Layer, x: Tensor) -> Tensor:
    stride = layer["stride_y"], layer["stride_x"]
    return F.max_pool2d(_padded(layer, x, -torch.inf), layer["size"], stride)


def local_avgpool(layer: Layer, x: Tensor) -> Tensor:
    stride = layer["stride_y"], layer["stride_x"]
    total, cells = (
        F.avg_pool2d(_padded(layer, t, 0), layer["size"], stride)
        for t in (x, torch.ones_like(x[:1, :1]))
    )
    return total / cells


def route(layer: Layer, *xs: Tensor) -> Tensor:
    if layer["groups"] > 1:
        xs = tuple(x.chunk(layer["groups"], 1)[layer["group_id"]] for x in xs)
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
        c, h, w = (min(a, b) for a, b in zip(x.shape[1:], other.shape[1:], strict=True))
        if isinstance(gain, Tensor):
            other, gain = other[:, :c] * gain[:c], 1.0
        if other.shape == x.shape and gain == gains[0] == 1:
            x = x + other
            continue
        if other.shape[2:] == x.shape[2:] and gain == gains[0] == 1:  # in a form that exports
            overlap = x[:, :c] + other[:, :c]
            x = torch.cat([overlap, x[:, c:]], 1) if c < x.shape[1] else overlap
            continue
        # Only the overlap is added, and the larger side is sampled (blas.c:shortcut_cpu).
        step, spread = max(other.shape[3] // x.shape[3], 1), max(x.shape[3] // other.shape[3], 1)
        cells = (slice(None), slice(c), slice(0, h * spread, spread), slice(0, w * spread, spread))
        summed = x.clone()
        summed[cells] = gains[0] * x[cells] + gain * other[:, :c, ::step, ::step][..., :h, :w]
        x = summed
    return x


def upsample(layer: Layer, x: Tensor) -> Tensor:
    x = F.interpolate(x, scale_factor=layer["stride"])
    return x if layer["scale"] == 1 else x * float(layer["scale"])


def reorg(layer: Layer, x: Tensor) -> Tensor:
    """Not space-to-depth: it reads its input as if it had another shape (blas.c:reorg_cpu)."""
    (n, c, h, w), s = x.shape, layer["stride"]
    if layer["extra"]:
        x = F.pad(x.flatten(1), (0, layer["extra"]))
    elif layer["reverse"]:
        x = x.reshape(n, s, s, c // s**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // s**2, h, s, w, s).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(n, *layer.shape)


def reorg3d(layer: Layer, x: Tensor) -> Tensor:
    (n, c, h, w), s = x.shape, layer["stride"]
    x = x.reshape(n, c, h // s, s, w // s, s).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(n, c * s * s, h // s, w // s)


def crop(layer: Layer, x: Tensor) -> Tensor:
    _, h, w = layer.shape
    x = x.narrow(2, (x.shape[2] - h) // 2, h).narrow(3, (x.shape[3] - w) // 2, w)
    return x if layer["noadjust"] else 2 * x - 1


def normalization(layer: Layer, x: Tensor) -> Tensor:
    size, squares = layer["size"], x * x
    window = F.pad(squares, (0, 0, 0, 0, (size - 1) // 2, size // 2)).unfold(1, size, 1).sum(-1)
    # Darknet's running sum never adds channel size // 2, but does subtract it later.
    window = window - squares[:, size // 2 : size // 2 + 1].sum(1, keepdim=True)
    return x * (window * float(layer["alpha"]) + float(layer["kappa"])).pow(-layer["beta"])


def softmax(layer: Layer, x: Tensor) -> Tensor:
    flat = x.flatten(1) / layer["temperature"]
    groups = flat.split(layer.options.get("tree_groups") or flat.shape[1] // layer["groups"], 1)
    return torch.cat([group.softmax(1) for group in groups], 1).reshape(x.shape)


def _scaled(layer: Layer, xy: Tensor) -> Tensor:
    scale = float(layer["scale_x_y"])
    return xy * scale - (scale - 1) / 2


def yolo(layer: Layer, x: Tensor) -> Tensor:
    raw = x.unflatten(1, (len(layer["mask"]), -1))
    y = raw if layer["new_coords"] else raw.sigmoid()
    return torch.cat([_scaled(layer, y[:, :, :2]), raw[:, :, 2:4], y[:, :, 4:]], 2).flatten(1, 2)


def gaussian_yolo(layer: Layer, x: Tensor) -> Tensor:
    raw = x.unflatten(1, (len(layer["mask"]), -1))
    y = raw.sigmoid().clone()
    y[:, :, [0, 2]], y[:, :, [4, 6]] = _scaled(layer, y[:, :, [0, 2]]), raw[:, :, [4, 6]]
    return torch.flatten(y, 1, 2)


def region(layer: Layer, x: Tensor) -> Tensor:
    raw = x.unflatten(1, (layer["num"], -1))
    classes = raw[:, :, 5:].softmax(2) if layer["softmax"] else raw[:, :, 5:].sigmoid()
    parts = [raw[:, :, :2].sigmoid(), raw[:, :, 2:4], raw[:, :, 4:5].sigmoid(), classes]
    return torch.cat(parts, 2).flatten(1, 2)


def detection(layer: Layer, x: Tensor) -> Tensor:
    x, count = x.flatten(1), layer["side"] ** 2 * layer["classes"]
    if layer["softmax"]:
        classes = x[:, :count].unflatten(1, (-1, layer["classes"])).softmax(2)
        x = torch.cat([classes.flatten(1), x[:, count:]], 1)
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
