"""Compare a file's bytes with the tensors, and test each known mistake against them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from harness.causes import Cause, Difference
from harness.console import listed
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, MIDDLE_EPS, Arrays, Params, as_original_cpu, stored
from harness.formats.weights import WeightsFile


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.size != b.size:
        return False
    starts = a.flat[:256], b.flat[:256]  # most guesses fail at once
    return np.allclose(*starts, 1e-4, 1e-12) and np.allclose(a.ravel(), b.ravel(), 1e-4, 1e-12)


def _rows(params: Params, count: int) -> np.ndarray:
    """What each filter computes, whatever the split between kernel and batch norm."""
    if "mix" in params.arrays or params.arrays.get("kernel", np.zeros(0)).ndim > 4:
        return np.hstack([params.arrays[name].ravel() for name in sorted(params.arrays)])[None]
    ones = {"kernel": np.ones((count, 1), np.float32)}
    a = replace(params, arrays=ones | params.arrays).fused().arrays
    return np.column_stack([a["kernel"].reshape(count, -1), a["bias"]])


def wrong_filters(layer: Layer, found: Arrays, params: Params) -> np.ndarray:
    """Those that are neither a plain copy nor the same function under some fork's batch norm."""
    for verbatim in (True, False):
        if all(
            np.array_equal(found[name], a) for name, a in stored(layer, params, verbatim).items()
        ):
            return np.zeros(0, int)
    count = layer.shape[0]
    wanted = _rows(params, count)
    size = np.abs(wanted).max(1, keepdims=True)
    wrong = np.ones(len(wanted), bool)
    meanings = [Params(found, eps) for eps in (params.eps, DARKNET_EPS, MIDDLE_EPS)]
    for meaning in (*meanings, as_original_cpu(Params(found))):
        wrong &= ~(np.abs(_rows(meaning, count) - wanted) <= 1e-4 * size + 1e-7 * size.max()).all(1)
    return np.flatnonzero(wrong)


@dataclass
class _Suspect:
    file: WeightsFile
    net: Network
    params: Mapping[int, Params]
    layer: Layer
    found: Arrays
    wanted: Arrays  # as a plain copy, or as `convert` writes them

    def says(self, cause: Cause, what: str, fix: str, layer: int | None = None) -> Difference:
        message = f"{self.file.path}, byte {self.file.offset(self.layer):,}, {self.layer}: {what}."
        return Difference(cause, self.layer.index if layer is None else layer, message, fix)

    @property
    def kernels(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Found and wanted, if they differ."""
        if "kernel" not in self.found or _close(self.found["kernel"], self.wanted["kernel"]):
            return None
        return self.found["kernel"], self.wanted["kernel"]


def _half_precision(s: _Suspect) -> Iterator[Difference]:
    name = "kernel" if "kernel" in s.found else "gamma"
    found, wanted = s.found.get(name), s.wanted.get(name)
    if found is not None and wanted is not None and not np.array_equal(found, wanted):
        is_brain_float = not (found.view(np.uint32) & 0xFFFF).any() and np.allclose(
            found, wanted, 2**-7
        )
        if is_brain_float or np.array_equal(found, wanted.astype(np.float16)):
            yield s.says(
                Cause.HALF_PRECISION, "the values are rounded to 16 bits", "Convert from float32."
            )
    packed = s.file.floats(s.file.offset(s.layer), s.layer.floats, "<f2")
    if np.array_equal(packed, np.hstack([a.ravel() for a in s.wanted.values()]).astype(np.float16)):
        yield s.says(
            Cause.HALF_PRECISION, "it holds two bytes a value", "Cast to float32 before writing."
        )


def _array_order(s: _Suspect) -> Iterator[Difference]:
    flat, order = s.file.floats(s.file.offset(s.layer), s.layer.floats), []
    for _ in s.wanted:
        left = [name for name in s.wanted if name not in order]
        # A converter may have adjusted the variance, so that is the one to assume.
        name = next((n for n in left if _close(flat[: s.wanted[n].size], s.wanted[n])), "variance")
        if name not in left:
            return
        order.append(name)
        flat = flat[s.wanted[name].size :]
    if order != list(s.wanted):
        yield s.says(
            Cause.BN_ORDER,
            f"the arrays are in the order {', '.join(order)}",
            f"Write {', '.join(s.wanted)}.",
        )


def _kernel_layout(s: _Suspect) -> Iterator[Difference]:
    if not s.kernels:
        return
    found, kernel = s.kernels
    if kernel.ndim == 2:
        if _close(found, kernel.T):
            yield s.says(
                Cause.CONNECTED_TRANSPOSED,
                "the matrix is transposed",
                "Write it as outputs × inputs.",
            )
        if _close(found, kernel.reshape(-1, *s.layer.inputs[0]).transpose(0, 2, 3, 1)):
            yield s.says(
                Cause.KERNEL_LAYOUT,
                "the inputs are flattened as H, W, C",
                "Flatten them as C, H, W.",
            )
        return
    fix = "Write it as PyTorch holds it: filters, channels, height, width (OIHW), not flipped."
    known: dict[tuple[int, ...], str] = {
        (2, 3, 1, 0): "in HWIO order",
        (1, 0, 2, 3): "stored with in and out swapped",
    }
    known[0, 1, 3, 2] = "transposed in height and width"
    for axes in (
        dict.fromkeys([*known, *itertools.permutations(range(4))]) if kernel.ndim == 4 else ()
    ):
        if _close(found, kernel.transpose(axes)):
            how = known.get(axes, f"in {''.join('OIHW'[i] for i in axes)} order")
            yield s.says(Cause.KERNEL_LAYOUT, f"the kernel is {how}", fix)
    if any(_close(found, np.flip(kernel, axes)) for axes in ((-2, -1), -2, -1)):
        yield s.says(Cause.KERNEL_LAYOUT, "the kernel is flipped", fix)


def _other_layer(s: _Suspect) -> Iterator[Difference]:
    for other, verbatim in itertools.product(s.net.weighted, (True, False)):
        start = s.file.floats(s.file.offset(s.layer), other.floats)
        lead = s.params[other.index].arrays.get(next(iter(other.arrays)))
        if other is s.layer or (lead is not None and not _close(start[: lead.size], lead)):
            continue
        arrays = stored(other, s.params[other.index], verbatim)
        if _close(start, np.hstack([a.ravel() for a in arrays.values()])):
            what = f"these are the arrays of {other} ({s.params[other.index].key})"
            if s.file.size < s.file.header.size + 4 * s.net.floats and other.index > s.layer.index:
                yield s.says(
                    Cause.LAYER_SKIPPED, f"this layer is left out; {what}", "Write every layer."
                )
            yield s.says(Cause.LAYERS_SWAPPED, what, "Write the layers in the cfg's order.")


def _through_pools(net: Network, index: int) -> int:
    """Back past the layers that keep their channels as they are."""
    while index != IMAGE and len(net.layers[index].sources) == 1 and not net.layers[index].arrays:
        index = net.layers[index].sources[0]
    return index


def _input_channels(s: _Suspect) -> Iterator[Difference]:
    if not s.kernels or s.layer.options.get("groups", 1) > 1:
        return
    found, kernel = (k.reshape(len(k), s.layer.inputs[0][0], -1) for k in s.kernels)
    source = _through_pools(s.net, s.layer.sources[0])
    if source == IMAGE:
        if _close(found, kernel[:, ::-1]):
            fix = "Darknet feeds RGB. Order the first kernel's input channels to match."
            yield s.says(
                Cause.RGB_BGR, "the kernel's input channels are reversed: BGR against RGB", fix
            )
        ratio = (found * kernel).sum((0, 2)) / (kernel * kernel).sum((0, 2))
        if _close(found, kernel * ratio[:, None]):
            what = f"the input channels are scaled by {listed([f'{r:.4g}' for r in ratio])}"
            yield s.says(
                Cause.NORMALISATION, what, "Darknet feeds 0..1. Scale the kernel as the model does."
            )
    elif (route := s.net.layers[source]).kind == "route":
        widths = [shape[0] // route["groups"] for shape in route.inputs]
        for a, b in ((found, kernel), (kernel, found)) if sum(widths) == kernel.shape[1] else ():
            parts = np.split(b, np.cumsum(widths)[:-1], 1)
            orders = itertools.permutations(parts) if len(parts) < 6 else [parts[::-1]]
            if any(_close(a[:8], np.hstack([part[:8] for part in order])) for order in orders):
                what = f"the kernel expects {route} (line {route.line()}) to join in another order"
                fix = "Reorder layers= in that route, or convert with --model, which repairs it."
                yield s.says(Cause.REVERSED_CONCAT, what, fix, route.index)


def _epsilon(s: _Suspect) -> Iterator[Difference]:
    rest = (name for name in s.found if name != "variance")
    if "variance" in s.found and all(_close(s.found[name], s.wanted[name]) for name in rest):
        shift, variance = s.found["variance"] - s.wanted["variance"], s.wanted["variance"]
        added = shift[variance.argmin()]
        if np.allclose(shift, added, 0.01, 1e-6 * np.abs(variance)):
            what = f"the layout is right, but {added:.3g} was added to every variance"
            yield s.says(
                Cause.BN_EPS,
                what,
                f"The model's epsilon is {s.params[s.layer.index].eps:g}. Use `convert`.",
            )


_HYPOTHESES = (
    _half_precision,
    _array_order,
    _kernel_layout,
    _other_layer,
    _input_channels,
    _epsilon,
)


@np.errstate(all="ignore")
def first_fault(file: WeightsFile, net: Network, params: Mapping[int, Params]) -> Difference | None:
    """The first layer whose bytes do not mean what the tensors mean, even if no image shows it."""
    for layer in net.weighted:
        whole = file.holds(layer)
        found = file.arrays(layer) if whole else {}
        wrong = wrong_filters(layer, found, params[layer.index]) if whole else np.zeros(0)
        if whole and not len(wrong):
            continue
        forms = [stored(layer, params[layer.index], verbatim) for verbatim in (True, False)]
        suspects = [_Suspect(file, net, params, layer, found, form) for form in forms]
        for hypothesis, suspect in itertools.product(
            _HYPOTHESES if whole else [_other_layer], suspects
        ):
            if fault := next(hypothesis(suspect), None):
                return fault
        return _unexplained(suspects, wrong) if whole else None
    return None


def _unexplained(suspects: list[_Suspect], wrong: np.ndarray) -> Difference:
    def differing(s: _Suspect) -> list[str]:
        return [name for name in s.found if not _close(s.found[name], s.wanted[name])]

    s = min(suspects, key=lambda s: len(differing(s)))
    names, count = ", ".join(differing(s)) or "values", s.layer.shape[0]
    if len(wrong) <= math.ceil(count / 10) < count and "mix" not in s.found:
        what = (
            f"filter {listed(wrong.tolist())} of {count} differs from the checkpoint in its {names}"
        )
        return s.says(
            Cause.WRONG_FILTER, what, "The file is damaged or from another epoch. Convert again."
        )
    name = (differing(s) or list(s.found))[0]
    found, wanted = (listed([f"{v:.4g}" for v in a[name].flat[:3]]) for a in (s.found, s.wanted))
    what = f"{len(wrong)} of {count} filters differ in {names}; {name} starts {found}, not {wanted}"
    return s.says(Cause.UNKNOWN, what, "Check that the file was made from this checkpoint.")
