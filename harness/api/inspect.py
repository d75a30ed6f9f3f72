"""`inspect`: what a file holds, and whether it fits a cfg. Only a checkpoint needs torch."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness.api.arguments import path_or_module
from harness.api.boundary import public
from harness.api.inspection import Inspection, LayerInfo, TensorInfo, WeightsInfo
from harness.causes import Cause
from harness.errors import BadInput, inapplicable
from harness.files import StrPath
from harness.forks.portability import portability
from harness.formats.layer import Layer
from harness.formats.network import Network, read_network
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import FLOAT_BYTES, HEADER, WeightsFile
from harness.formats.weights_match import not_weights_file, unusable, weights_mismatch
from harness.sources.request import SourceRequest

if TYPE_CHECKING:
    from torch import Tensor, nn


@public
def inspect(
    file: "StrPath | nn.Module", *, cfg: StrPath | None = None, entry: str | None = None
) -> Inspection:
    """Show what a cfg, a .weights file, a checkpoint or a module holds.

    Args:
        file: Any of those.
        cfg: A cfg that the weights, the checkpoint or the module should fit.
        entry: Which model to take, from a checkpoint that holds several.

    Returns:
        The layers or the tensors. If they do not fit the cfg, its `problem` says why.

    Raises:
        BadInput: The file cannot be read, or an option does not apply to it.
    """
    file = path_or_module(file)
    if isinstance(file, str | os.PathLike) and Path(file).suffix.lower() == ".cfg":
        inapplicable(f"{file} is a cfg", cfg=cfg, entry=entry)
        return _of_cfg(read_network(file), len(HEADER))
    net = read_network(cfg) if cfg else None
    if not isinstance(file, str | os.PathLike):
        return _of_module(file, net, entry)
    if is_checkpoint(file):
        return _of_checkpoint(file, net, entry)
    inapplicable(f"{file} is not a checkpoint", entry=entry)
    return _of_weights(WeightsFile(file), net)


def _of_cfg(net: Network, header_size: int) -> Inspection:
    """Describe a cfg. Its layers' offsets are those after a header of `header_size` bytes."""
    forks = portability(net)
    return Inspection(
        kind="cfg",
        cfg=net.file,
        input_shape=net.shape,
        floats=net.floats,
        layers=[_layer_info(layer, header_size) for layer in net.layers],
        runs_on=forks.runs_on,
        notes=forks.notes,
    )


def _layer_info(layer: Layer, header_size: int) -> LayerInfo:
    offset = header_size + FLOAT_BYTES * layer.start if layer.arrays else None
    return LayerInfo(layer.index, layer.line(), layer.kind, layer.shape, offset, dict(layer.arrays))


def _of_weights(file: WeightsFile, net: Network | None) -> Inspection:
    """Describe a .weights file, and what is wrong with it. Another kind of file is refused."""
    problem = weights_mismatch(file, net) if net else not_weights_file(file)
    if problem and problem.cause == Cause.NOT_WEIGHTS:
        raise BadInput(str(problem))
    problem = problem or unusable(file, net)
    header = file.header
    version = (header.major, header.minor, header.revision)
    return replace(
        _of_cfg(net, header.size) if net else Inspection("weights"),
        kind="weights",
        weights=WeightsInfo(file.size, header.size, version, header.seen),
        problem=str(problem) if problem else None,
    )


def _of_checkpoint(path: StrPath, net: Network | None, entry: str | None) -> Inspection:
    from harness.checkpoint.load import load_checkpoint

    checkpoint = load_checkpoint(path, entry)
    request = SourceRequest(path, entry=entry)
    return _of_tensors("checkpoint", checkpoint.tensors, checkpoint.notes, request, net)


def _of_module(module: "nn.Module", net: Network | None, entry: str | None) -> Inspection:
    from harness.tracing.recording.model import unwrapped

    request = SourceRequest(model=module, entry=entry)
    return _of_tensors("module", unwrapped(module).state_dict(), [], request, net)


def _of_tensors(
    kind: str,
    tensors: "Mapping[str, Tensor]",
    notes: list[str],
    request: SourceRequest,
    net: Network | None,
) -> Inspection:
    """List the tensors and, if there is a cfg, find the layer of each."""
    from harness.sources.read import read_source

    layer_by_key: dict[str, int] = {}
    problem = None
    if net:
        try:
            source = read_source(request, net)
            for index, params in source.params.items():
                layer_by_key |= dict.fromkeys(params.keys.values(), index)
            source.require_agreement()
            notes = source.notes
        except BadInput as error:
            problem = str(error)
    infos = []
    for key, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        infos.append(TensorInfo(key, tuple(tensor.shape), dtype, layer_by_key.get(key)))
    cfg = net.file if net else None
    return Inspection(kind, cfg, tensors=infos, notes=notes, problem=problem)
