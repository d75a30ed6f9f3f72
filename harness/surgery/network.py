"""Surgery on a cfg and its arrays. The rest of the cfg's text stays as the user wrote it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.errors import BadInput
from harness.formats import cfg
from harness.formats.head_layout import layout_of
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network, parse_network
from harness.formats.params import Params
from harness.surgery import rules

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
    is_detector = bool(net.heads)
    if is_detector:
        filters_by_layer = {
            head.input_indices[0]: _head_filters(net, head, plan) for head in net.heads
        }
    else:
        filters_by_layer = {_classifier_layer(net).index: np.array(plan)}

    changes = [(head.section, {"classes": len(plan)}) for head in net.heads]
    changed = dict(params)
    for index, filters in filters_by_layer.items():
        layer = net.layers[index]
        width_key = "output" if layer.kind == "connected" else "filters"
        changes.append((layer.section, {width_key: len(filters)}))
        if old := params.get(index):
            arrays = {
                role: rules.pick_filters(role, array, filters, is_detector, seed)
                for role, array in old.arrays.items()
            }
            changed[index] = replace(old, arrays=arrays)
    touched = [net.layers[index] for index in filters_by_layer]
    return _edited(net, changes, touched), changed


def class_layers(net: Network) -> set[int]:
    """Return the indices of the layers whose filters give the class scores."""
    if net.heads:
        return {head.input_indices[0] for head in net.heads}
    return {layer.index for layer in net.weighted[-1:]}


def require_changeable_head(net: Network, head: Layer, follows_plain_convolution: bool) -> None:
    """Refuse a head whose classes cannot be changed by picking its convolution's filters."""
    head.require(
        "mask" in head.options and follows_plain_convolution,
        "",
        "classes can change only in an anchor head after a plain convolution.",
    )
    head.require(head["classes"] == net.classes, "classes", f"expected classes={net.classes}.")


def _head_filters(net: Network, head: Layer, plan: list[int]) -> np.ndarray:
    """Plan the filters of the convolution before a detector's head."""
    feeder = net.layers[head.input_indices[0]]
    require_changeable_head(net, head, feeder.kind == "convolutional" and feeder["groups"] == 1)
    box_entries = layout_of(head).first_class
    return rules.plan_filters(plan, net.classes, len(head["mask"]), box_entries)


def _classifier_layer(net: Network) -> Layer:
    """Return the layer with one filter for each class. Refuses a backbone, which has none."""
    last = net.weighted[-1] if net.weighted else net.output
    has_a_filter_per_output = last.shape[0] == math.prod(net.output.shape)
    has_class_tree = "tree_file" in net.output.options
    if not has_a_filter_per_output or "kernel" not in last.arrays or has_class_tree:
        raise BadInput(
            f"{last.place()}: expected a classifier's last layer, with one filter a class."
        )
    is_used_as_scores = any(layer.kind in ("softmax", "cost") for layer in net.layers[last.index :])
    last.require(
        is_used_as_scores or last["activation"] in ("linear", "logistic"),
        "activation",
        "its activation, with no [softmax] after it, shows a backbone and not a classifier. "
        "Add a head to a copy of the cfg, and pass that as --into.",
    )
    return last
