"""Find the exported layers that a later checkpoint of the same model could not fill by itself."""

from dataclasses import replace

import numpy as np

from harness.errors import BadInput
from harness.formats.params import Params
from harness.sources.request import SourceRequest
from harness.sources.scaling import (
    Scaling,
    build_in_scaling,
    fills_first_layer,
    fold_colour_order,
    missing_scaling,
)
from harness.sources.source import Source

_ROUNDING = 1e-5  # of an array's largest value. The two routes multiply in another order


def layers_needing_the_model(source: Source, request: SourceRequest) -> set[int]:
    """Return the layers that the module's tensors and the input options do not account for.

    Those that lowering has marked as altered are left out, unless the options could hide that.
    """
    own = {index: params for index, params in source.params.items() if params.keys}
    found = {index for index, params in own.items() if params.has_computed_kernel}
    has_options = request.mean or request.std or request.bgr
    if own and has_options and not _options_explain(min(own), source, request):
        found.add(min(own))
    return found


def _options_explain(first: int, source: Source, request: SourceRequest) -> bool:
    """Take a checkpoint's route for the layers up to `first`, and say if it gives the same arrays.

    It does not if `forward` also flips or rescales the image.
    """
    net = source.net
    if source.params[first].has_computed_kernel:
        return False
    later = Source(net, {first: _as_in_the_module(source, first)})
    if fills_first_layer(net, request):
        later.params[0] = Scaling.stated(request, net.shape[0]).as_layer()
    if len(later.params) != first + 1 or "kernel" not in later.params[first].arrays:
        return False
    try:
        fold_colour_order(later, request)
    except BadInput:
        return False
    build_in_scaling(later, missing_scaling(later, request), may_add_layers=False)
    return all(_are_close(params, source.params[index]) for index, params in later.params.items())


def _as_in_the_module(source: Source, index: int) -> Params:
    """Return a layer's tensors as the module's state dict has them."""
    assert source.binding
    state = source.binding.model.module.state_dict()
    exported = source.params[index]
    arrays = {name: state[key].numpy() for name, key in exported.keys.items()}
    plain = replace(exported, arrays=arrays, lift=0.0)
    return plain.lifted(exported.lift) if exported.lift else plain


def _are_close(first: Params, second: Params) -> bool:
    """An array that only one side has counts as zeros on the other, as a missing bias does."""
    for name in first.arrays.keys() | second.arrays.keys():
        ours, theirs = (np.ravel(params.arrays.get(name, 0)) for params in (first, second))
        are_comparable = ours.size == theirs.size or 1 in (ours.size, theirs.size)
        if not are_comparable or np.abs(ours - theirs).max() > _ROUNDING * np.abs(theirs).max():
            return False
    return True
