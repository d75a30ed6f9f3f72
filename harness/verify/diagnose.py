"""Name the cause of a failed check. What the bytes or the graphs prove comes first."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from harness.causes import Cause, Difference
from harness.console import listed
from harness.engines.job import Description, Job
from harness.forks.builds import LARGEST_EXPONENT, build_faults
from harness.forks.fork import Fork
from harness.forks.support import misreadings
from harness.formats.layer import Layer, dims
from harness.formats.network import Network
from harness.formats.params import Params
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import weights_mismatch
from harness.reference.module import Darknet
from harness.verify.compare import BadLayer, layer_error
from harness.verify.faults import first_fault
from harness.verify.tally import Tally

# A filter's gain has to drift by this share of the tolerance to be blamed. It is well below 1,
# because the drifts of many layers add up.
_SUSPICIOUS_DRIFT = 0.1
_DEAD_FILTER = 1e-4  # of the layer's largest weight. The gain of a smaller filter does not matter


def file_fault(file: WeightsFile, net: Network, params: Mapping[int, Params]) -> Difference | None:
    """Return what is wrong with a file's size or bytes, whichever says more. No engine runs."""
    in_size = weights_mismatch(file, net)
    if in_size and in_size.cause in (Cause.HEADER, Cause.HALF_PRECISION):
        return in_size  # every value is then misread, so the bytes add nothing
    in_bytes = first_fault(file, net, params)
    if not in_size:
        return in_bytes
    if in_bytes and in_bytes.cause in (Cause.UNKNOWN, Cause.WRONG_FILTER):
        message = f"{in_size.message} {in_bytes.message}"
        return Difference(in_size.cause, in_bytes.layer, message, in_size.fix)
    if not in_bytes and in_size.cause == Cause.PARTIAL_FILE:
        # The checkpoint has every layer, so this is no backbone.
        return Difference(Cause.SHORT_FILE, in_size.layer, in_size.message, in_size.fix)
    return in_bytes or in_size


def as_engine_reads(params: Mapping[int, Params], about: Description) -> dict[int, Params]:
    """Return what a file's arrays mean under this engine's batch-norm formula."""
    return {index: about.fork.as_read(own, about.cuda) for index, own in params.items()}


@np.errstate(all="ignore")
def explain(
    bad: BadLayer,
    job: Job,
    file: WeightsFile,
    params: Mapping[int, Params],
    about: Description,
    tolerance: float,
) -> Difference:
    """Explain a layer whose output differs although the bytes and the graphs agree.

    Our reference computes the layer from the file, as the engine should. If that comes close to
    the engine's output, the file means something else than the model. If not, the engine departs
    from darknet's definition.
    """
    net = job.net
    layer = bad.layer
    for problem in misreadings(net, about.fork):
        if problem.layer == layer.index:
            return problem
    if not np.isfinite(bad.expected).all():
        what = "PyTorch's own output holds NaN or infinity, which proves nothing."
        fix = "Check the weights and the images."
        return Difference(Cause.NOT_FINITE, layer.index, f"{layer.place()}: {what}", fix)

    written = {each.index: Params(file.arrays(each)) for each in net.weighted}
    read = as_engine_reads(written, about)
    from_the_file = layer_error(_output_of(layer, job, bad.image, read), bad.found)
    from_pytorch = layer_error(torch.from_numpy(bad.expected), bad.found)
    evidence = _evidence(bad, tolerance)
    if from_the_file < from_pytorch / 2:
        drift = gain_drift(net, read, params, layer.index)
        if drift > _SUSPICIOUS_DRIFT * tolerance:
            return _epsilon_fault(layer, params, about, drift)
    elif about.name in ("opencv", "external"):
        return _engine_fault(bad, net, about.fork, evidence)
    message = f"{layer.place()}: the output differs, and no known cause fits. {evidence}"
    fix = "If the error is as small as rounding, raise --tolerance."
    return Difference(Cause.UNKNOWN, layer.index, message, fix)


def explain_boxes(net: Network, tally: Tally, fork: Fork, own_decoder: bool) -> Difference:
    """Explain boxes that differ although no layer does."""
    if not tally.errors:
        message = f"The boxes differ, and {fork.title} gave no layers to show where that begins."
        return Difference(Cause.UNKNOWN, None, message, "Check the same files with --engine auto.")
    if tally.candidates_differ and own_decoder:
        message = f"{net.heads[0].place()}: every layer agrees, but the model decodes other boxes."
        fix = "Check anchors, mask, scale_x_y and new_coords."
        return Difference(Cause.BOX_DECODING, net.heads[0].index, message, fix)
    step = "decodes" if tally.candidates_differ else "suppresses"
    message = f"Every layer agrees, so this is the doing of {fork.title}: it {step} other boxes."
    return Difference(Cause.ENGINE, None, message, "Deploy on another engine.")


def gain_drift(
    net: Network, read: Mapping[int, Params], meant: Mapping[int, Params], last: int
) -> float:
    """Return the largest relative change of any filter's gain, in the layers up to `last`."""
    drift = 0.0
    for layer in net.weighted:
        if layer.index <= last and meant[layer.index].normalised and "kernel" in layer.arrays:
            found = _gains(layer, read[layer.index])
            wanted = _gains(layer, meant[layer.index])
            is_live = wanted > _DEAD_FILTER * wanted.max()
            changes = np.abs(found[is_live] / wanted[is_live] - 1)
            drift = max(drift, float(changes.max(initial=0)))
    return drift


def _gains(layer: Layer, params: Params) -> np.ndarray:
    """Return each filter's largest weight, with its batch norm folded in."""
    kernel = params.fused().arrays["kernel"]
    return np.abs(kernel).reshape(layer.shape[0], -1).max(1)


@torch.no_grad()
def _output_of(layer: Layer, job: Job, image: str, params: Mapping[int, Params]) -> Tensor:
    outputs = Darknet(job.net, params).outputs(torch.from_numpy(job.input(image)))
    return next(output for each, output in outputs if each is layer)


def _epsilon_fault(
    layer: Layer, params: Mapping[int, Params], about: Description, drift: float
) -> Difference:
    """Describe how the fork's batch norm divides otherwise than the model's."""
    epsilons = {f"{own.eps:g}" for own in params.values() if own.normalised}
    message = (
        f"{layer.place()}: the layout is right, but {about.fork.title} divides by "
        f"{about.fork.norm_divisor(about.cuda)} and the model by "
        f"sqrt(variance + {listed(sorted(epsilons))}). "
        f"That changes a filter's gain by up to {drift:.2%}."
    )
    fix = "Convert without --verbatim, which allows for it."
    return Difference(Cause.BN_EPS, layer.index, message, fix)


def _engine_fault(bad: BadLayer, net: Network, fork: Fork, evidence: str) -> Difference:
    """Blame the engine, with the fix for its default build's fault if this is one."""
    layer = bad.layer
    fix = "Deploy on another engine, or avoid this layer."
    # NaN where PyTorch has none shows that the input was large enough.
    exponents = {layer.index: LARGEST_EXPONENT} if np.isnan(bad.found).any() else {}
    for fault in build_faults(net, fork, exponents):
        if fault.layer == layer.index:
            fix = fault.fix
    message = (
        f"{layer.place()}: the file is right, and this is the doing of {fork.title}, which "
        f"computes the layer differently from darknet's definition. {evidence}"
    )
    return Difference(Cause.ENGINE, layer.index, message, fix)


def _evidence(bad: BadLayer, tolerance: float) -> str:
    """Say how many channels differ, and give the worst value."""
    if bad.expected.size != bad.found.size:
        return f"Expected {dims(bad.expected.shape[1:])} values, found {bad.found.size:,}."
    expected = bad.expected.reshape(bad.layer.shape[0], -1)
    found = bad.found.reshape(expected.shape)
    gaps = np.nan_to_num(np.abs(found - expected), nan=np.inf)
    channel, cell = np.unravel_index(gaps.argmax(), gaps.shape)
    count = (gaps.max(1) > tolerance * np.ptp(expected)).sum()
    return (
        f"{count} of {len(gaps)} channels differ; the worst value, in channel {channel}, is "
        f"{found[channel, cell]:.6g} where PyTorch has {expected[channel, cell]:.6g}."
    )
