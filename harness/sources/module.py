"""The user's own module as a source. Its graph says which tensors belong to which layer."""

from typing import TYPE_CHECKING

from harness.causes import Cause, Difference
from harness.checkpoint.load import Checkpoint, load_checkpoint
from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.formats.ignored_class import FIRST_CLASS, is_always_sure
from harness.formats.network import Network
from harness.formats.params import Params
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.model import Model, open_module

if TYPE_CHECKING:
    from harness.formats.weights import WeightsFile
    from harness.tracing.bind import Binding
    from harness.tracing.evidence import BoxEvidence
    from harness.tracing.record import Trace


def open_model(request: SourceRequest) -> tuple[Model, Checkpoint | None]:
    if request.model is None:
        raise BadInput("Expected --model MODULE:FACTORY, found none.")
    checkpoint = load_checkpoint(request.checkpoint, request.entry) if request.checkpoint else None
    module = open_module(request.model, checkpoint)
    return Model(module, request.mean, request.std, bool(request.bgr)), checkpoint


def from_model(
    model: Model,
    checkpoint: Checkpoint | None,
    net: Network,
    traced: "Trace | None" = None,
    evidence: "BoxEvidence | None" = None,
) -> Source:
    """`traced` and `evidence` save finding them again, for a caller that has them."""
    from harness.tracing.bind import bind

    binding = bind(model, net, traced, evidence)
    params = {layer.index: binding.params[layer.index] for layer in net.weighted}
    source = Source(net, params, checkpoint, binding, differences=binding.differences)
    for fact in (Fact.ORDER, Fact.WIRING, Fact.ACTIVATIONS):
        source.claim(fact, Basis.PROVEN, "traced in the model's forward pass")
    for claim in binding.claims:
        source.claim(claim.fact, claim.basis, claim.detail)
    if checkpoint:
        source.notes += checkpoint.notes
    source.notes += _notes(binding)
    return source


def _notes(binding: "Binding") -> list[str]:
    notes = []
    if binding.reversed:
        notes.append(
            f"The model concatenates in another order than layers {listed(binding.reversed, 20)}. "
            "The kernels that read them are permuted to match."
        )
    if binding.repairs:
        notes.append(
            "The model scores a box by objectness alone. So that darknet does too, the class "
            f"output of layers {listed(sorted(binding.repairs))} is fixed at 1."
        )
    if binding.decoder and binding.decoder.best_class_only:
        notes.append(
            "The model keeps each box's best class. Darknet reports every class that is above "
            "the threshold."
        )
    return notes


def unrepaired_classes(source: Source, file: "WeightsFile") -> list[Difference]:
    """Where a file from another converter keeps the class output that the model ignores."""
    differences = []
    for index in source.binding.repairs if source.binding else ():
        layer = source.net.layers[index]
        anchors_count = layer.shape[0] // (FIRST_CLASS + 1)
        if file.holds(layer) and not is_always_sure(Params(file.arrays(layer)), anchors_count):
            message = (
                f"{file.path}, {layer}: the model scores a box by objectness alone. Darknet "
                "multiplies that by this layer's class output, which was never trained."
            )
            fix = "Write the file with `convert --model`, which fixes that output at 1."
            differences.append(Difference(Cause.CLASS_IGNORED, index, message, fix))
    return differences
