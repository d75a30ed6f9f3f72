"""Name the cause of a failed check. What the bytes or the graphs prove comes first."""

from collections.abc import Mapping

import numpy as np
import torch

from harness.causes import Cause, Difference
from harness.console import listed
from harness.engines.job import Description, Job
from harness.forks.builds import LARGEST_EXPONENT, build_faults
from harness.forks.fork import Fork
from harness.forks.support import misreadings
from harness.formats.fit import misfit
from harness.formats.layer import dims
from harness.formats.network import Network
from harness.formats.params import Params
from harness.formats.weights import WeightsFile
from harness.reference.module import Darknet
from harness.verify.compare import BadLayer, layer_error
from harness.verify.faults import first_fault
from harness.verify.tally import Tally


def file_fault(file: WeightsFile, net: Network, params: Mapping[int, Params]) -> Difference | None:
    size = misfit(file, net)
    if size and size.cause in (Cause.HEADER, Cause.HALF_PRECISION):
        return size
    fault = first_fault(file, net, params)
    if size and fault and fault.cause in (Cause.UNKNOWN, Cause.WRONG_FILTER):
        return Difference(size.cause, fault.layer, f"{size.message} {fault.message}", size.fix)
    if size and size.cause == Cause.PARTIAL_FILE and not fault:
        return Difference(Cause.SHORT_FILE, size.layer, size.message, size.fix)
    return fault or size


def as_engine_reads(params: Mapping[int, Params], about: Description) -> dict[int, Params]:
    return {i: about.fork.as_read(p, about.cuda) for i, p in params.items()}


@np.errstate(all="ignore")
def explain(
    bad: BadLayer,
    job: Job,
    file: WeightsFile,
    params: Mapping[int, Params],
    about: Description,
    tolerance: float,
) -> Difference:
    """For a layer whose output differs although the bytes and the graphs agree."""
    net, layer, title = job.net, bad.layer, about.fork.title
    for problem in misreadings(net, about.fork):
        if problem.layer == layer.index:
            return problem
    if not np.isfinite(bad.expected).all():
        message = (
            f"{layer.place()}: PyTorch's own output holds NaN or infinity, which proves nothing."
        )
        return Difference(
            Cause.NOT_FINITE, layer.index, message, "Check the weights and the images."
        )
    read = as_engine_reads({x.index: Params(file.arrays(x)) for x in net.weighted}, about)
    with torch.no_grad():
        outputs = Darknet(net, read).outputs(torch.from_numpy(job.input(bad.image)))
        simulated = next(y for x, y in outputs if x is layer)
    evidence = _evidence(bad, tolerance)
    off = layer_error(simulated, bad.found)
    gap = layer_error(torch.from_numpy(bad.expected), bad.found)
    if off < gap / 2 and (drift := gain_drift(net, read, params, layer.index)) > tolerance / 10:
        eps = listed(sorted({f"{p.eps:g}" for p in params.values() if p.normalised}))
        message = (
            f"{layer.place()}: the layout is right, but {title} divides by "
            f"{about.fork.norm_divisor(about.cuda)} and the model by sqrt(variance + {eps}). "
            f"That changes a filter's gain by up to {drift:.2%}."
        )
        return Difference(
            Cause.BN_EPS, layer.index, message, "Convert without --verbatim, which allows for it."
        )
    if off >= gap / 2 and about.name in ("opencv", "external"):
        fix = "Deploy on another engine, or avoid this layer."
        # NaN where PyTorch has none shows that the input was large enough.
        exponents = {layer.index: LARGEST_EXPONENT} if np.isnan(bad.found).any() else {}
        for fault in build_faults(net, about.fork, exponents):
            if fault.layer == layer.index:
                fix = fault.fix
        message = (
            f"{layer.place()}: the file is right, and this is the doing of {title}, which computes "
            f"the layer differently from darknet's definition. {evidence}"
        )
        return Difference(Cause.ENGINE, layer.index, message, fix)
    message = f"{layer.place()}: the output differs, and no known cause fits. {evidence}"
    return Difference(
        Cause.UNKNOWN,
        layer.index,
        message,
        "If the error is as small as rounding, raise --tolerance.",
    )


def gain_drift(
    net: Network, read: Mapping[int, Params], params: Mapping[int, Params], last: int
) -> float:
    drift = 0.0
    for layer in net.weighted:
        if layer.index <= last and params[layer.index].normalised and "kernel" in layer.arrays:
            found, wanted = (
                np.abs(p[layer.index].fused().arrays["kernel"]).reshape(layer.shape[0], -1).max(1)
                for p in (read, params)
            )
            live = wanted > 1e-4 * wanted.max()
            drift = max(drift, float(np.abs(found[live] / wanted[live] - 1).max(initial=0)))
    return drift


def _evidence(bad: BadLayer, tolerance: float) -> str:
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


def explain_boxes(net: Network, tally: Tally, fork: Fork, own_decoder: bool) -> Difference:
    """For boxes that differ although no layer does."""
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
