"""`adapt`: other channels, other classes, or only some layers, as a new cfg and weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from harness.api.arguments import named_fork, numbers, public
from harness.console import listed
from harness.errors import BadInput, inapplicable
from harness.facts import Basis, claim_lines
from harness.files import StrPath, with_suffixes
from harness.forks.builds import observed_layers
from harness.forks.deploying import as_we_write_it, renamed, training_readers
from harness.forks.portability import Portability, portability
from harness.forks.support import misreadings
from harness.forks.usage import with_usage
from harness.formats.bundle import Bundle, whole_model
from harness.formats.fit import read_params
from harness.formats.kinds import DARKNETS
from harness.formats.names import Names, find_names
from harness.formats.network import Network, read_network
from harness.formats.outputs import guard, weights_output
from harness.formats.params import Params, initial, is_scaled_up, stored
from harness.formats.sniff import is_checkpoint
from harness.formats.training import helper_layers, require_trainable, with_training_cfg
from harness.formats.weights import WeightsFile, write_weights
from harness.surgery import network, rules

if TYPE_CHECKING:
    from harness.tracing.recording.model import ModelSource

_SMALL_VARIANCE = 1e-3  # above it, the forks' batch norms agree to half a percent


@dataclass
class Adaptation:
    cfg: Path
    weights: Path
    names: list[str]
    initialised: list[int]  # the layers that start afresh
    notes: list[str]


@public
def adapt(
    source: StrPath,
    *,
    cfg: StrPath,
    output: StrPath,
    channels: int | None = None,
    fill: str | None = None,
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
    for_training: bool | None = None,
    seed: int = 0,
    mapping: StrPath | None = None,
    model: "ModelSource | None" = None,
    code: StrPath | None = None,
    entry: str | None = None,
    bn_eps: float | None = None,
    trust_cfg: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
) -> Adaptation:
    """Write `output`.cfg, .weights and .names, with `seen` = 0 so that darknet will train them.

    Args:
        source: A .weights file or a checkpoint.
        cfg: Its cfg.
        output: The stem of the new files.
        channels: The new number of input channels.
        fill: The new channels' kernels: zeros, normal, mean or repeat. Default: zeros.
        channel_order: The old channels to keep, in their new order.
        keep_classes: The old classes to keep, by number or name, in their new order.
        classes: The new number of classes.
        names: The old classes' names. Default: the model's, or the file named as the cfg.
        new_names: Names for the added classes.
        layers: Take only these layers from the source.
        cutoff: Take only the layers below this one, as `darknet partial` does.
        into: Another cfg to put those layers into, at the same indices.
        rest: A file to take the other layers from. Default: initialise them.
        target: The fork that will train the files: pjreddie, alexeyab or hank.
        for_training: Write files that darknet can train, and a .data file, which is the default.
            With False, the cfg changes only where the other options need it. Only with True may
            a detector whose class scores are a softmax lose classes.
        seed: For all that is random.

    These say how to read a checkpoint, as for `check`: `mapping`, `model`, `code`, `entry`,
    `bn_eps`, `trust_cfg`, `mean`, `std` and `bgr`.
    """
    net = read_network(cfg)
    will_be_trained = for_training is True  # the default makes training possible, not certain
    for_training = for_training is not False
    if for_training and not into:
        require_trainable(net)
    _, weights, _ = with_suffixes(output, ".cfg", ".weights", ".names")
    inputs = [source, cfg, into, rest, mapping]
    guard([weights_output(weights)], inputs)
    fork = named_fork(target, DARKNETS)
    layers = None if layers is None else list(layers)
    channel_order = None if channel_order is None else list(channel_order)
    if channels is None and channel_order is None:
        inapplicable("it applies only to new channels", fill=fill)
    reading = {
        "mapping": mapping,
        "model": model,
        "code": code,
        "entry": entry,
        "bn_eps": bn_eps,
        "trust_cfg": trust_cfg or None,
        "mean": numbers("--mean", mean),
        "std": numbers("--std", std),
        "bgr": bgr,
    }
    keeps_indices = layers is not None or cutoff is not None or bool(into or rest)
    is_partial = cutoff is not None and (not fork or fork.reads_partial_weights) and not rest
    # A partial file has the bytes that `darknet partial` writes.
    read = _read(source, net, reading, for_training, not keeps_indices, keeps_bytes=is_partial)
    net, params, notes = read.net, read.params, read.notes
    old_names = _old_names(net, names, read.names, keep_classes, trust_cfg, notes)
    labels, seed = old_names.labels if old_names else [], abs(seed)
    if channels is not None or channel_order is not None:
        net, params = network.set_channels(
            net, params, channels, fill or "zeros", channel_order, seed
        )
    if keep_classes is not None or classes is not None or new_names:
        plan, labels = _plan(net, labels, keep_classes, classes, new_names)
        if any(name.isdecimal() for name in labels):
            notes.append(f"Numbers count classes from 0. The new ones are named {listed(labels)}.")
        notes.append(f"Kept {len(plan) - plan.count(-1)} classes, and added {plan.count(-1)}.")
        notes += _softmax_notes(net, plan, will_be_trained)
        net, params = network.set_classes(net, params, plan, seed)
    if into:
        net, params, labels = *_moved(net, params, read_network(into), layers, cutoff), []
    params = _chosen(net, params, layers, cutoff)
    if rest:
        params = _read(rest, net, {}, for_training).params | params
    if for_training:
        _require_helpers(net, params)
        net, params, changes = with_training_cfg(net, params, helper_layers(net))
        notes += changes
    written = net.weighted
    if is_partial:
        written = [layer for layer in written if layer.index in range(cutoff or 0)]
        notes.append("This is a partial file.")
    rng, missing = np.random.default_rng(seed), [x.index for x in written if x.index not in params]
    params |= {i: initial(net.layers[i], rng) for i in missing}
    notes += [f"Initialised layers {listed(missing, 200)} for training."] * bool(missing)
    cfg_path = weights.with_suffix(".cfg")
    net = as_we_write_it(net, training_readers(net, fork), read.letterboxed, labels)
    net = renamed(net, str(cfg_path))
    bundle = whole_model(weights, net.text, old_names, labels)
    names_path = weights.with_suffix(".names") if labels else None
    bundle, usage = with_usage(
        bundle, net, labels, names_path, for_training=for_training, is_complete=not is_partial
    )
    bundle.guard([*inputs, old_names.file if old_names else None])
    if fork and (wrong := misreadings(net, fork)):
        raise BadInput(f"{wrong[0]} Choose another --target.")
    bundle.write(lambda file: write_weights(file, written, params, verbatim=True))
    found = _forecast(net, params, bundle, read.letterboxed)
    notes += found.notes
    if usage:
        notes += usage.notes(found.forks)
    return Adaptation(cfg_path, weights, labels, missing, notes)


def _require_helpers(net: Network, params: dict[int, Params]) -> None:
    """Initialised at random and then fixed, they would be noise for good."""
    if lost := sorted(helper_layers(net) - params.keys()):
        raise BadInput(
            f"{net.file}: layers {listed(lost, 200)} hold the constants of an operation, which "
            "cannot be initialised. Add them to --layers, or take them from a file with --rest."
        )


def _forecast(
    net: Network, params: dict[int, Params], bundle: Bundle, letterboxed: str
) -> Portability:
    """Without importing torch, unless the values may matter to some fork."""
    names = (str(bundle.names[0]), bundle.names[1]) if bundle.names else None
    forecast = partial(
        portability, net, names, weights=WeightsFile(bundle.weights), letterboxed=letterboxed
    )
    variances = [own.arrays["variance"].min() for own in params.values() if own.normalised]
    may_matter = observed_layers(net) or min(variances, default=1) < _SMALL_VARIANCE
    if not may_matter or len(params) < len(net.weighted):
        return forecast()
    from harness.verify.other_forks import (
        LONE_FILE_TOLERANCE,
        add_norm_faults,
        exponents_on_photographs,
    )

    found = forecast(exponents_on_photographs(net, params))
    add_norm_faults(found, net, params, params, LONE_FILE_TOLERANCE)
    return found


@dataclass
class _Model:
    net: Network
    params: dict[int, Params]  # as darknet stores them
    names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    letterboxed: str = ""  # as in `Source`


def _read(
    path: StrPath,
    net: Network,
    reading: dict[str, Any],
    for_training: bool,
    may_add_layers: bool = False,
    keeps_bytes: bool = False,
) -> _Model:
    if not is_checkpoint(path):
        inapplicable(f"{path} is not a checkpoint", **reading)
        model = _Model(net, read_params(WeightsFile(path), net, partial=True))
        if not for_training or not any(map(is_scaled_up, model.params.values())):
            return model
        if keeps_bytes:
            model.notes.append(
                f"The kernels of {path} were scaled up for inference, so they will train slowly. "
                "Adapt the checkpoint, or a file that was written with --for-training."
            )
            return model
        return _as_stored(model, for_training)
    from harness.sources.basis import all_claims
    from harness.sources.read import read_source
    from harness.sources.request import SourceRequest

    source = read_source(SourceRequest(path, may_add_layers=may_add_layers, **reading), net)
    source.require_agreement()
    notes = source.notes + [f"Assumed: {line}" for line in claim_lines(all_claims(source))]
    model = _Model(source.net, source.params, source.names, notes, source.letterboxed)
    return _as_stored(model, for_training)


def _as_stored(model: _Model, for_training: bool) -> _Model:
    from harness.verify.kernel_scale import at_training_scale

    params, notes = (
        at_training_scale(model.net, model.params) if for_training else (model.params, [])
    )
    arrays = {index: Params(stored(model.net.layers[index], own)) for index, own in params.items()}
    return replace(model, params=arrays, notes=model.notes + notes)


def _old_names(
    net: Network,
    given: StrPath | None,
    stored_names: list[str],
    keep: Sequence[int | str] | None,
    trust_file: bool,
    notes: list[str],
) -> Names | None:
    """A stray file's names would choose classes and be written, so the user must confirm it."""
    names = find_names(net, given, stored_names)
    if names.conflict and not trust_file:
        raise BadInput(str(names.conflict))
    if names.conflict:
        notes.append(f"--trust-cfg overrode this: {names.conflict.message}")
    if not names.file or names.claim.basis != Basis.GUESSED:
        return names
    doubt = (
        f"{names.file} has the right number of names, but nothing says that they are this model's"
    )
    advice = f"If they are, pass --names {names.file}."
    if not all(map(_is_number, () if keep is None else keep)):
        raise BadInput(f"{doubt}. {advice}")
    notes.append(f"{doubt}. {advice}")
    return None


def _is_number(item: int | str) -> bool:
    return not isinstance(item, str) or item.strip().isdecimal()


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


def _softmax_notes(net: Network, plan: list[int], will_be_trained: bool) -> list[str]:
    """A softmax hands a dropped class's score to the kept ones, and no weights can undo that."""
    heads = [head for head in net.heads if head.options.get("softmax")]
    drops_classes = not set(range(net.classes)) <= set(plan)
    if not (heads and drops_classes):
        return []
    harm = "objects of the dropped classes would be reported as kept ones, with high scores"
    adds_classes = -1 in plan  # which are of no use without training
    if not (will_be_trained or adds_classes):
        raise BadInput(
            f"{heads[0].place('softmax')}: the class scores are a softmax, so {harm}. Deploy the "
            "model with all its classes, and ignore the boxes that you do not need. Or pass "
            "--for-training, and train the result before you use it."
        )
    return [f"Train this before you use it: the class scores are a softmax, so {harm}."]


def _class_number(item: int | str, labels: list[str]) -> int:
    if _is_number(item):
        return int(item)
    found = [
        i for i, label in enumerate(labels) if label.casefold() == str(item).strip().casefold()
    ]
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
