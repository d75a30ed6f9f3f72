"""The user's own module as a source. Its graph says which tensors belong to which layer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from harness.checkpoint.load import Checkpoint, load_checkpoint
from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.formats.layer import Shape
from harness.formats.network import Network
from harness.sources.class_repair import fix_lone_class
from harness.sources.rebuilt import rebuilt_module, require_running, with_own_scaling
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.recording.model import Model, batch_norms, open_module

if TYPE_CHECKING:
    from harness.tracing.heads.evidence import BoxEvidence
    from harness.tracing.matching.bind import Binding
    from harness.tracing.recording.record import Trace


@dataclass(frozen=True)
class OpenModule:
    """The user's module, from --model or rebuilt from the checkpoint."""

    module: nn.Module
    checkpoint: Checkpoint | None
    notes: tuple[str, ...] = ()

    def read(
        self,
        request: SourceRequest,
        shape: Shape,
        read: Callable[[Model, SourceRequest], Source],
        has_fallback: bool = False,
    ) -> Source:
        """Hand `read` the model, with the input scaling that applies to it.

        With `has_fallback`, a rebuilt model that does not run raises CannotRebuild.
        """

        def read_as(wanted: SourceRequest) -> Source:
            return read(Model(self.module, wanted.mean, wanted.std, bool(wanted.bgr)), wanted)

        if self.checkpoint and request.model is None:
            require_running(self.module, self.checkpoint, shape, has_fallback)
            source = with_own_scaling(read_as, request, self.module, self.checkpoint, shape[0])
        else:
            source = read_as(request)
        source.notes[:0] = self.notes
        return source


def requested_checkpoint(request: SourceRequest) -> Checkpoint | None:
    return load_checkpoint(request.checkpoint, request.entry) if request.checkpoint else None


def open_model(request: SourceRequest, checkpoint: Checkpoint | None) -> OpenModule:
    notes: tuple[str, ...] = ()
    if request.model is not None:
        module = open_module(request.model, checkpoint)
    elif checkpoint:
        module, note = rebuilt_module(checkpoint, request.code)
        notes = (note,)
    else:
        raise BadInput("Expected a checkpoint or --model, found neither.")
    if request.bn_eps:
        module = _with_eps(module, request.bn_eps)
    return OpenModule(module, checkpoint, notes)


def _with_eps(module: nn.Module, eps: float) -> nn.Module:
    """So that both sides compute with --bn-eps. The user's own module stays as it is."""
    if all(norm.eps == eps for norm in batch_norms(module)):
        return module
    module = copy.deepcopy(module)
    for norm in batch_norms(module):
        norm.eps = eps
    return module


def from_model(
    model: Model,
    checkpoint: Checkpoint | None,
    net: Network,
    traced: "Trace | None" = None,
    evidence: "BoxEvidence | None" = None,
) -> Source:
    """`traced` and `evidence` save finding them again, for a caller that has them."""
    from harness.tracing.matching.bind import bind

    binding = bind(model, net, traced, evidence)
    params = {layer.index: binding.params[layer.index] for layer in net.weighted}
    source = Source(net, params, checkpoint, binding, differences=binding.differences)
    for fact in (Fact.ORDER, Fact.WIRING, Fact.GEOMETRY, Fact.ACTIVATIONS):
        source.claim(fact, Basis.PROVEN, "traced in the model's forward pass")
    for claim in binding.claims:
        source.claim(claim.fact, claim.basis, claim.detail)
    if checkpoint:
        source.notes += checkpoint.notes
    source.notes += _notes(binding)
    if binding.decoder and binding.decoder.scores.ignores_class:
        fix_lone_class(source, "the model")
    return source


def _notes(binding: "Binding") -> list[str]:
    notes = []
    if binding.reversed:
        notes.append(
            f"The model concatenates in another order than layers {listed(binding.reversed, 20)}. "
            "The kernels that read them are permuted to match."
        )
    if binding.decoder and binding.decoder.best_class_only:
        notes.append(
            "The model keeps each box's best class. Darknet reports every class that is above "
            "the threshold."
        )
    return notes
