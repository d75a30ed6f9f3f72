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
from harness.sources.rebuilt import read_with_recorded_scaling, rebuilt_module, require_running
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.recording.model import Model, batch_norms, open_module

if TYPE_CHECKING:
    from harness.tracing.heads.evidence import BoxEvidence
    from harness.tracing.matching.bind import Binding
    from harness.tracing.recording.record import Trace

_MOST_LISTED_LAYERS = 20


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
        """Call `read` on the model, with the input scaling that applies to it.

        `has_fallback` says that the caller can do without the model's code. A rebuilt model that
        does not run then raises CannotRebuild.
        """

        def read_with(wanted: SourceRequest) -> Source:
            return read(Model(self.module, wanted.mean, wanted.std, bool(wanted.bgr)), wanted)

        if self.checkpoint and request.model is None:
            require_running(self.module, self.checkpoint, shape, has_fallback)
            source = read_with_recorded_scaling(
                read_with, request, self.module, self.checkpoint, shape
            )
        else:
            source = read_with(request)
        source.notes = [*self.notes, *source.notes]
        return source


def requested_checkpoint(request: SourceRequest) -> Checkpoint | None:
    return load_checkpoint(request.checkpoint, request.entry) if request.checkpoint else None


def open_model(request: SourceRequest, checkpoint: Checkpoint | None) -> OpenModule:
    """Build the module that --model names, or else rebuild the checkpoint's pickled model."""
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
    """Return the module with --bn-eps in its batch norms, as a copy if that changes any."""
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
    """Match the model's graph to the cfg, and take each layer's tensors from it.

    A caller that already has `traced` and `evidence` passes them, to save finding them again.
    """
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
    """Tell the user where the files will work otherwise than the model, with no fault."""
    notes = []
    if binding.reversed:
        layers = listed(binding.reversed, _MOST_LISTED_LAYERS)
        notes.append(
            f"The model concatenates in another order than layers {layers}. "
            "The kernels that read them are permuted to match."
        )
    if binding.decoder and binding.decoder.best_class_only:
        notes.append(
            "The model keeps each box's best class. Darknet reports every class that is above "
            "the threshold."
        )
    return notes
