"""Take the layers that were not chosen from the model that --rest names."""

from dataclasses import replace

from harness.console import listed
from harness.errors import BadInput
from harness.formats.training import helper_layers
from harness.pipeline.adapting.reading import StoredModel
from harness.pipeline.adapting.request import AdaptRequest
from harness.surgery import network
from harness.surgery.class_channels import class_layers


def with_rest(model: StoredModel, rest: StoredModel, request: AdaptRequest) -> StoredModel:
    """Fill in the layers that the model lacks. The class names go with the layers that score."""
    taken = rest.params.keys() - model.params.keys()
    if request.channel_order is not None and not request.into:
        first_layers = {layer.index for layer in network.first_convolutions(model.net)}
        _require_own("--channel-order", first_layers & taken)
    scoring = class_layers(model.net)
    if request.keep_classes is not None:
        _require_own("--keep-classes", scoring & taken)

    model = replace(model, params=rest.params | model.params)
    are_names_stated = request.names or request.new_names
    has_names = len(rest.names) == model.net.classes
    learnt = scoring - helper_layers(model.net) or scoring
    if learnt <= taken and has_names and not are_names_stated and rest.names != model.names:
        note = "The class names are those of --rest, which gives the class scores."
        return replace(model, names=rest.names, notes=[*model.notes, note])
    return model


def _require_own(option: str, replaced: set[int]) -> None:
    """Refuse an option whose work on these layers would be lost."""
    if replaced:
        raise BadInput(
            f"{option} changes the source's layers {listed(sorted(replaced))}, and those would "
            "come unchanged from --rest. Join the two models first, and then adapt the result."
        )
