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
    """Any of kernel, bias, gamma, beta, mean, variance and mix. The bias precedes the norm."""

    arrays: Arrays
    eps: float = DARKNET_EPS
    keys: dict[str, str] = field(default_factory=dict)  # each array's name in the checkpoint
    lift: float = 0.0  # what we added to the checkpoint's last offset, for a floor under a swish
    least_variance: float = EXACT_VARIANCE  # that a file gets. It is lower in one for training

    @property
    def key(self) -> str:
        return self.keys.get("kernel") or next(iter(self.keys.values()), "")

    @property
    def normalised(self) -> bool:
        return "variance" in self.arrays

    def lifted(self, amount: float) -> "Params":
        """The same layer, with `amount` added to every output."""
        name = "beta" if self.normalised else "bias"
        zeros = np.zeros(len(self.arrays.get("kernel", ())), np.float32)
        offset = self.arrays.get(name, zeros)
        return replace(self, arrays=self.arrays | {name: offset + amount}, lift=self.lift + amount)

    def fused(self) -> "Params":
        """The same function with no batch norm."""
        gain, offset = (values.astype(np.float32) for values in self.affine())
        kernel = self.arrays["kernel"] * per_filter(gain, self.arrays["kernel"])
        return Params({"kernel": kernel, "bias": offset}, self.eps, self.keys)

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The gain and offset that each filter applies to its kernel's output."""
        a = self.arrays
        if not self.normalised:
            count = len(a["kernel"])
            return np.ones(count), a.get("bias", np.zeros(count)).astype(np.float64)
        gain = a["gamma"] / np.sqrt(a["variance"].astype(np.float64) + self.eps)
        return gain, a["beta"] + (a.get("bias", 0) - a["mean"].astype(np.float64)) * gain


def per_filter(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (kernel.ndim - 1))


def stored(layer: Layer, params: Params, verbatim: bool = False) -> Arrays:
    """The layer's arrays in file order. Unless `verbatim`, filters are scaled as in `_portable`."""
    a = dict(params.arrays)
    eps = params.eps
    if "variance" in layer.arrays:
        (n,) = layer.arrays["variance"]
        if not params.normalised:  # already fused: add a batch norm that only shifts
            eps = DARKNET_EPS
            zeros = np.zeros(n, np.float32)
            a |= {"gamma": zeros + 1, "mean": zeros, "variance": zeros + 1 - eps}
            a["beta"] = a.pop("bias", zeros)
        elif "bias" in a:
            a["mean"] = a["mean"] - a.pop("bias")
        if not verbatim:
            a |= _portable(a, eps, params.least_variance)
    elif "bias" in layer.arrays and "bias" not in a:
        a["bias"] = np.zeros(layer.arrays["bias"], np.float32)
    return {
        name: np.ascontiguousarray(a[name], "<f4").reshape(shape)
        for name, shape in layer.arrays.items()
    }


def _portable(a: Arrays, eps: float, least_variance: float) -> Arrays:
    """Make the batch norm compute PyTorch's function under every fork's formula.

    They differ only for small variances. So scale each filter by a power of two, which is exact,
    until its variance is at least `least_variance`. Gamma and beta stay as they are.
    """
    variance = a["variance"].astype(np.float64) + eps
    if "kernel" not in a:
        return {"variance": variance - DARKNET_EPS}
    doublings = np.ceil(np.log2(least_variance / variance) / 2).clip(0)
    scale = np.exp2(doublings)
    kernel = a["kernel"] * per_filter(scale.astype(np.float32), a["kernel"])
    return {
        "kernel": kernel,
        "mean": a["mean"] * scale,
        "variance": variance * scale**2 - MIDDLE_EPS,
    }


def is_scaled_up(params: Params) -> bool:
    """Whether these are a file's arrays as `_portable` makes them by default."""
    if not params.normalised or "kernel" not in params.arrays:
        return False
    return bool(params.arrays["variance"].min() >= _SCALED_VARIANCE)


def scaled_back(params: Params) -> Params:
    """The same function with kernels that train: one that is k times larger moves k² times less.

    The file does not hold the old scale. So each filter gets a norm near 1, as new ones have.
    """
    if not is_scaled_up(params):
        return params
    a = params.arrays
    variance = a["variance"].astype(np.float64) + params.eps
    norms = np.linalg.norm(a["kernel"].reshape(len(variance), -1), axis=1)
    halvings = np.round(np.log2(norms.clip(1)))
    most_halvings = np.floor(np.log2(variance / (2 * params.eps)) / 2)  # it must stay above eps
    scale = np.exp2(-np.minimum(halvings, most_halvings)).astype(np.float32)
    scaled: Arrays = {name: a[name] * scale for name in ("mean", "bias") if name in a}
    scaled["kernel"] = a["kernel"] * per_filter(scale, a["kernel"])
    scaled["variance"] = (variance * scale**2 - params.eps).astype(np.float32)
    return replace(params, arrays=a | scaled)


def as_original_cpu(params: Params) -> Params:
    """What the original darknet's CPU code makes of these arrays (blas.c:normalize_cpu)."""
    if not params.normalised:
        return params
    written = params.arrays["variance"].astype(np.float64)
    # -Ofast takes a denormal for 0. The root of any other negative number is NaN.
    is_negative = written < -np.finfo(np.float32).tiny
    divisor = np.where(is_negative, np.nan, np.sqrt(written.clip(0)) + 1e-6)
    variance = (divisor**2 - 5e-13).astype(np.float32)  # PyTorch needs an epsilon above 0
    return Params(params.arrays | {"variance": variance}, 5e-13, params.keys)


def initial(layer: Layer, rng: np.random.Generator) -> Params:
    """Arrays to start training from: He-normal kernels and neutral batch norms."""
    arrays = {}
    for name, shape in layer.arrays.items():
        if name == "kernel":
            deviation = math.sqrt(2 / math.prod(shape[1:][-3:]))
            arrays[name] = rng.standard_normal(shape, np.float32) * deviation
        else:
            arrays[name] = np.full(shape, name in ("gamma", "variance", "mix"), np.float32)
    return Params(arrays)


def flaw(params: Params) -> str | None:
    """Name the first array that holds something no network can use."""
    for name, array in params.arrays.items():
        label = params.keys.get(name, name)
        # The sum is twice as quick, but may overflow by itself.
        if not math.isfinite(np.einsum("i->", array.ravel())) and not np.isfinite(array).all():
            return f"{label} holds NaN or infinity"
        if name == "variance" and array.min() + params.eps <= 0:
            return f"{label} holds the negative variance {array.min():.3g}"
    return None
