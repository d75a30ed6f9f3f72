"""A cfg that darknet can train. It keeps its layers' indices, and the rest of its text."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from harness.console import listed
from harness.errors import BadInput
from harness.formats import cfg
from harness.formats.classifier import SOFTMAX_NOTE, gives_logits, has_loss, with_softmax
from harness.formats.editing import is_helper, title
from harness.formats.layer import Layer
from harness.formats.network import Network, parse_network
from harness.formats.params import Params

INFERENCE_TITLE = "For inference only. Training would destroy the layers that decode the boxes."
# A layer's own rate multiplies every term of its update, decay included, in all three darknets.
# dont_update and train_only_bn are read only by GPU code, and not by the original.
_FIXED = {"learning_rate": "0"}
# The settings from here on are a start for fine-tuning, which the user is told of and may edit.
_BATCH = 64
_CLASSIFIER_SUBDIVISIONS = 4
_DETECTOR_SUBDIVISIONS = 8
# Up and down in straight lines, so that the schedule follows max_batches if that is edited.
_SCHEDULE = {
    "learning_rate": "0.001",
    "momentum": "0.9",
    "decay": "0.0005",
    "burn_in": "100",
    "policy": "poly",
    "power": "1",
    "max_batches": "4000",
}
_NORMALISED_CLASSIFIER_RATE = "0.01"  # without batch norms, as in AlexNet, that can diverge
_MOST_ZOOM = 256 / 224  # ImageNet's usual crop. Darknet's default of 2 cuts most objects off


def require_trainable(net: Network) -> None:
    """Refuse a cfg in which `export` added layers that decode the boxes."""
    if INFERENCE_TITLE in net.text:
        raise BadInput(
            f"{net.file}: the model's heads are decoded by added layers, which darknet's loss does "
            "not fit, so darknet cannot train it. Adapt and train the model in PyTorch, and export "
            "it afterwards. To get files for inference now, pass --no-for-training."
        )


def helper_layers(net: Network) -> set[int]:
    """Return the layers whose arrays are constants of an operation, going by their titles."""
    convolutions = (layer for layer in net.weighted if layer.kind == "convolutional")
    return {layer.index for layer in convolutions if is_helper(title(net, layer))}


def with_training_cfg(
    net: Network, params: Mapping[int, Params], helpers: Collection[int], adds_softmax: bool = True
) -> tuple[Network, dict[int, Params], list[str]]:
    """Return the network for training, its arrays, and notes on what changed.

    The network is `net` itself if nothing has to change. `helpers` are layers that must not learn.
    """
    require_trainable(net)
    _require_steady_size(net)
    net, notes = _edited(net, helpers)
    if net.size_limits:
        notes.append(
            f"Do not set random= or change the size: layers {listed(sorted(net.size_limits))} do "
            "not hold at every size."
        )
    if adds_softmax and gives_logits(net):
        net = with_softmax(net)
        notes.append(SOFTMAX_NOTE)
    if not has_loss(net):
        notes.append("The cfg ends in no [softmax], [cost] or head, so darknet has no loss for it.")
    return net, _in_shapes_of(net, params), notes


def _require_steady_size(net: Network) -> None:
    """Refuse random=, with which darknet resizes the network, if a layer has a size limit."""
    if not net.size_limits:
        return
    for section in (net.section, *(head.section for head in net.heads)):
        if section.values.get("random", "0").strip("0."):
            raise BadInput(
                f"{net.file}, line {section.lines['random']}: with random= darknet trains at other "
                f"sizes, and `export` wrote {net.layers[min(net.size_limits)]} for this one. Set "
                "random=0."
            )


def _edited(net: Network, helpers: Collection[int]) -> tuple[Network, list[str]]:
    """Fix the helper layers, replace [connected] layers and complete [net]. Notes say which."""
    unfixed = [net.layers[index] for index in sorted(helpers) if not _is_fixed(net.layers[index])]
    pointwise = [layer for layer in net.weighted if _is_pointwise_matrix(layer)]
    settings = _missing_settings(net)
    notes = []
    if unfixed:
        notes.append(f"Helper layers {_indices(unfixed)} are fixed, with learning_rate=0.")
    if pointwise:
        notes.append(f"Layers {_indices(pointwise)} are 1×1 convolutions, not [connected].")
    if settings:
        pairs = ", ".join(f"{key}={value}" for key, value in settings.items())
        notes.append(f"To start from, [net] has {pairs}.")
    if not notes:
        return net, []
    changes = [(layer.section, _FIXED) for layer in unfixed]
    changes += [(layer.section, {"size": "1"}) for layer in pointwise]  # OpenCV has no default
    changes.append((net.section, settings))
    text = cfg.edit(_as_convolutions(net.text, pointwise), changes)
    return parse_network(text, net.file), notes


def _is_fixed(layer: Layer) -> bool:
    return all(layer.section.values.get(key) == value for key, value in _FIXED.items())


def _in_shapes_of(net: Network, params: Mapping[int, Params]) -> dict[int, Params]:
    """Return the same values, reshaped for a cfg in which matrices have become kernels."""
    shaped = dict(params)
    for index, own in params.items():
        if "kernel" in own.arrays:
            kernel = own.arrays["kernel"].reshape(net.layers[index].arrays["kernel"])
            shaped[index] = replace(own, arrays=own.arrays | {"kernel": kernel})
    return shaped


def _indices(layers: list[Layer]) -> str:
    return listed([layer.index for layer in layers])


def _is_pointwise_matrix(layer: Layer) -> bool:
    """Whether it is a [connected] layer that a 1×1 convolution can replace.

    On a CPU, AlexeyAB's and hank-ai's darknets never update a [connected] layer.
    """
    return layer.kind == "connected" and layer.inputs[0][1:] == (1, 1)


def _as_convolutions(text: str, layers: list[Layer]) -> str:
    """Rewrite these [connected] sections as [convolutional]. Every line keeps its number."""
    lines = cfg.split_lines(text)
    for layer in layers:
        header = layer.section.line - 1
        lines[header] = re.sub(r"\[.*?\]", "[convolutional]", lines[header], count=1)
        if "output" in layer.section.lines:
            output_line = layer.section.lines["output"] - 1
            lines[output_line] = re.sub("^[^=]*", "filters", lines[output_line], count=1)
    return "".join(lines)


def _missing_settings(net: Network) -> dict[str, str]:
    """Return the keys that [net] lacks for training. With max_batches, it keeps its schedule."""
    stated = net.section.values
    settings: dict[str, str] = {}
    if stated.get("batch", "1") == "1":
        subdivisions = _DETECTOR_SUBDIVISIONS if net.heads else _CLASSIFIER_SUBDIVISIONS
        settings |= {"batch": str(_BATCH), "subdivisions": str(subdivisions)}
    if "max_batches" in stated:
        return settings
    schedule = dict(_SCHEDULE)
    if not net.heads and any("variance" in layer.arrays for layer in net.weighted):
        schedule["learning_rate"] = _NORMALISED_CLASSIFIER_RATE
    if not net.heads:
        schedule["max_crop"] = str(round(net.shape[2] * _MOST_ZOOM))
    return settings | {key: value for key, value in schedule.items() if key not in stated}
