"""Make a trainable module of darknet's files."""

from pathlib import Path

import numpy as np

from harness.console import listed, say
from harness.errors import BadInput
from harness.facts import Basis
from harness.files import StrPath
from harness.formats.names import find_names
from harness.formats.network import Network
from harness.formats.params import Params, flaw, initial, scaled_back
from harness.formats.training import helper_layers
from harness.pipeline.adapting.layers import MOST_LISTED
from harness.pipeline.input_evidence import input_evidence
from harness.reference.module import Darknet


def as_module(
    net: Network,
    params: dict[int, Params],
    weights: StrPath | None,
    names: StrPath | None = None,
    for_training: bool = False,
) -> Darknet:
    """Build a module from the arrays that were read from `weights`. Other layers start afresh."""
    rng = np.random.default_rng(0)
    complete = {}
    for layer in net.weighted:
        if layer.index not in params:
            complete[layer.index] = initial(layer, rng)
            continue
        arrays = params[layer.index].arrays
        # Copies, so that the module outlives the file.
        own = Params({name: array.copy() for name, array in arrays.items()})
        complete[layer.index] = scaled_back(own) if for_training else own
    module = Darknet(net, complete)
    for index in helper_layers(net) & params.keys():
        module.layers[index].requires_grad_(False)
    module.names = _class_names(net, names)
    module.files = [Path(path).absolute() for path in (net.file, weights) if path]
    if params and not any(map(flaw, complete.values())):
        module.came_with_input_doubt = bool(input_evidence(net, complete).questions)
    return module


def partial_file_notes(net: Network, params: dict[int, Params]) -> list[str]:
    """Return a note that lists the layers which a partial file lacks, or none for a whole file."""
    missing = [layer.index for layer in net.weighted if layer.index not in params]
    if not missing:
        return []
    return [f"The file is partial, and leaves out layers {listed(missing, MOST_LISTED)}."]


def _class_names(net: Network, given: StrPath | None) -> list[str]:
    """Find the module's class names.

    They are written as the model's own later, so a stray file's names are only offered.
    """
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
