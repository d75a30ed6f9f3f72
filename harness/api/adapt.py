"""`adapt`: other channels, other classes, or only some layers, as a new cfg and weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.console import listed
from harness.errors import BadInput, one_of, only_keywords_of
from harness.files import StrPath, atomic, check_outputs, clear_errors, with_suffixes
from harness.forks.support import loader_note
from harness.formats import cfg as cfg_text
from harness.formats.fit import read_params
from harness.formats.kinds import DARKNETS, H
from harness.formats.names import dump_names, find_names, names_beside
from harness.formats.network import Network, read_network
from harness.formats.params import Params, initial, stored
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import WeightsFile, write_weights
from harness.surgery import network, rules


@dataclass
class Adaptation:
    cfg: Path
    weights: Path
    names: list[str]
    initialised: list[int]  # the layers that start afresh
    notes: list[str]


@clear_errors
def adapt(
    source: StrPath,
    *,
    cfg: StrPath,
    output: StrPath,
    channels: int | None = None,
    fill: str = "zeros",
    channel_order: Sequence[int] | None = None,
    keep_classes: Sequence[int | str] | None = None,
    classes: int | None = None,
    names: StrPath | None = None,
    new_names: Sequence[str] = (),
    layers: Sequence[int] | None = None,
    cutoff: int | None = None,
    into: StrPath | None = None,
    rest: StrPath | None = None,
    target: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Adaptation:
    """Write `output`.cfg, .weights and .names, with `seen` = 0 so that darknet will train them.

    `layers` or `cutoff` choose what is taken from the source; the others come from the file `rest`
    or are initialised. `options` say how to read a checkpoint, as for `convert`.
    """
    net, files = read_network(cfg), with_suffixes(output, ".cfg", ".weights", ".names")
    check_outputs(
        files, [source, cfg, names or names_beside(net), into, rest, options.get("mapping")]
    )
    one_of("target", target, DARKNETS)
    params, stored_names, notes = _read(source, net, options)
    labels, seed = find_names(net, names, stored_names), abs(seed)
    if channels is not None or channel_order is not None:
        net, params = network.set_channels(net, params, channels, fill, channel_order, seed)
        notes += [loader_note(net.shape[0])] * (net.shape[0] != 3)
    if keep_classes is not None or classes is not None or new_names:
        plan, labels = _plan(net, labels, keep_classes, classes, new_names)
        notes.append(f"Kept {len(plan) - plan.count(-1)} classes, and added {plan.count(-1)}.")
        if any(head.options.get("softmax") for head in net.heads):
            notes.append("The class scores are a softmax, so the kept ones are renormalised.")
        net, params = network.set_classes(net, params, plan, seed)
    if into:
        net, params, labels = *_moved(net, params, read_network(into), layers, cutoff), []
    params = _chosen(net, params, layers, cutoff)
    written = net.weighted
    if cutoff is not None and target != H and not rest:
        written = [layer for layer in written if layer.index < cutoff]
        notes.append("This is a partial file. hank-ai's darknet needs --target hank.")
    params = (_read(rest, net, {})[0] if rest else {}) | params
    rng, missing = np.random.default_rng(seed), [x.index for x in written if x.index not in params]
    params |= {i: initial(net.layers[i], rng) for i in missing}
    notes += [f"Initialised layers {listed(missing, 200)} for training."] * bool(missing)
    with ExitStack() as outputs:
        outputs.enter_context(atomic(files[0])).write(cfg_text.encode(net.text))
        write_weights(outputs.enter_context(atomic(files[1])), written, params, verbatim=True)
        if labels:
            outputs.enter_context(atomic(files[2])).write(dump_names(labels))
    return Adaptation(files[0], files[1], labels, missing, notes)


def _read(
    path: StrPath, net: Network, options: Any
) -> tuple[dict[int, Params], list[str], list[str]]:
    """Each layer's arrays as darknet stores them, any class names, and notes."""
    if not is_checkpoint(path):
        if given := [name for name, value in options.items() if value]:
            raise BadInput(f"{path}: {listed(given)} applies only to a checkpoint. Leave it out.")
        return read_params(WeightsFile(path), net, partial=True), [], []
    from harness.api.options import SourceOptions, request
    from harness.sources.read import read_source

    only_keywords_of(SourceOptions, options)
    source = read_source(request(path, options), net)
    source.require_agreement()
    params = {x.index: Params(stored(x, source.params[x.index])) for x in net.weighted}
    return params, source.names, source.notes


def _plan(
    net: Network,
    labels: list[str],
    keep: Sequence[int | str] | None,
    count: int | None,
    new_names: Sequence[str],
) -> tuple[list[int], list[str]]:
    """Each new class's old number, and its name."""
    numbers = None if keep is None else [_class_number(item, labels) for item in keep]
    if count is None and new_names:
        count = (net.classes if keep is None else len(keep)) + len(new_names)
    plan = rules.plan_classes(net.classes, count, numbers, bool(net.heads))
    if new_names and len(new_names) != plan.count(-1):
        raise BadInput(f"Expected {plan.count(-1)} new names, found {len(new_names)}.")
    return plan, rules.plan_names(plan, labels, new_names)


def _class_number(item: int | str, labels: list[str]) -> int:
    if isinstance(item, int) or item.strip().isdecimal():
        return int(item)
    found = [i for i, label in enumerate(labels) if label.casefold() == item.strip().casefold()]
    if len(found) != 1:
        raise BadInput(
            f"Expected one class named {item!r}, found {len(found)}. Pass --names, or its number."
        )
    return found[0]


def _chosen(
    net: Network, params: dict[int, Params], layers: Sequence[int] | None, cutoff: int | None
) -> dict[int, Params]:
    count = len(net.layers)
    if (cutoff is not None and not 0 < cutoff <= count) or not all(
        0 <= i < count for i in layers or ()
    ):
        raise BadInput(f"{net.file} has layers 0 to {count - 1}. Correct --layers or --cutoff.")
    wanted = {x.index for x in net.weighted if x.index < (cutoff or count)}
    wanted &= set(params if layers is None else layers)
    if not wanted or wanted - params.keys():
        problem = (
            f"no weights for layers {listed(sorted(wanted - params.keys()))}"
            if wanted
            else "no weights there"
        )
        raise BadInput(f"The source has {problem}. Choose other --layers.")
    return {i: params[i] for i in wanted}


def _moved(
    old: Network,
    params: dict[int, Params],
    new: Network,
    layers: Sequence[int] | None,
    cutoff: int | None,
) -> tuple[Network, dict[int, Params]]:
    """The chosen layers, at the same indices in another network."""
    chosen = _chosen(old, params, layers, cutoff)
    for i in chosen:
        same = i < len(new.layers) and new.layers[i].arrays == old.layers[i].arrays
        old.layers[i].require(
            same, "", f"{new.file} has other shapes here. Leave it out with --layers."
        )
    return new, chosen
