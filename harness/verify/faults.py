"""Find the first layer whose bytes in a file do not mean what the checkpoint's tensors mean."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from harness.causes import Cause, Difference
from harness.console import listed
from harness.formats.layer import KERNEL_AXES, Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, MIDDLE_EPS, Arrays, Params, as_original_cpu, stored
from harness.formats.weights import WeightsFile
from harness.verify.mistakes import MISTAKES, ROUNDING, Suspect, another_layers_arrays

# Of the layer's largest weight: float32's rounding, which swamps a filter that is nearly dead.
_LAYER_ROUNDING = 1e-7
_ONE_FILTER_IN = 10  # Up to so few wrong filters look like damage, and more like another model.
_VALUES_SHOWN = 3


@np.errstate(all="ignore")
def first_fault(file: WeightsFile, net: Network, params: Mapping[int, Params]) -> Difference | None:
    """Return the first wrong layer with its cause. No image has to show the fault."""
    for layer in net.weighted:
        if not file.holds(layer):  # its start may still show that a layer was left out
            suspects = _suspects(file, net, params, layer, {})
            return next(filter(None, map(another_layers_arrays, suspects)), None)
        found = file.arrays(layer)
        wrong = wrong_filters(layer, found, params[layer.index])
        if len(wrong):
            suspects = _suspects(file, net, params, layer, found)
            return _known_mistake(suspects) or _unexplained(suspects, wrong)
    return None


def wrong_filters(layer: Layer, found: Arrays, params: Params) -> np.ndarray:
    """Return the filters that are neither a copy nor the same under some fork's batch norm."""
    for verbatim in (True, False):
        form = stored(layer, params, verbatim)
        if all(np.array_equal(found[name], array) for name, array in form.items()):
            return np.zeros(0, int)
    count = layer.shape[0]
    wanted = _filter_rows(params, count)
    largest = np.abs(wanted).max(1, keepdims=True)
    allowed = ROUNDING * largest + _LAYER_ROUNDING * largest.max()
    meanings = [Params(found, eps) for eps in (params.eps, DARKNET_EPS, MIDDLE_EPS)]
    meanings.append(as_original_cpu(Params(found)))
    is_right = np.zeros(len(wanted), bool)
    for meaning in meanings:
        gaps = np.abs(_filter_rows(meaning, count) - wanted)
        is_right |= (gaps <= allowed).all(1)
    return np.flatnonzero(~is_right)


def _filter_rows(params: Params, count: int) -> np.ndarray:
    """Return each filter's weights and bias as a row, with its batch norm folded in."""
    arrays = params.arrays
    is_local = "kernel" in arrays and arrays["kernel"].ndim > KERNEL_AXES
    if "mix" in arrays or is_local:  # these have no filters to tell apart, so they are one row
        return np.hstack([arrays[name].ravel() for name in sorted(arrays)])[None]
    identity = {"kernel": np.ones((count, 1), np.float32)}  # for a batch norm on its own
    fused = replace(params, arrays=identity | arrays).fused().arrays
    return np.column_stack([fused["kernel"].reshape(count, -1), fused["bias"]])


def _suspects(
    file: WeightsFile, net: Network, params: Mapping[int, Params], layer: Layer, found: Arrays
) -> list[Suspect]:
    """A converter may have set out to make a plain copy, or what `convert` writes."""
    forms = [stored(layer, params[layer.index], verbatim) for verbatim in (True, False)]
    return [Suspect(file, net, params, layer, found, form) for form in forms]


def _known_mistake(suspects: list[Suspect]) -> Difference | None:
    for mistake in MISTAKES:
        for suspect in suspects:
            if fault := mistake(suspect):
                return fault
    return None


def _unexplained(suspects: list[Suspect], wrong: np.ndarray) -> Difference:
    """Describe the `wrong` filters, where no known mistake fits."""
    suspect = min(suspects, key=lambda each: len(each.differing_arrays))
    differing = suspect.differing_arrays
    names = ", ".join(differing) or "values"
    count = suspect.layer.shape[0]
    few = math.ceil(count / _ONE_FILTER_IN)
    if len(wrong) <= few < count and "mix" not in suspect.found:
        filters = listed(wrong.tolist())
        what = f"filter {filters} of {count} differs from the checkpoint in its {names}"
        fix = "The file is damaged or from another epoch. Convert again."
        return suspect.fault(Cause.WRONG_FILTER, what, fix)
    name = (differing or list(suspect.found))[0]
    found = _first_values(suspect.found[name])
    wanted = _first_values(suspect.wanted[name])
    what = f"{len(wrong)} of {count} filters differ in {names}; {name} starts {found}, not {wanted}"
    return suspect.fault(Cause.UNKNOWN, what, "Check that the file was made from this checkpoint.")


def _first_values(array: np.ndarray) -> str:
    return listed([f"{value:.4g}" for value in array.flat[:_VALUES_SHOWN]])
