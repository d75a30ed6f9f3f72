"""`convert` and `load`: from a checkpoint to darknet's weights, and back."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
from torch import nn

from harness.api.options import SourceOptions, request
from harness.console import listed
from harness.errors import BadInput, only_keywords_of
from harness.files import StrPath, atomic, check_outputs, clear_errors
from harness.forks.portability import portability
from harness.formats.fit import read_params
from harness.formats.network import Network, read_network
from harness.formats.params import Params, initial
from harness.formats.sniff import CHECKPOINTS, is_checkpoint
from harness.formats.weights import HEADER, WeightsFile, write_weights
from harness.reference.module import Darknet
from harness.sources.read import read_source


@dataclass
class Conversion:
    output: Path
    layers: list[int]  # those whose arrays were written
    runs_on: list[str]  # the forks that compute all of the cfg
    audit: str
    notes: list[str]


@clear_errors
def convert(
    source: StrPath | None,
    *,
    cfg: StrPath,
    output: StrPath,
    verbatim: bool = False,
    template: StrPath | None = None,
    **options: Unpack[SourceOptions],
) -> Conversion:
    """A checkpoint (or `model` alone) becomes .weights, and .weights become a checkpoint.

    On the way back, `model` or a `template` checkpoint supplies the key names.
    """
    only_keywords_of(SourceOptions, options)
    net, suffix = read_network(cfg), Path(output).suffix.lower()
    check_outputs([output], [source, cfg, template, options.get("mapping")])
    forward = source is None or is_checkpoint(source)
    if forward == (suffix in CHECKPOINTS):
        wanted = ".weights" if forward else ".pth or .safetensors"
        raise BadInput(f"{output}: this conversion writes {wanted}. Name the output accordingly.")
    if source and not forward:
        from harness.api.back import write_checkpoint

        params = read_params(WeightsFile(source), net, partial=True)
        notes = write_checkpoint(net, params, output, template, verbatim, options)
        notes += _left_out(net, params)
        return Conversion(Path(output), list(params), portability(net).runs_on, "not-needed", notes)
    if template:
        raise BadInput("--template is for the way back from .weights. Leave it out.")
    found = read_source(request(source, options, add=True), net)
    net = found.net
    found.require_agreement()
    if found.binding:
        from harness.verify.rehearse import rehearse

        rehearse(net, found.binding)
    with atomic(output, len(HEADER) + 4 * net.floats) as file:
        write_weights(file, net.weighted, found.params, verbatim, found.streamed)
    forks, notes = portability(net).runs_on, portability(net).notes
    return Conversion(Path(output), list(found.params), forks, found.audit, found.notes + notes)


def _left_out(net: Network, params: dict[int, Params]) -> list[str]:
    missing = [layer.index for layer in net.weighted if layer.index not in params]
    return (
        [f"The file is partial, and leaves out layers {listed(missing, 200)}."] if missing else []
    )


@clear_errors
def load(cfg: StrPath, weights: StrPath | None = None) -> nn.Module:
    """A trainable module, in eval mode. What a partial file lacks starts afresh."""
    net, rng = read_network(cfg), np.random.default_rng(0)
    found = read_params(WeightsFile(weights), net, partial=True) if weights else {}
    for note in _left_out(net, found) if weights else ():
        warnings.warn(f"{weights}: {note} They are initialised.", stacklevel=3)
    # Copies, so that the module outlives the file.
    params = {i: Params({name: a.copy() for name, a in p.arrays.items()}) for i, p in found.items()}
    return Darknet(net, {x.index: params.get(x.index) or initial(x, rng) for x in net.weighted})
