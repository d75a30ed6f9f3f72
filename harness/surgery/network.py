"""Surgery on a cfg and its arrays. The rest of the cfg's text stays as the user wrote it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.errors import BadInput
from harness.formats import cfg, shapes
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network, parse_network
from harness.formats.params import Params
from harness.surgery import rules

Weights = dict[int, Params]
_KEEP_CHANNELS = ("maxpool", "local_avgpool", "upsample", "crop", "dropout", "route")


def _edited(
    net: Network, changes: list[tuple[cfg.Section, dict[str, int]]], touched: list[Layer]
) -> Network:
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
    firsts, todo = [], list(net.readers[IMAGE])
    while todo:
        layer = todo.pop()
        if layer.kind == "convolutional" and layer["groups"] == 1:
            firsts.append(layer)
            continue
        layer.require(
            layer.kind in _KEEP_CHANNELS
            and len(layer.sources) == layer.options.get("groups", 1) == 1,
            "",
            "it treats the image's channels one by one, so their number cannot change. Adapt the "
            "PyTorch module, and export that.",
        )
        todo += net.readers[layer.index]
    changed = dict(params)
    for layer in firsts:
        layer.require(layer.index in params, "", "the source has no weights for this first layer.")
        old = params[layer.index]
        kernel = rules.refit_kernel(old.arrays["kernel"], count, fill, order, seed)
        changed[layer.index] = replace(old, arrays=old.arrays | {"kernel": kernel})
        count = kernel.shape[1]
    return _edited(net, [(net.section, {"channels": count or net.shape[0]})], firsts), changed


def _gives_scores(net: Network, last: Layer) -> bool:
    is_judged = any(layer.kind in ("softmax", "cost") for layer in net.layers[last.index :])
    return is_judged or last["activation"] in ("linear", "logistic")


def set_classes(
    net: Network, params: Weights, plan: list[int], seed: int
) -> tuple[Network, Weights]:
    changes, rows = [], {}
    for head in net.heads:
        feeder = net.layers[head.sources[0]]
        plain = "mask" in head.options and feeder.kind == "convolutional" and feeder["groups"] == 1
        head.require(
            plain, "", "classes can change only in an anchor head after a plain convolution."
        )
        head.require(head["classes"] == net.classes, "classes", f"expected classes={net.classes}.")
        fixed = shapes.entries(head) - net.classes
        rows[feeder.index] = rules.head_rows(plan, net.classes, len(head["mask"]), fixed)
        changes.append((head.section, {"classes": len(plan)}))
    if not net.heads:
        last = net.weighted[-1] if net.weighted else net.output
        if (
            last.shape[0] != math.prod(net.output.shape)
            or "kernel" not in last.arrays
            or "tree_file" in net.output.options
        ):
            raise BadInput(
                f"{last.place()}: expected a classifier's last layer, with one filter a class."
            )
        last.require(
            _gives_scores(net, last),
            "activation",
            "its activation, with no [softmax] after it, shows a backbone and not a classifier. "
            "Add a head to a copy of the cfg, and pass that as --into.",
        )
        rows[last.index] = np.array(plan)
    changed = dict(params)
    for index, picked in rows.items():
        layer = net.layers[index]
        changes.append(
            (layer.section, {"output" if layer.kind == "connected" else "filters": len(picked)})
        )
        if old := params.get(index):
            arrays = {
                n: rules.pick_rows(n, a, picked, bool(net.heads), seed)
                for n, a in old.arrays.items()
            }
            changed[index] = replace(old, arrays=arrays)
    return _edited(net, changes, [net.layers[index] for index in rows]), changed
