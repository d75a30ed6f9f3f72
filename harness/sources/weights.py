"""A .weights file with no checkpoint. Both sides read it, so only the audit can judge it."""

from collections.abc import Sequence
from pathlib import Path

from harness.causes import Cause, Difference
from harness.checkpoint.audit import State, audit
from harness.facts import Basis, Fact
from harness.formats.layer import KERNEL_AXES
from harness.formats.network import Network
from harness.formats.params import Arrays, Params
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params, unusable, weights_mismatch
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.examine import examine_heads
from harness.sources.statistics.heads import untrained_heads
from harness.sources.statistics.input_range import examine_input_range
from harness.sources.statistics.order import examine_order


def _from_hwio(arrays: Arrays) -> Arrays:
    """Read a kernel as TensorFlow stores it: by height, width, input and output."""
    if "kernel" not in arrays or arrays["kernel"].ndim != KERNEL_AXES:
        return arrays
    filters, channels, height, width = arrays["kernel"].shape
    as_stored = arrays["kernel"].reshape(height, width, channels, filters)
    return arrays | {"kernel": as_stored.transpose(3, 2, 0, 1).copy()}


def _gamma_first(arrays: Arrays) -> Arrays:
    """Read a batch norm in PyTorch's order, with gamma before beta."""
    if "gamma" not in arrays:
        return arrays
    return arrays | {"gamma": arrays["beta"], "beta": arrays["gamma"]}


# Mistakes that spoil every layer, which would otherwise look like untrained weights.
_READINGS = (
    (Cause.KERNEL_LAYOUT, "its kernels are read in HWIO order", _from_hwio),
    (Cause.BN_ORDER, "beta and gamma change places", _gamma_first),
)


def from_weights(
    file: WeightsFile, net: Network, images: Sequence[Path], trust_cfg: bool = False
) -> Source:
    """Read the file as the cfg says, and look in its statistics for a converter's mistakes."""
    if fault := weights_mismatch(file, net) or unusable(file, net):
        return Source(net, {}, differences=[fault])
    source = Source(net, read_params(file, net))
    source.notes.append(
        "With no checkpoint and no --model, PyTorch read the same file. That proves that darknet "
        "runs it as the cfg says, and not that it equals any trained model."
    )
    source.claim(Fact.ORDER, Basis.GIVEN, "as the .weights file has it")
    audited = audit(net, source.params, images)
    is_unconfirmed = audited.run and audited.state in (State.WRONG, State.CANNOT_TELL)
    if is_unconfirmed and (fault := _misreading(file, source, images)):
        source.audit = State.WRONG
        source.differences.append(fault)
        return source
    request = SourceRequest(trust_cfg=trust_cfg, images=tuple(images))
    examine_order(source, request, audited)
    if source.audit == State.WRONG:
        return source
    scaling = Scaling.stated(request, net.shape[0])
    examine_input_range(source, request, scaling, may_ask=False)
    if audited.run and source.audit == State.CONFIRMED and not trust_cfg:
        source.differences += untrained_heads(net, audited.run, str(file.path))
    examine_heads(source, request, audited.run, scaling)
    return source


def _misreading(file: WeightsFile, source: Source, images: Sequence[Path]) -> Difference | None:
    """Return the mistake whose undoing makes the batch-norm statistics fit, if there is one."""
    for cause, how, undo in _READINGS:
        other = {index: Params(undo(params.arrays)) for index, params in source.params.items()}
        if audit(source.net, other, images).state == State.CONFIRMED:
            message = f"{file.path}: its batch-norm statistics fit only if {how}."
            first = source.net.weighted[0].index
            return Difference(cause, first, message, "Convert the checkpoint again.")
    return None
