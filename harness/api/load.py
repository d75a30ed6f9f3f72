"""`load` and `save`: darknet's files as a trainable module, and that module as files again."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from harness.api.arguments import public
from harness.console import listed, say
from harness.errors import BadInput
from harness.facts import Basis
from harness.files import StrPath, with_suffixes
from harness.forks.deploying import as_we_write_it, renamed, training_readers
from harness.forks.portability import portability
from harness.forks.usage import with_usage
from harness.formats.bundle import whole_model
from harness.formats.fit import read_params
from harness.formats.names import find_names
from harness.formats.network import Network, read_network
from harness.formats.params import Params, flaw, initial, scaled_back
from harness.formats.training import helper_layers, with_training_cfg
from harness.formats.weights import WeightsFile, write_weights
from harness.reference.module import Darknet
from harness.reference.read_back import USE_EXPORT, current_params, fitted_network
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.input_range import weigh_input_range
from harness.tracing.recording.model import Model, open_module
from harness.tracing.recording.record import run
from harness.verify.kernel_scale import at_training_scale

_ROUNDING = 1e-4  # of an output's largest value. Both sides run the same code on the same arrays


@dataclass
class Saved:
    cfg: Path
    weights: Path
    names: Path | None  # None if the module knows none
    notes: list[str] = field(default_factory=list)  # for training: what changed, and the commands


@public
def load(
    cfg: StrPath,
    weights: StrPath | None = None,
    *,
    names: StrPath | None = None,
    for_training: bool = False,
) -> Darknet:
    """A trainable module, in eval mode. What a partial file lacks starts afresh.

    The helper layers of an exported cfg are frozen.

    Args:
        cfg: The network's cfg, which gives the module its anchors too.
        weights: Its .weights file. Default: initialise every layer.
        names: A file of class names. Default: the one that is named as the cfg.
        for_training: Scale down the kernels that were scaled up for inference, or they hardly move.
    """
    net = read_network(cfg)
    found = read_params(WeightsFile(weights), net, partial=True) if weights else {}
    for note in left_out(net, found) if weights else ():
        warnings.warn(f"{weights}: {note} They are initialised.", stacklevel=3)
    # Copies, so that the module outlives the file.
    params = {i: Params({name: a.copy() for name, a in p.arrays.items()}) for i, p in found.items()}
    if for_training:
        params = {index: scaled_back(own) for index, own in params.items()}
    rng = np.random.default_rng(0)
    module = Darknet(net, {x.index: params.get(x.index) or initial(x, rng) for x in net.weighted})
    for index in helper_layers(net) & found.keys():
        module.layers[index].requires_grad_(False)
    module.names = _class_names(net, names)
    module.files = [Path(path).absolute() for path in (cfg, weights) if path]
    return module


def left_out(net: Network, params: dict[int, Params]) -> list[str]:
    """A note, if the file is partial."""
    missing = [layer.index for layer in net.weighted if layer.index not in params]
    if not missing:
        return []
    return [f"The file is partial, and leaves out layers {listed(missing, 200)}."]


def _class_names(net: Network, given: StrPath | None) -> list[str]:
    """They are written as the model's own later, so a stray file's names are only offered."""
    try:
        names = find_names(net, given)
    except BadInput as error:
        if given:
            raise
        say(f"The module has no class names. {error}")
        return []
    if names.file and names.claim.basis == Basis.GUESSED:
        say(f"The module has no class names. If {names.file} has them, pass it as names=.")
        return []
    return names.labels


@public
def save(
    model: nn.Module,
    output: StrPath,
    *,
    verbatim: bool = False,
    for_training: bool = False,
    trust_cfg: bool = False,
) -> Saved:
    """Write a module from `load` as `output`.weights, .cfg and, if it knows them, .names.

    The cfg is the one that was loaded, with the channels, filters and classes that the module has
    now. No engine runs.

    Args:
        model: What `load` returned, after any training or surgery.
        output: The stem of the files.
        verbatim: Copy the tensors untouched, as for `convert`.
        for_training: Write files that darknet can train, as for `convert`.
        trust_cfg: Write it even if its first batch norm shows other input than RGB in 0..1.
    """
    cfg, weights, names = with_suffixes(output, ".cfg", ".weights", ".names")
    module = open_module(model)
    if not isinstance(module, Darknet):
        found = type(module).__name__
        raise BadInput(f"Expected a module from harness.load, found {found}. {USE_EXPORT}")
    net = fitted_network(module)
    params = current_params(module, net)
    for layer in net.weighted:
        problem = flaw(params[layer.index])
        layer.require(not problem, "", f"its {problem}. Save the module before it diverges.")
    _require_same_function(module, Darknet(net, params))
    if not trust_cfg:
        _require_darknets_input(net, params)
    labels = list(module.names)
    if labels and len(labels) != net.classes:
        raise BadInput(
            f"Expected {net.classes} class names in the module's `names`, found {len(labels)}. "
            "Assign the right ones, or an empty list."
        )
    notes: list[str] = []
    if for_training:
        net, params, notes = with_training_cfg(net, params, helper_layers(net))
    if for_training and not verbatim:
        params, scale_notes = at_training_scale(net, params)
        notes += scale_notes
    net = renamed(as_we_write_it(net, training_readers(net), labels=labels), str(cfg))
    bundle = whole_model(weights, net.text, None, labels)
    if for_training:
        bundle, usage = with_usage(
            bundle, net, labels, names if labels else None, for_training=True
        )
        notes += usage.notes(portability(net).forks) if usage else []
    bundle.guard(module.files)
    bundle.write(lambda file: write_weights(file, net.weighted, params, verbatim))
    return Saved(cfg, weights, names if labels else None, notes)


def _require_darknets_input(net: Network, params: dict[int, Params]) -> None:
    """Training in PyTorch may have gone on with a normalisation, which the cfg lacks."""
    source = Source(net, params)
    plain = SourceRequest()
    weigh_input_range(source, plain, Scaling.stated(plain, net.shape[0]), may_ask=False)
    for difference in source.differences:
        raise BadInput(
            f"{difference.message} Use harness.export with mean= and std=, which adds a layer for "
            "them. If it was trained on plain 0..1, pass trust_cfg=True."
        )


def _require_same_function(module: Darknet, rebuilt: Darknet) -> None:
    """Shapes do not show another stride, another activation, or a layer that was added."""
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(1, *rebuilt.net.shape, generator=generator)
    found = run(Model(module), image, lambda op, results: None)
    wanted = Model(rebuilt)(image)
    if len(found) != len(wanted) or not all(map(_is_close, found, wanted)):
        raise BadInput(
            f"The module no longer computes what {module.net.file} describes. {USE_EXPORT}"
        )


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    slack = _ROUNDING * float(wanted.nan_to_num(0, 0, 0).abs().max())
    return found.shape == wanted.shape and torch.allclose(found, wanted, 0, slack, equal_nan=True)
