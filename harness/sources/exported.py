"""Record in a cfg's comments what `export` did to a model's tensors, and read that back.

A checkpoint of the model does not show it, so converting a later one would silently lose it.
"""

import re

from harness.causes import Cause, Difference
from harness.errors import BadInput
from harness.formats.editing import marks, title, with_marks
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS
from harness.sources.class_repair import fix_lone_class
from harness.sources.refilling import layers_needing_the_model
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source

# The marks, as they stand in the comment above a layer. Exported cfgs depend on these words.
_FOLDED = "more is folded into it"
_NEEDS_MODEL = "only the model can fill it"
_CLASS_IGNORED = "the model ignores its class"
_WRITTEN_WITH = "written with "
_EPSILON = re.compile(r"epsilon (\d(?:\.\d{1,20})?(?:e-\d\d)?)")


def with_export_marks(source: Source, request: SourceRequest) -> Network:
    """Return the drafted network, with a mark on each layer whose tensors the export changed."""
    assert source.binding
    by_layer: dict[int, list[str]] = {}
    needing_the_model = layers_needing_the_model(source, request)
    for index, params in source.params.items():
        if not params.keys:  # a layer that we added
            continue
        by_layer[index] = []
        if index in needing_the_model:
            by_layer[index].append(_NEEDS_MODEL)
        elif source.binding.nodes[index].altered:
            by_layer[index].append(_FOLDED)
        if params.normalised and params.eps != DARKNET_EPS:  # which is also PyTorch's default
            by_layer[index].append(f"epsilon {params.eps:g}")
        if index in source.sure_classes:
            by_layer[index].append(_CLASS_IGNORED)
    if by_layer and (options := _input_options(source, request)):
        first_layer = min(by_layer)
        by_layer[first_layer].append(_WRITTEN_WITH + options)
    return with_marks(source.net, by_layer)


def input_option_differences(source: Source, request: SourceRequest) -> list[Difference]:
    """Compare this run's --mean, --std and --bgr with those that the cfg was exported with."""
    stated = _input_options(source, request)
    differences = []
    for layer in _layers_under_exported_keys(source):
        recorded = _recorded_options(source.net, layer)
        if recorded and recorded != stated and not request.trust_cfg:
            message = (
                f"{layer.place()}: this cfg was exported for a model that needs {recorded}, and "
                f"this run has {stated or 'none of those'}."
            )
            fix = f"Pass {recorded}. If the model's input has changed since, export it again."
            differences.append(Difference(Cause.NORMALISATION, layer.index, message, fix))
    is_applied_twice = stated and built_in_options(source.net) and _has_our_keys(source)
    if is_applied_twice and not request.trust_cfg:
        message = (
            f"{source.net.file}: these tensors were made from its exported weights, which apply "
            f"{built_in_options(source.net)} already."
        )
        fix = f"Leave out {stated}. If you have since trained them on such input, pass --trust-cfg."
        differences.append(Difference(Cause.NORMALISATION, 0, message, fix))
    return differences


def _has_our_keys(source: Source) -> bool:
    """Whether the tensors have the keys of `harness.load`, and the exported model had others."""
    last = source.net.weighted[-1]
    is_ours = source.params[last.index].key.startswith(f"layers.{last.index}.")
    return is_ours and last not in _layers_under_exported_keys(source)


def built_in_options(net: Network) -> str:
    """Return the input options that the weights of this exported cfg apply already, if any."""
    return next(filter(None, (_recorded_options(net, layer) for layer in net.weighted)), "")


def exported_epsilons(source: Source) -> dict[int, float]:
    """Return each layer's epsilon in the exported model, where that was not the default."""
    found = {}
    for layer in _layers_under_exported_keys(source):
        for mark in marks(source.net, layer):
            if recorded := _EPSILON.fullmatch(mark):
                found[layer.index] = float(recorded[1])
    return found


def repeat_export_changes(source: Source, with_implicit: set[int]) -> None:
    """Change a checkpoint's tensors as the marks say, or refuse if that needs the module.

    Without a module, only the input options and YOLOv7's implicit tensors can be folded in.
    `with_implicit` holds the layers that had such tensors.
    """
    net = source.net
    from_the_model = _layers_under_exported_keys(source)
    for layer in net.weighted if from_the_model else ():
        if _NEEDS_MODEL in marks(net, layer):
            raise BadInput(
                f"{layer.place()}: the model's `forward` changes this layer's tensors or its "
                "input, which a checkpoint does not show. Pass --model."
            )
    for layer in from_the_model:
        is_redone = layer.index in with_implicit or _recorded_options(net, layer)
        if _FOLDED in marks(net, layer) and not is_redone:
            raise BadInput(
                f"{layer.place()}: `export` folded more of the model into this layer than the "
                f"tensors of {title(net, layer)}. Pass --model."
            )
    if any(_CLASS_IGNORED in marks(net, layer) for layer in net.weighted):
        fix_lone_class(source, "the model that this cfg was exported from")


def _layers_under_exported_keys(source: Source) -> list[Layer]:
    """Return the layers whose tensors come from the module that their comment names.

    Tensors under other keys were made from the exported weights, so they hold every change.
    """
    found = []
    for layer in source.net.weighted:
        module = source.params[layer.index].key.rpartition(".")[0]
        named = title(source.net, layer)
        if module.endswith(named) or named.endswith(module):
            found.append(layer)
    return found


def _recorded_options(net: Network, layer: Layer) -> str:
    """Return the input options that this layer's comment records, or an empty string."""
    for mark in marks(net, layer):
        if mark.startswith(_WRITTEN_WITH):
            return mark.removeprefix(_WRITTEN_WITH)
    return ""


def _input_options(source: Source, request: SourceRequest) -> str:
    """Return --mean, --std and --bgr in a standard form, so that equal values give equal text."""
    stated = Scaling.stated(request, source.net.shape[0])
    options = []
    for name, values, neutral in (("--mean", stated.mean, 0), ("--std", stated.std, 1)):
        if (values != neutral).any():
            options.append(f"{name} {','.join(f'{value:.6g}' for value in values)}")
    if request.bgr:
        options.append("--bgr")
    return " ".join(options)
