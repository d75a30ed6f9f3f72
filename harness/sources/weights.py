"""A .weights file with no checkpoint. Both sides read it, so only the audit can judge it."""

from collections.abc import Sequence
from pathlib import Path

from harness.causes import Cause, Difference
from harness.checkpoint.audit import audit
from harness.formats.fit import misfit, read_params, unusable
from harness.formats.network import Network
from harness.formats.params import Arrays, Params
from harness.formats.weights import WeightsFile
from harness.sources.source import Source


def _from_hwio(a: Arrays) -> Arrays:
    if "kernel" not in a or a["kernel"].ndim != 4:
        return a
    n, c, h, w = a["kernel"].shape
    return a | {"kernel": a["kernel"].reshape(h, w, c, n).transpose(3, 2, 0, 1).copy()}


def _gamma_first(a: Arrays) -> Arrays:
    return a | {"gamma": a["beta"], "beta": a["gamma"]} if "gamma" in a else a


# Mistakes that spoil every layer, which would otherwise look like untrained weights.
_READINGS = (
    (Cause.KERNEL_LAYOUT, "its kernels are read in HWIO order", _from_hwio),
    (Cause.BN_ORDER, "beta and gamma change places", _gamma_first),
)


def from_weights(file: WeightsFile, net: Network, images: Sequence[Path]) -> Source:
    if fault := misfit(file, net) or unusable(file, net):
        return Source(net, {}, differences=[fault])
    params = read_params(file, net)
    result, fix = audit(net, params, list(params), images), "Convert the checkpoint again."
    problem = result.problem
    if result.params:
        first = net.layers[min(result.params)]
        message = f"{first.place()}: its batch-norm statistics belong to another layer."
        problem = Difference(Cause.LAYERS_SWAPPED, first.index, message, fix)
    for cause, how, undo in _READINGS if result.state in ("wrong", "cannot-tell") else ():
        other = {i: Params(undo(p.arrays)) for i, p in params.items()}
        if audit(net, other, [], images).state == "confirmed":
            message = f"{file.path}: its batch-norm statistics fit only if {how}."
            problem = Difference(cause, net.weighted[0].index, message, fix)
    source = Source(net, params, audit="wrong" if problem else result.state)
    source.notes.append(
        "With no checkpoint and no --model, PyTorch read the same file. That proves that darknet "
        "runs it as the cfg says, and not that it equals any trained model."
    )
    if problem:
        source.differences.append(problem)
    else:
        source.notes.append(f"Audit: {result.state}; {result.message}.")
    return source
