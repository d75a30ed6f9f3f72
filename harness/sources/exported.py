"""What `export` did to a model's tensors, which a checkpoint of that model does not show.

The cfg's comments record it, so that converting a later checkpoint cannot silently lose it.
"""

from harness.causes import Cause, Difference
from harness.errors import BadInput
from harness.formats.editing import marks, title, with_marks
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.class_repair import fix_lone_class
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source

_FOLDED = "more is folded into it"
_CLASS_IGNORED = "the model ignores its class"
_WRITTEN_WITH = "written with "


def with_record(source: Source, request: SourceRequest) -> Network:
    assert source.binding
    found: dict[int, list[str]] = {index: [] for index, own in source.params.items() if own.keys}
    for index, own in found.items():
        if source.binding.nodes[index].altered:
            own.append(_FOLDED)
        if index in source.sure_classes:
            own.append(_CLASS_IGNORED)
    if found and (options := _input_options(source, request)):
        found[min(found)].append(_WRITTEN_WITH + options)
    return with_marks(source.net, found)


def heed_input_options(source: Source, request: SourceRequest) -> None:
    stated = _input_options(source, request)
    for layer in _the_models_layers(source):
        recorded = _recorded_options(source.net, layer)
        if recorded and recorded != stated and not request.trust_cfg:
            message = (
                f"{layer.place()}: this cfg was exported for a model that needs {recorded}, and "
                f"this run has {stated or 'none of those'}."
            )
            fix = f"Pass {recorded}. If the model's input has changed since, export it again."
            source.differences.append(Difference(Cause.NORMALISATION, layer.index, message, fix))


def heed_folding(source: Source, with_implicit: set[int]) -> None:
    """Without a module, only the input options and a checkpoint's implicit tensors are folded."""
    net = source.net
    for layer in _the_models_layers(source):
        is_redone = layer.index in with_implicit or _recorded_options(net, layer)
        if _FOLDED in marks(net, layer) and not is_redone:
            raise BadInput(
                f"{layer.place()}: `export` folded more of the model into this layer than the "
                f"tensors of {title(net, layer)}. Pass --model."
            )
    if any(_CLASS_IGNORED in marks(net, layer) for layer in net.weighted):
        fix_lone_class(source, "the model that this cfg was exported from")


def _the_models_layers(source: Source) -> list[Layer]:
    """Tensors under other keys were made from the exported weights, and hold it all."""
    found = []
    for layer in source.net.weighted:
        module = source.params[layer.index].key.rpartition(".")[0]
        named = title(source.net, layer)
        if module.endswith(named) or named.endswith(module):
            found.append(layer)
    return found


def _recorded_options(net: Network, layer: Layer) -> str:
    found = (mark for mark in marks(net, layer) if mark.startswith(_WRITTEN_WITH))
    return next(found, "").removeprefix(_WRITTEN_WITH)


def _input_options(source: Source, request: SourceRequest) -> str:
    """In one spelling, whichever the user had."""
    stated = Scaling.stated(request, source.net.shape[0])
    options = []
    for name, values, neutral in (("--mean", stated.mean, 0), ("--std", stated.std, 1)):
        if (values != neutral).any():
            options.append(f"{name} {','.join(f'{value:.6g}' for value in values)}")
    return " ".join([*options, "--bgr"] if request.bgr else options)
