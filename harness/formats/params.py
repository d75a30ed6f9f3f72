"""A layer's tensors as PyTorch means them, and the arrays that darknet must be given for them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from harness.formats.layer import Layer

Arrays = dict[str, np.ndarray]
DARKNET_EPS = 1e-5  # every darknet but the original on the CPU, which divides by sqrt(var) + 1e-6
OPENCV_EPS = 1e-6
# From this variance on, what any fork adds to it or to its root is below float32's rounding.
EXACT_VARIANCE = 4096.0
_SCALED_VARIANCE = EXACT_VARIANCE - 1  # the least that `_portable` writes by default
MIDDLE_EPS = 6e-6  # near a variance of 1, the forks' formulas add from 1e-6 to 1e-5 to it
_ORIGINAL_CPU_EPS = 1e-6  # blas.c:normalize_cpu in the original adds this after the root
_TOKEN_EPS = 5e-13  # stands in for 0, since PyTorch needs an epsilon above that
# Our name for each tensor of PyTorch's modules, in their order.
KERNEL_TENSORS = {"weight": "kernel", "bias": "bias"}
NORM_TENSORS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "mean",
    "running_var": "variance",
}


@dataclass
class Params:
    """One layer's arrays: any of kernel, bias, gamma, beta, mean, variance and mix.

    A bias is added before the batch norm. `mix` holds the weights of a weighted [shortcut].
    """

    arrays: Arrays
    eps: float = DARKNET_EPS
    keys: dict[str, str] = field(default_factory=dict)  # each array's name in the checkpoint
    lift: float = 0.0  # what we added to the checkpoint's last offset, for a floor under a swish
    least_variance: float = EXACT_VARIANCE  # that a file gets. It is lower in one for training

    @property
    def key(self) -> str:
        """The checkpoint's key that stands for the layer in messages, or ""."""
        return self.keys.get("kernel") or next(iter(self.keys.values()), "")

    @property
    def normalised(self) -> bool:
        return "variance" in self.arrays

    @property
    def has_computed_kernel(self) -> bool:
        """Whether the kernel is no tensor of the checkpoint, as after weight standardisation."""
        return "kernel" in self.arrays and "kernel" not in self.keys

    def lifted(self, amount: float) -> "Params":
        """Return the same layer, with `amount` added to every output."""
        name = "beta" if self.normalised else "bias"
        zeros = np.zeros(len(self.arrays.get("kernel", ())), np.float32)
        offset = self.arrays.get(name, zeros)
        return replace(self, arrays=self.arrays | {name: offset + amount}, lift=self.lift + amount)

    def fused(self) -> "Params":
        """Return the same function with the batch norm folded into the kernel and bias."""
        gain, offset = (values.astype(np.float32) for values in self.affine())
        kernel = self.arrays["kernel"] * per_filter(gain, self.arrays["kernel"])
        return Params({"kernel": kernel, "bias": offset}, self.eps, self.keys)

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the gain and offset that each filter applies to its kernel's output."""
        arrays = self.arrays
        if not self.normalised:
            filters = len(arrays["kernel"])
            bias = arrays.get("bias", np.zeros(filters))
            return np.ones(filters), bias.astype(np.float64)
        gain = arrays["gamma"] / np.sqrt(arrays["variance"].astype(np.float64) + self.eps)
        centred_bias = arrays.get("bias", 0) - arrays["mean"].astype(np.float64)
        return gain, arrays["beta"] + centred_bias * gain


def per_filter(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Reshape one value for each filter so that it broadcasts against the kernel."""
    return values.reshape(-1, *[1] * (kernel.ndim - 1))


def stored(layer: Layer, params: Params, verbatim: bool = False) -> Arrays:
    """Return the layer's arrays as a .weights file holds them, in its order.

    Unless `verbatim`, filters with a batch norm are scaled as in `_portable`.
    """
    arrays = params.arrays
    if "variance" in layer.arrays:
        params = _with_norm_and_no_bias(layer, params)
        arrays = params.arrays
        if not verbatim:
            arrays = arrays | _portable(arrays, params.eps, params.least_variance)
    elif "bias" in layer.arrays and "bias" not in arrays:
        arrays = arrays | {"bias": np.zeros(layer.arrays["bias"], np.float32)}
    return {
        name: np.ascontiguousarray(arrays[name], "<f4").reshape(shape)
        for name, shape in layer.arrays.items()
    }


def _with_norm_and_no_bias(layer: Layer, params: Params) -> Params:
    """Return the same function in the form of a section that has batch_normalize=1."""
    arrays = dict(params.arrays)
    if params.normalised:
        if "bias" in arrays:
            arrays["mean"] = arrays["mean"] - arrays.pop("bias")
        return replace(params, arrays=arrays)
    # It is fused already, so it gets a batch norm that only shifts.
    zeros = np.zeros(layer.arrays["variance"], np.float32)
    ones = np.ones_like(zeros)
    arrays |= {"gamma": ones, "mean": zeros, "variance": ones - DARKNET_EPS}
    arrays["beta"] = arrays.pop("bias", zeros)
    return replace(params, arrays=arrays, eps=DARKNET_EPS)


def _portable(arrays: Arrays, eps: float, least_variance: float) -> Arrays:
    """Make the batch norm compute PyTorch's function under every fork's formula.

    They differ only for small variances. So scale each filter by a power of two, which is exact,
    until its variance is at least `least_variance`. Gamma and beta stay as they are.
    """
    variance = arrays["variance"].astype(np.float64) + eps
    if "kernel" not in arrays:
        return {"variance": variance - DARKNET_EPS}
    doublings = np.ceil(np.log2(least_variance / variance) / 2).clip(0)
    scale = np.exp2(doublings)
    kernel = arrays["kernel"] * per_filter(scale.astype(np.float32), arrays["kernel"])
    return {
        "kernel": kernel,
        "mean": arrays["mean"] * scale,
        "variance": variance * scale**2 - MIDDLE_EPS,
    }


def is_scaled_up(params: Params) -> bool:
    """Whether these are a file's arrays as `_portable` makes them by default."""
    if not params.normalised or "kernel" not in params.arrays:
        return False
    return bool(params.arrays["variance"].min() >= _SCALED_VARIANCE)


def scaled_back(params: Params) -> Params:
    """Undo `_portable`, for training: a kernel that is k times larger moves k² times less.

    The file does not hold the old scale. So each filter gets a norm near 1, as new ones have.
    """
    if not is_scaled_up(params):
        return params
    arrays = params.arrays
    variance = arrays["variance"].astype(np.float64) + params.eps
    norms = np.linalg.norm(arrays["kernel"].reshape(len(variance), -1), axis=1)
    halvings = np.round(np.log2(norms.clip(1)))
    most_halvings = np.floor(np.log2(variance / (2 * params.eps)) / 2)  # it must stay above eps
    scale = np.exp2(-np.minimum(halvings, most_halvings)).astype(np.float32)
    return rescaled(params, scale)


def rescaled(params: Params, scale: np.ndarray) -> Params:
    """Return the same function, with each filter scaled and its batch norm making up for that."""
    arrays = params.arrays
    variance = arrays["variance"].astype(np.float64) + params.eps
    scaled: Arrays = {name: arrays[name] * scale for name in ("mean", "bias") if name in arrays}
    scaled["kernel"] = arrays["kernel"] * per_filter(scale, arrays["kernel"])
    scaled["variance"] = (variance * scale**2 - params.eps).astype(np.float32)
    return replace(params, arrays=arrays | scaled)


def as_original_cpu(params: Params) -> Params:
    """Return the batch norm that the original darknet's CPU code makes of these arrays."""
    if not params.normalised:
        return params
    written = params.arrays["variance"].astype(np.float64)
    # -Ofast takes a denormal for 0. The root of any other negative number is NaN.
    is_negative = written < -np.finfo(np.float32).tiny
    divisor = np.where(is_negative, np.nan, np.sqrt(written.clip(0)) + _ORIGINAL_CPU_EPS)
    variance = (divisor**2 - _TOKEN_EPS).astype(np.float32)
    return Params(params.arrays | {"variance": variance}, _TOKEN_EPS, params.keys)


def initial(layer: Layer, rng: np.random.Generator) -> Params:
    """Return arrays to start training from: He-normal kernels and neutral batch norms."""
    arrays = {}
    for name, shape in layer.arrays.items():
        if name == "kernel":
            fan_in = math.prod(shape[1:][-3:])  # a [local] kernel has one more axis in front
            deviation = math.sqrt(2 / fan_in)
            arrays[name] = rng.standard_normal(shape, np.float32) * deviation
        elif name in ("gamma", "variance", "mix"):
            arrays[name] = np.ones(shape, np.float32)
        else:
            arrays[name] = np.zeros(shape, np.float32)
    return Params(arrays)


def flaw(params: Params) -> str | None:
    """Name the first array that holds something no network can use."""
    for name, array in params.arrays.items():
        label = params.keys.get(name, name)
        # A sum is twice as quick as testing each value, but may overflow by itself.
        total = np.einsum("i->", array.ravel())
        if not math.isfinite(total) and not np.isfinite(array).all():
            return f"{label} holds NaN or infinity"
        if name == "variance" and array.min() + params.eps <= 0:
            return f"{label} holds the negative variance {array.min():.3g}"
    return None
