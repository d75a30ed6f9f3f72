"""Surgery on a cfg and its arrays. The rest of the cfg's text stays as the user wrote it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.formats import cfg
from harness.formats.head_layout import layout_of
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network, parse_network
from harness.formats.params import Params
from harness.formats.training import helper_layers
from harness.surgery import rules
from harness.surgery.class_channels import (
    ADAPT_THE_MODULE,
    carriers,
    passes_channels_on,
    require_no_other_reader,
)

Weights = dict[int, Params]
# These treat all channels alike, so they may stand before the first convolution.
_CHANNEL_BLIND_KINDS = ("maxpool", "local_avgpool", "upsample", "crop", "dropout", "route")


def _edited(
    net: Network, changes: list[tuple[cfg.Section, dict[str, int]]], touched: list[Layer]
) -> Network:
    """Return the cfg with these changes. Only the `touched` layers may need other arrays."""
    new = parse_network(cfg.edit(net.text, changes), net.file)
    for before, after in zip(net.layers, new.layers, strict=True):
        same = before in touched or before.arrays == after.arrays
        before.require(same, "", "it reads what would change, so it cannot keep its weights.")
    return new


def set_channels(
    net: Network,
    params: Weights,
    count: int | None,
    fill: str,
    order: Sequence[int] | None,
    seed: int,
) -> tuple[Network, Weights]:
    """Return the cfg and the weights for `count` input channels. See `rules.adapt_kernel`."""
    first_layers = first_convolutions(net)
    changed = dict(params)
    for layer in first_layers:
        layer.require(layer.index in params, "", "the source has no weights for this first layer.")
        old = params[layer.index]
        kernel = rules.adapt_kernel(old.arrays["kernel"], count, fill, order, seed)
        changed[layer.index] = replace(old, arrays=old.arrays | {"kernel": kernel})
        count = kernel.shape[1]
    changes = [(net.section, {"channels": count or net.shape[0]})]
    return _edited(net, changes, first_layers), changed


def first_convolutions(net: Network) -> list[Layer]:
    """Return the convolutions that read the image. Refuses what needs its channels before them."""
    found = []
    todo = list(net.readers[IMAGE])
    while todo:
        layer = todo.pop()
        if layer.kind == "convolutional" and layer["groups"] == 1:
            found.append(layer)
            continue
        reads_one_whole_input = (
            len(layer.input_indices) == 1 and layer.options.get("groups", 1) == 1
        )
        layer.require(
            layer.kind in _CHANNEL_BLIND_KINDS and reads_one_whole_input,
            "",
            "it treats the image's channels one by one, so their number cannot change. Adapt the "
            "PyTorch module, and export that.",
        )
        todo += net.readers[layer.index]
    return found


def set_classes(
    net: Network, params: Weights, plan: list[int], seed: int
) -> tuple[Network, Weights]:
    """Return the cfg and the weights for the classes of `plan`."""
    filters_by_layer: dict[int, np.ndarray] = {}
    for end in net.heads or [net.output]:
        layers = _head_layers(net, end, plan) if end.is_head else _classifier_layers(net)
        filters = class_filters(net, end, plan)
        filters_by_layer |= {layer.index: filters for layer in layers}
    touched = [net.layers[index] for index in filters_by_layer]
    require_no_other_reader(net, [*touched, *net.heads])
    if rules.NEW in plan:
        _require_learning(net, touched)

    changes = [(head.section, {"classes": len(plan)}) for head in net.heads]
    changed = dict(params)
    for layer in touched:
        filters = filters_by_layer[layer.index]
        changes.append((layer.section, dict.fromkeys(_width_keys(layer), len(filters))))
        if old := params.get(layer.index):
            changed[layer.index] = _picked(layer, old, filters, bool(net.heads), seed)
    return _edited(net, changes, touched), changed


def class_filters(net: Network, end: Layer, plan: list[int]) -> np.ndarray:
    """Return the old channel, or NEW, for each channel of a head or of a classifier's output."""
    if not end.is_head:
        return np.array(plan)
    return rules.plan_filters(plan, net.classes, len(end["mask"]), layout_of(end).first_class)


def _width_keys(layer: Layer) -> tuple[str, ...]:
    """Return the keys of its section that count its channels."""
    if layer.kind == "convolutional":
        return ("filters", "groups") if passes_channels_on(layer) else ("filters",)
    return ("output",) if layer.kind == "connected" else ()


def _picked(
    layer: Layer, old: Params, filters: np.ndarray, scores_boxes: bool, seed: int
) -> Params:
    """Return the layer's arrays for these filters."""
    if passes_channels_on(layer):  # a new class gets the first one's pool, slope or scale
        arrays = {role: array[filters.clip(0)] for role, array in old.arrays.items()}
    else:
        arrays = {
            role: rules.pick_filters(role, array, filters, scores_boxes, seed)
            for role, array in old.arrays.items()
        }
    return replace(old, arrays=arrays)


def _makers(layers: list[Layer]) -> list[Layer]:
    """Return those of the classes' carriers in which the classes first appear."""
    return [layer for layer in layers if not passes_channels_on(layer)]


def _has_free_filters(layer: Layer) -> bool:
    """Whether each filter reads the whole input, so that it means the same in any position."""
    return layer.kind == "connected" or (layer.kind == "convolutional" and layer["groups"] == 1)


def _require_learning(net: Network, layers: list[Layer]) -> None:
    """Refuse to add classes to a helper layer, whose new filters training would leave alone."""
    helpers = helper_layers(net)
    for layer in _makers(layers):
        layer.require(
            layer.index not in helpers,
            "",
            "it holds the constants of an operation, so it cannot learn a new class. "
            f"{ADAPT_THE_MODULE}",
        )


def require_changeable_head(net: Network, head: Layer, follows_plain_convolution: bool) -> None:
    """Refuse a head whose classes cannot be changed by picking its convolution's filters."""
    head.require(
        "mask" in head.options and follows_plain_convolution,
        "",
        "classes can change only in an anchor head after a plain convolution.",
    )
    head.require(head["classes"] == net.classes, "classes", f"expected classes={net.classes}.")
    head.require(
        "tree_file" not in head.options,
        "tree",
        "its tree refers to the classes by their numbers, so they cannot change. Keep them all.",
    )


def _head_layers(net: Network, head: Layer, plan: list[int]) -> list[Layer]:
    """Return the layers that have a channel for each of a detector's entries."""
    layers = carriers(net, net.layers[head.input_indices[0]])
    makers = _makers(layers)
    are_plain = all(layer.kind == "convolutional" and _has_free_filters(layer) for layer in makers)
    require_changeable_head(net, head, bool(makers) and are_plain)
    head.require(
        rules.NEW not in plan or layers == makers,
        "",
        "other layers stand between its convolution and this head, so a new class might start "
        f"with high scores. {ADAPT_THE_MODULE}",
    )
    return layers


def _classifier_layers(net: Network) -> list[Layer]:
    """Return the layers with one channel for each class. Refuses a backbone, which has none."""
    layers = carriers(net, net.output)
    is_used_as_scores = net.layers[-1].kind == "cost" or any(x.kind == "softmax" for x in layers)
    for layer in _makers(layers) or [net.output]:
        layer.require(
            _has_free_filters(layer) and layer.shape[0] == math.prod(net.output.shape),
            "",
            f"expected a classifier's last layer, with one filter a class. {ADAPT_THE_MODULE}",
        )
        layer.require(
            is_used_as_scores or layer["activation"] in ("linear", "logistic"),
            "activation",
            "its activation, with no [softmax] after it, shows a backbone and not a classifier. "
            "Add a head to a copy of the cfg, and pass that as --into.",
        )
    for other in net.outputs[:-1]:
        other.require(
            other.shape != net.output.shape,
            "",
            "this second output may score the classes too, and would keep the old ones. "
            f"{ADAPT_THE_MODULE}",
        )
    return layers
