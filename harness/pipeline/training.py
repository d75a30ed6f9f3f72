"""Make a source's cfg and tensors fit for training. Its function stays the same."""

from harness.formats.network import Network
from harness.formats.training import helper_layers, require_trainable, with_training_cfg
from harness.pipeline.request import Request
from harness.sources.source import Source
from harness.tracing.heads.loaded import loaded_cfgs
from harness.verify.kernel_scale import at_training_scale


def prepare_for_training(source: Source, request: Request) -> None:
    """Give the source a cfg for training, and kernels at the scale that training expects."""
    loaded = loaded_cfgs(source.binding.model.module) if source.binding else {}
    for net in loaded.values():
        require_trainable(net)
    # An export has decided on its [softmax] already, as the user asked.
    source.net, source.params, notes = with_training_cfg(
        source.net, source.params, _helpers(source, loaded), adds_softmax=not source.drafted
    )
    source.notes += notes
    if not request.verbatim:
        source.params, notes = at_training_scale(source.net, source.params, request.tolerance)
        source.notes += notes


def _helpers(source: Source, loaded: dict[str, Network]) -> set[int]:
    """The layers that hold none of the model's own tensors."""
    titled = helper_layers(source.net)
    paths = [f"{path}.{index}" for path, net in loaded.items() for index in helper_layers(net)]
    found = set()
    for index, params in source.params.items():
        module = params.key.rpartition(".")[0]
        # A tensor of the model itself has no module to name, and so has a helper's title.
        is_titled = index in titled and bool(module)
        was_helper = any(f"{module}.".startswith(f"{path}.") for path in paths)
        if not params.keys or is_titled or was_helper:
            found.add(index)
    return found
