"""A .weights file with no checkpoint. Both sides read it, so only the audit can judge it."""

from collections.abc import Sequence
from pathlib import Path

from harness.causes import Cause, Difference
from harness.checkpoint.audit import State, audit
from harness.facts import Basis, Fact
from harness.formats.fit import misfit, read_params, unusable
from harness.formats.network import Network
from harness.formats.params import Arrays, Params
from harness.formats.weights import WeightsFile
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.heads import untrained_heads
from harness.sources.statistics.input_range import weigh_input_range
from harness.sources.statistics.order import weigh_order
from harness.sources.statistics.weigh import weigh_heads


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


def from_weights(
    file: WeightsFile, net: Network, images: Sequence[Path], trust_cfg: bool = False
) -> Source:
    if fault := misfit(file, net) or unusable(file, net):
        return Source(net, {}, differences=[fault])
    source = Source(net, read_params(file, net))
    source.notes.append(
        "With no checkpoint and no --model, PyTorch read the same file. That proves that darknet "
        "runs it as the cfg says, and not that it equals any trained model."
    )
    source.claim(Fact.ORDER, Basis.GIVEN, "as the .weights file has it")
    found = audit(net, source.params, images)
    misfits = found.bench and found.state in (State.WRONG, State.CANNOT_TELL)
    if misfits and (fault := _misreading(file, source, images)):
        source.audit = State.WRONG
        source.differences.append(fault)
        return source
    request = SourceRequest(trust_cfg=trust_cfg, images=tuple(images))
    weigh_order(source, request, found)
    if source.audit == State.WRONG:
        return source
    scaling = Scaling.stated(request, net.shape[0])
    weigh_input_range(source, request, scaling, may_ask=False)
    if found.bench and source.audit == State.CONFIRMED and not trust_cfg:
        source.differences += untrained_heads(net, found.bench, str(file.path))
    weigh_heads(source, request, found.bench, scaling)
    return source


def _misreading(file: WeightsFile, source: Source, images: Sequence[Path]) -> Difference | None:
    for cause, how, undo in _READINGS:
        other = {index: Params(undo(params.arrays)) for index, params in source.params.items()}
        if audit(source.net, other, images).state == State.CONFIRMED:
            message = f"{file.path}: its batch-norm statistics fit only if {how}."
            first = source.net.weighted[0].index
            return Difference(cause, first, message, "Convert the checkpoint again.")
    return None
