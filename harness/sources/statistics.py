"""Settle the order, the wiring, the epsilon and the input scaling by the batch norms."""

from collections.abc import Sequence
from pathlib import Path

from harness.console import listed
from harness.errors import BadInput
from harness.formats.network import Network
from harness.sources import epsilon
from harness.sources.request import SourceRequest
from harness.sources.source import Source


def weigh_statistics(source: Source, request: SourceRequest) -> None:
    net, checkpoint = source.net, source.checkpoint
    reason, other = epsilon.settle_eps(source, request.bn_eps)
    if checkpoint and not source.binding:
        is_v7 = any(key.endswith(".implicit") for key in checkpoint.tensors)
        if source.movable or is_v7:
            doubt = "YOLOv7 concatenates in another order" if is_v7 and source.movable else ""
            _audit(source, net, source.movable, source.doubt or doubt, request.images)
    _note_eps(source, f"{reason}. {epsilon.effect(net, source.params, other)}" if other else reason)


def _audit(
    source: Source, net: Network, movable: list[int], doubt: str, images: Sequence[Path]
) -> None:
    from harness.checkpoint.audit import audit

    source.require_finite(net.weighted)
    result = audit(net, source.params, movable, images)
    source.params.update(result.params)
    source.audit = result.state
    if result.problem:
        source.differences.append(result.problem)
    elif result.state != "cannot-tell":
        source.notes.append(f"Audit: {result.state}; {result.message}.")
    elif doubt and source.checkpoint:
        raise BadInput(
            f"{source.checkpoint.path}: cannot tell which tensors belong to which layer: {doubt}, "
            f"and {result.message}. Pass --model, or place the layers with --mapping."
        )
    else:
        source.notes.append(
            f"Audit: cannot tell whether the order is right, because {result.message}. "
            "--model proves it."
        )


def _note_eps(source: Source, reason: str) -> None:
    if values := sorted({p.eps for p in source.params.values() if p.normalised}):
        source.notes.append(f"Batch-norm epsilon {listed([f'{v:g}' for v in values])}: {reason}.")
