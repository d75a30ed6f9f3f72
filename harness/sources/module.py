"""The user's own module as a source. Its graph says which tensors belong to which layer."""

from typing import TYPE_CHECKING

from harness.checkpoint.load import Checkpoint, load_checkpoint
from harness.console import listed
from harness.errors import BadInput
from harness.formats.network import Network
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.model import Model, open_module

if TYPE_CHECKING:
    from harness.tracing.record import Trace


def open_model(request: SourceRequest) -> tuple[Model, Checkpoint | None]:
    if request.model is None:
        raise BadInput("Expected --model MODULE:FACTORY, found none.")
    checkpoint = load_checkpoint(request.checkpoint, request.entry) if request.checkpoint else None
    module = open_module(request.model, checkpoint)
    return Model(module, request.mean, request.std, bool(request.bgr)), checkpoint


def from_model(
    model: Model, checkpoint: Checkpoint | None, net: Network, traced: "Trace | None" = None
) -> Source:
    from harness.tracing.bind import bind

    binding = bind(model, net, traced)
    params = {layer.index: binding.params[layer.index] for layer in net.weighted}
    source = Source(net, params, checkpoint, binding, differences=binding.differences)
    source.notes += checkpoint.notes if checkpoint else []
    if net.heads:
        how = "its own" if binding.decoder else "decoded from its raw heads as the cfg says"
        source.notes.append(f"The model's boxes are {how}.")
    if binding.reversed:
        source.notes.append(
            f"The model concatenates in another order than layers {listed(binding.reversed, 20)}. "
            "The kernels that read them are permuted to match."
        )
    return source
