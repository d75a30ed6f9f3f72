"""The stages of `adapt` in order."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from harness.console import listed
from harness.errors import BadInput
from harness.facts import Claim
from harness.files import with_suffixes
from harness.forks.builds import observed_layers
from harness.forks.deploying import renamed, training_readers, with_clean_cfg
from harness.forks.portability import Portability, portability
from harness.forks.support import misreadings
from harness.forks.usage import with_usage
from harness.formats.bundle import Bundle, whole_model
from harness.formats.names import Names
from harness.formats.network import Network, read_network
from harness.formats.outputs import guard, weights_output
from harness.formats.params import Params, initial
from harness.formats.training import helper_layers, require_trainable, with_training_cfg
from harness.formats.weights import WeightsFile, write_weights
from harness.pipeline.adapting.classes import new_classes
from harness.pipeline.adapting.layers import (
    MOST_LISTED,
    chosen_layers,
    require_helper_layers,
    require_same_shapes,
)
from harness.pipeline.adapting.reading import StoredModel, old_names, read_model
from harness.pipeline.adapting.request import AdaptRequest
from harness.pipeline.adapting.rest import with_rest
from harness.surgery import network

_SMALL_VARIANCE = 1e-3  # above it, the forks' batch norms agree to half a percent


@dataclass
class Adaptation:
    """What `adapt` wrote.

    Attributes:
        cfg: The path of the new cfg.
        weights: The path of the new .weights file.
        names: The new classes' names. Empty if none are known.
        initialised: The layers that start afresh.
        notes: Sentences for the user, such as what changed and the command that trains the files.
        runs_on: The forks that load the files and compute the model.
        assumed: What each fact about a checkpoint or a module rests on. Empty for a .weights file.
    """

    cfg: Path
    weights: Path
    names: list[str]
    initialised: list[int]
    notes: list[str]
    runs_on: list[str]
    assumed: list[Claim]


def run_adaptation(request: AdaptRequest) -> Adaptation:
    """Read the model, make each change that was asked for, and write the files."""
    net = read_network(request.cfg)
    if request.for_training and not request.into:
        require_trainable(net)
    weights = with_suffixes(request.output, ".cfg", ".weights", ".names")[1]
    guard([weights_output(weights)], request.inputs)

    source = replace(request.source, may_add_layers=not request.refers_to_indices)
    # A partial file has the bytes that `darknet partial` writes.
    model = read_model(source, net, request.for_training, keeps_bytes=request.is_partial)
    names, notes = old_names(model, request)
    model = replace(model, names=names.labels if names else [], notes=model.notes + notes)
    if request.changes_channels:
        model = _with_channels(model, request)
    if request.changes_classes:
        model = _with_classes(model, request)
    model = _with_layers(model, request)
    if request.for_training:
        model = _trainable(model)
    return _write(model, request, weights, names)


def _with_channels(model: StoredModel, request: AdaptRequest) -> StoredModel:
    net, params = network.set_channels(
        model.net, model.params, request.channels, request.fill, request.channel_order, request.seed
    )
    order = request.channel_order or []
    only_reorders = net.shape == model.net.shape and sorted(order) == list(range(net.shape[0]))
    if only_reorders and _can_run(net, params):
        from harness.surgery.proof import require_same_on_reordered

        require_same_on_reordered((model.net, model.params), (net, params), order)
    return replace(model, net=net, params=params)


def _with_classes(model: StoredModel, request: AdaptRequest) -> StoredModel:
    classes = new_classes(model.net, model.names, request)
    net, params = network.set_classes(model.net, model.params, classes.old_numbers, request.seed)
    if _can_run(net, params):
        from harness.surgery.proof import require_same_classes

        require_same_classes((model.net, model.params), (net, params), classes.old_numbers)
    notes = model.notes + classes.notes
    return replace(model, net=net, params=params, names=classes.names, notes=notes)


def _can_run(net: Network, params: dict[int, Params]) -> bool:
    """Whether every layer has its arrays, which is not so for a partial file."""
    return len(params) >= len(net.weighted)


def _with_layers(model: StoredModel, request: AdaptRequest) -> StoredModel:
    """Keep the chosen layers, move them into the other cfg, and take the rest from elsewhere."""
    if request.into:
        into = read_network(request.into)
        moved = chosen_layers(model.net, model.params, request.layers, request.cutoff)
        require_same_shapes(model.net, into, moved)
        model = replace(model, net=into, params=moved, names=[])
    params = chosen_layers(model.net, model.params, request.layers, request.cutoff)
    model = replace(model, params=params)
    if not request.rest:
        return model
    return with_rest(model, read_model(request.rest, model.net, request.for_training), request)


def _trainable(model: StoredModel) -> StoredModel:
    require_helper_layers(model.net, model.params)
    net, params, notes = with_training_cfg(model.net, model.params, helper_layers(model.net))
    return replace(model, net=net, params=params, notes=model.notes + notes)


def _write(
    model: StoredModel, request: AdaptRequest, weights: Path, old: Names | None
) -> Adaptation:
    """Initialise the layers that have no arrays, and write all the files."""
    notes = list(model.notes)
    written = model.net.weighted
    if request.is_partial:
        written = [layer for layer in written if layer.index < (request.cutoff or 0)]
        notes.append("This is a partial file.")
    rng = np.random.default_rng(request.seed)
    fresh = {x.index: initial(x, rng) for x in written if x.index not in model.params}
    if fresh:
        notes.append(f"Initialised layers {listed(list(fresh), MOST_LISTED)} for training.")
    params = model.params | fresh

    cfg = weights.with_suffix(".cfg")
    readers = training_readers(model.net, request.target)
    net = renamed(with_clean_cfg(model.net, readers, model.letterboxed, model.names), str(cfg))
    bundle, usage = with_usage(
        whole_model(weights, net.text, old, model.names),
        net,
        model.names,
        weights.with_suffix(".names") if model.names else None,
        for_training=request.for_training,
        is_complete=not request.is_partial,
    )
    bundle.guard([*request.inputs, old.file if old else None])
    if request.target and (wrong := misreadings(net, request.target)):
        raise BadInput(f"{wrong[0]} Choose another --target.")
    bundle.write(lambda file: write_weights(file, written, params, verbatim=True))

    forecast = _forecast(net, params, bundle, model.letterboxed)
    notes += forecast.notes
    if usage:
        notes += usage.notes(forecast.forks)
    return Adaptation(cfg, weights, model.names, list(fresh), notes, forecast.runs_on, model.claims)


def _forecast(
    net: Network, params: dict[int, Params], bundle: Bundle, letterboxed: str
) -> Portability:
    """Say which forks run the files. Torch is imported only if the values may matter to a fork."""
    names = (str(bundle.names[0]), bundle.names[1]) if bundle.names else None
    forecast = partial(
        portability, net, names, weights=WeightsFile(bundle.weights), letterboxed=letterboxed
    )
    variances = [own.arrays["variance"].min() for own in params.values() if own.normalised]
    may_matter = observed_layers(net) or min(variances, default=1) < _SMALL_VARIANCE
    if not (may_matter and _can_run(net, params)):
        return forecast()
    from harness.verify.other_forks import (
        LONE_FILE_TOLERANCE,
        add_norm_faults,
        exponents_on_photographs,
    )

    found = forecast(exponents_on_photographs(net, params))
    add_norm_faults(found, net, params, params, LONE_FILE_TOLERANCE)
    return found
