"""Read the model to adapt. A .weights file is read without torch where that is possible."""

from dataclasses import dataclass, field, replace

from harness.errors import BadInput
from harness.facts import Basis, Claim
from harness.files import StrPath
from harness.formats.names import Names, find_names
from harness.formats.network import Network
from harness.formats.params import Params, is_scaled_up, stored
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.pipeline.adapting.classes import is_class_number
from harness.pipeline.adapting.request import AdaptRequest
from harness.sources.request import SourceRequest


@dataclass(frozen=True)
class StoredModel:
    """A network with its arrays as darknet stores them."""

    net: Network
    params: dict[int, Params]
    names: list[str] = field(default_factory=list)  # the model's own
    notes: list[str] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    letterboxed: str = ""  # as in `Source`


def read_model(
    request: SourceRequest, net: Network, for_training: bool, keeps_bytes: bool = False
) -> StoredModel:
    """Read a .weights file, a checkpoint or a module.

    With `keeps_bytes`, a .weights file's arrays stay untouched even if they suit training badly.
    """
    file = request.checkpoint
    if file is not None and not is_checkpoint(file):
        return _from_weights(file, net, for_training, keeps_bytes)
    from harness.sources.basis import all_claims
    from harness.sources.read import read_source

    source = read_source(request, net)
    source.require_agreement()
    claims = all_claims(source)
    model = StoredModel(
        source.net, source.params, source.names, source.notes, claims, source.letterboxed
    )
    return _as_stored(_at_training_scale(model) if for_training else model)


def _from_weights(
    file: StrPath, net: Network, for_training: bool, keeps_bytes: bool
) -> StoredModel:
    """Read a .weights file. For training, undo any scaling up, unless its bytes are to be kept."""
    model = StoredModel(net, read_params(WeightsFile(file), net, partial=True))
    if not for_training or not any(map(is_scaled_up, model.params.values())):
        return model
    if keeps_bytes:
        note = (
            f"The kernels of {file} were scaled up for inference, so they will train slowly. "
            "Adapt the checkpoint, or a file that was written with --for-training."
        )
        return replace(model, notes=[note])
    return _as_stored(_at_training_scale(model))


def _at_training_scale(model: StoredModel) -> StoredModel:
    from harness.verify.kernel_scale import at_training_scale

    params, notes = at_training_scale(model.net, model.params)
    return replace(model, params=params, notes=model.notes + notes)


def _as_stored(model: StoredModel) -> StoredModel:
    layers = model.net.layers
    params = {index: Params(stored(layers[index], own)) for index, own in model.params.items()}
    return replace(model, params=params)


def old_names(model: StoredModel, request: AdaptRequest) -> tuple[Names | None, list[str]]:
    """Return the names of the model's classes, and notes for the user.

    A stray file's names would choose classes and be written, so the user must confirm that file.
    """
    names = find_names(model.net, request.names, model.names)
    notes = []
    if names.conflict:
        if not request.source.trust_cfg:
            raise BadInput(str(names.conflict))
        notes.append(f"--trust-cfg overrode this: {names.conflict.message}")
    if not names.file or names.claim.basis != Basis.GUESSED:
        return names, notes
    doubt = (
        f"{names.file} has the right number of names, but nothing says that they are this model's. "
        f"If they are, pass --names {names.file}."
    )
    if request.keep_classes is not None and not all(map(is_class_number, request.keep_classes)):
        raise BadInput(doubt)
    return None, [*notes, doubt]
