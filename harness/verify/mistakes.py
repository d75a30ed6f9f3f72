"""The mistakes that converters are known to make, each as a test of one layer's bytes.

A test makes its mistake on the checkpoint's arrays, and sees whether that gives the file's. To
add one, write such a function and list it in `MISTAKES`, at the end of this file.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from harness.causes import Cause, Difference
from harness.console import listed
from harness.formats.layer import IMAGE, KERNEL_AXES, Layer
from harness.formats.network import Network
from harness.formats.params import Arrays, Params, stored
from harness.formats.weights import FLOAT_BYTES, WeightsFile

ROUNDING = 1e-4  # relative; room for a converter's own float32 arithmetic
_AS_GOOD_AS_ZERO = 1e-12
_QUICK_LOOK = 256  # values, in which most guesses already fail
_BFLOAT16_STEP = 2**-7  # it keeps seven bits of the mantissa
_BFLOAT16_LOST_BITS = 0xFFFF
# An epsilon counts as added if every variance grew alike, to this share, or to float32's rounding.
_SAME_SHIFT = 0.01
_VARIANCE_ROUNDING = 1e-6
_MOST_PARTS_TO_PERMUTE = 5  # of a route. With more, only the reverse order is tried
_FILTERS_TO_COMPARE = 8  # for each of those orders

# Orders of a kernel's axes that have a name. Any other is spelled out, such as OHWI.
_NAMED_LAYOUTS: dict[tuple[int, ...], str] = {
    (2, 3, 1, 0): "in HWIO order",
    (1, 0, 2, 3): "stored with in and out swapped",
    (0, 1, 3, 2): "transposed in height and width",
}
_FLIPS = ((-2, -1), -2, -1)  # both of the last two axes, or either


@dataclass
class Suspect:
    """A layer whose bytes are wrong, and what a converter may have meant to write there."""

    file: WeightsFile
    net: Network
    params: Mapping[int, Params]  # the checkpoint's, for every layer
    layer: Layer
    found: Arrays  # in the file
    wanted: Arrays  # as a plain copy, or as `convert` writes them

    def fault(self, cause: Cause, what: str, fix: str, layer: int | None = None) -> Difference:
        """Word a finding. `layer` is the one to blame, if that is another one."""
        message = f"{self.file.path}, byte {self.file.offset(self.layer):,}, {self.layer}: {what}."
        return Difference(cause, self.layer.index if layer is None else layer, message, fix)

    def floats(self, count: int, dtype: str = "<f4") -> np.ndarray:
        """Read values from the start of this layer, whatever arrays they belong to."""
        return self.file.floats(self.file.offset(self.layer), count, dtype)

    @property
    def differing_arrays(self) -> list[str]:
        return [name for name in self.found if not _close(self.found[name], self.wanted[name])]

    @property
    def kernel_differs(self) -> bool:
        return "kernel" in self.found and not _close(self.found["kernel"], self.wanted["kernel"])


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays hold the same values in the same order, whatever their shapes."""
    if first.size != second.size:
        return False
    starts = (first.flat[:_QUICK_LOOK], second.flat[:_QUICK_LOOK])
    if not np.allclose(*starts, ROUNDING, _AS_GOOD_AS_ZERO):
        return False
    return np.allclose(first.ravel(), second.ravel(), ROUNDING, _AS_GOOD_AS_ZERO)


def _in_a_row(arrays: Arrays) -> np.ndarray:
    return np.hstack([array.ravel() for array in arrays.values()])


def _rounded_to_16_bits(suspect: Suspect) -> Difference | None:
    """The values are float32, but went through float16 or bfloat16."""
    name = "kernel" if "kernel" in suspect.found else "gamma"
    found = suspect.found.get(name)
    wanted = suspect.wanted.get(name)
    if found is None or wanted is None or np.array_equal(found, wanted):
        return None
    has_low_bits = (found.view(np.uint32) & _BFLOAT16_LOST_BITS).any()
    is_bfloat16 = not has_low_bits and np.allclose(found, wanted, _BFLOAT16_STEP)
    if is_bfloat16 or np.array_equal(found, wanted.astype(np.float16)):
        what = "the values are rounded to 16 bits"
        return suspect.fault(Cause.HALF_PRECISION, what, "Convert from float32.")
    return None


def _two_bytes_a_value(suspect: Suspect) -> Difference | None:
    as_float16 = suspect.floats(suspect.layer.floats, "<f2")
    if not np.array_equal(as_float16, _in_a_row(suspect.wanted).astype(np.float16)):
        return None
    what = "it holds two bytes a value"
    return suspect.fault(Cause.HALF_PRECISION, what, "Cast to float32 before writing.")


def _arrays_in_another_order(suspect: Suspect) -> Difference | None:
    """The layer's arrays are all there, such as PyTorch's gamma first where darknet has beta."""
    unread = suspect.floats(suspect.layer.floats)
    unplaced = dict(suspect.wanted)
    order = []
    while unplaced:
        matches = (name for name, array in unplaced.items() if _close(unread[: array.size], array))
        # A converter may have adjusted the variance, so that is the one to assume.
        name = next(matches, "variance")
        if name not in unplaced:
            return None
        order.append(name)
        unread = unread[unplaced.pop(name).size :]
    if order == list(suspect.wanted):
        return None
    what = f"the arrays are in the order {', '.join(order)}"
    return suspect.fault(Cause.BN_ORDER, what, f"Write {', '.join(suspect.wanted)}.")


def _matrix_in_another_layout(suspect: Suspect) -> Difference | None:
    """A connected layer's matrix is as TensorFlow holds it."""
    if not suspect.kernel_differs or suspect.wanted["kernel"].ndim != 2:
        return None
    found = suspect.found["kernel"]
    matrix = suspect.wanted["kernel"]
    if _close(found, matrix.T):
        what = "the matrix is transposed"
        return suspect.fault(Cause.CONNECTED_TRANSPOSED, what, "Write it as outputs × inputs.")
    channels_last = matrix.reshape(-1, *suspect.layer.inputs[0]).transpose(0, 2, 3, 1)
    if _close(found, channels_last):
        what = "the inputs are flattened as H, W, C"
        return suspect.fault(Cause.KERNEL_LAYOUT, what, "Flatten them as C, H, W.")
    return None


def _kernel_in_another_layout(suspect: Suspect) -> Difference | None:
    """A convolution's kernel has its axes in another order, or is flipped."""
    if not suspect.kernel_differs or suspect.wanted["kernel"].ndim == 2:
        return None
    found = suspect.found["kernel"]
    kernel = suspect.wanted["kernel"]
    fix = "Write it as PyTorch holds it: filters, channels, height, width (OIHW), not flipped."
    if kernel.ndim == KERNEL_AXES:
        # Where an axis has length 1 several orders fit, so the named ones are tried first.
        for axes in (*_NAMED_LAYOUTS, *itertools.permutations(range(KERNEL_AXES))):
            if _close(found, kernel.transpose(axes)):
                letters = "".join("OIHW"[axis] for axis in axes)
                how = _NAMED_LAYOUTS.get(axes, f"in {letters} order")
                return suspect.fault(Cause.KERNEL_LAYOUT, f"the kernel is {how}", fix)
    if any(_close(found, np.flip(kernel, axes)) for axes in _FLIPS):
        return suspect.fault(Cause.KERNEL_LAYOUT, "the kernel is flipped", fix)
    return None


def another_layers_arrays(suspect: Suspect) -> Difference | None:
    """Layers were written in another order, or this one was left out."""
    net = suspect.net
    for other in net.weighted:
        if other is suspect.layer or not _starts_here(suspect, other):
            continue
        what = f"these are the arrays of {other} ({suspect.params[other.index].key})"
        is_short = suspect.file.size < suspect.file.header.size + FLOAT_BYTES * net.floats
        if is_short and other.index > suspect.layer.index:
            what = f"this layer is left out; {what}"
            return suspect.fault(Cause.LAYER_SKIPPED, what, "Write every layer.")
        return suspect.fault(Cause.LAYERS_SWAPPED, what, "Write the layers in the cfg's order.")
    return None


def _starts_here(suspect: Suspect, other: Layer) -> bool:
    """Whether the file has the arrays of `other` at the suspect's offset."""
    here = suspect.floats(other.floats)
    params = suspect.params[other.index]
    first_array = params.arrays.get(next(iter(other.arrays)))
    if first_array is not None and not _close(here[: first_array.size], first_array):
        return False  # which spares the work of converting every layer
    forms = (stored(other, params, verbatim) for verbatim in (True, False))
    return any(_close(here, _in_a_row(form)) for form in forms)


def _inputs_in_another_order_or_scale(suspect: Suspect) -> Difference | None:
    """The kernel was written for other input channels than the cfg feeds it."""
    layer = suspect.layer
    if not suspect.kernel_differs or layer.options.get("groups", 1) > 1:
        return None
    by_channel = (len(suspect.wanted["kernel"]), layer.inputs[0][0], -1)
    found = suspect.found["kernel"].reshape(by_channel)
    kernel = suspect.wanted["kernel"].reshape(by_channel)
    origin = _origin_of_channels(suspect.net, layer.input_indices[0])
    if origin == IMAGE:
        return _other_image(suspect, found, kernel)
    if suspect.net.layers[origin].kind == "route":
        return _other_concatenation(suspect, suspect.net.layers[origin], found, kernel)
    return None


def _origin_of_channels(net: Network, index: int) -> int:
    """Go back from a layer, past those that keep their channels as they are, such as pools."""
    while (
        index != IMAGE
        and len(net.layers[index].input_indices) == 1
        and not net.layers[index].arrays
    ):
        index = net.layers[index].input_indices[0]
    return index


def _other_image(suspect: Suspect, found: np.ndarray, kernel: np.ndarray) -> Difference | None:
    """The first kernel expects BGR, or another range. Both are filters × channels × window."""
    if _close(found, kernel[:, ::-1]):
        what = "the kernel's input channels are reversed: BGR against RGB"
        fix = "Darknet feeds RGB. Order the first kernel's input channels to match."
        return suspect.fault(Cause.RGB_BGR, what, fix)
    scales = (found * kernel).sum((0, 2)) / (kernel * kernel).sum((0, 2))  # by least squares
    if _close(found, kernel * scales[:, None]):
        what = f"the input channels are scaled by {listed([f'{each:.4g}' for each in scales])}"
        fix = "Darknet feeds 0..1. Scale the kernel as the model does."
        return suspect.fault(Cause.NORMALISATION, what, fix)
    return None


def _other_concatenation(
    suspect: Suspect, route: Layer, found: np.ndarray, kernel: np.ndarray
) -> Difference | None:
    """The kernel expects the route's inputs in another order."""
    widths = [shape[0] // route["groups"] for shape in route.inputs]
    if sum(widths) != kernel.shape[1]:
        return None
    # Either of the two may be the one whose channels follow the route's widths.
    if not (_is_reordered(found, kernel, widths) or _is_reordered(kernel, found, widths)):
        return None
    what = f"the kernel expects {route} (line {route.line()}) to join in another order"
    fix = "Reorder layers= in that route, or convert with --model, which repairs it."
    return suspect.fault(Cause.REVERSED_CONCAT, what, fix, route.index)


def _is_reordered(reordered: np.ndarray, kernel: np.ndarray, widths: list[int]) -> bool:
    """Whether some order of the kernel's groups of input channels gives `reordered`."""
    parts = np.split(kernel[:_FILTERS_TO_COMPARE], np.cumsum(widths)[:-1], 1)
    is_few = len(parts) <= _MOST_PARTS_TO_PERMUTE
    orders = itertools.permutations(parts) if is_few else [parts[::-1]]
    return any(_close(reordered[:_FILTERS_TO_COMPARE], np.hstack(order)) for order in orders)


def _epsilon_added(suspect: Suspect) -> Difference | None:
    """The converter allowed for an epsilon, but for the wrong one."""
    if "variance" not in suspect.found or set(suspect.differing_arrays) - {"variance"}:
        return None
    variance = suspect.wanted["variance"]
    shifts = suspect.found["variance"] - variance
    added = shifts[variance.argmin()]  # where rounding hides the least of it
    if not np.allclose(shifts, added, _SAME_SHIFT, _VARIANCE_ROUNDING * np.abs(variance)):
        return None
    what = f"the layout is right, but {added:.3g} was added to every variance"
    fix = f"The model's epsilon is {suspect.params[suspect.layer.index].eps:g}. Use `convert`."
    return suspect.fault(Cause.BN_EPS, what, fix)


# In the order in which they are tried. The first that fits is reported.
MISTAKES: tuple[Callable[[Suspect], Difference | None], ...] = (
    _rounded_to_16_bits,
    _two_bytes_a_value,
    _arrays_in_another_order,
    _matrix_in_another_layout,
    _kernel_in_another_layout,
    another_layers_arrays,
    _inputs_in_another_order_or_scale,
    _epsilon_added,
)
