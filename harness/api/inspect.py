"""`inspect`: what a file holds, and whether it fits a cfg. Only a checkpoint needs torch."""

from dataclasses import dataclass, field
from pathlib import Path

from harness.api.arguments import public
from harness.causes import Cause
from harness.errors import BadInput, inapplicable
from harness.files import StrPath
from harness.forks.portability import portability
from harness.formats.fit import impostor, misfit, unusable
from harness.formats.layer import Layer, dims
from harness.formats.network import Network, read_network
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import HEADER, WeightsFile


@dataclass
class Inspection:
    kind: str  # cfg, weights or checkpoint
    columns: tuple[str, ...] = ()
    rows: list[tuple[str, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str | None = None  # why the file does not fit, or cannot be used


@public
def inspect(file: StrPath, *, cfg: StrPath | None = None, entry: str | None = None) -> Inspection:
    """Show what a cfg, a .weights file or a checkpoint holds.

    Args:
        file: Any of those.
        cfg: A cfg that the weights or the checkpoint should fit.
        entry: Which model to take, from a checkpoint that holds several.
    """
    if Path(file).suffix.lower() == ".cfg":
        inapplicable(f"{file} is a cfg", cfg=cfg, entry=entry)
        return _layers("cfg", read_network(file), len(HEADER))
    net = read_network(cfg) if cfg else None
    if is_checkpoint(file):
        return _checkpoint(file, net, entry)
    inapplicable(f"{file} is not a checkpoint", entry=entry)
    return _weights(WeightsFile(file), net)


def _layers(kind: str, net: Network, header: int) -> Inspection:
    def row(layer: Layer) -> tuple[str, ...]:
        offset = f"{header + 4 * layer.start:,}" if layer.arrays else ""
        arrays = ", ".join(f"{name} {dims(shape)}" for name, shape in layer.arrays.items())
        return str(layer.index), str(layer.line()), layer.kind, dims(layer.shape), offset, arrays

    size = f"{len(net.layers)} layers on {dims(net.shape)}, with {net.floats:,} weights in "
    notes = [f"{size}{header + 4 * net.floats:,} bytes.", *portability(net).notes]
    return Inspection(
        kind,
        ("layer", "line", "kind", "output", "byte", "arrays"),
        list(map(row, net.layers)),
        notes,
    )


def _weights(file: WeightsFile, net: Network | None) -> Inspection:
    problem, header = misfit(file, net) if net else impostor(file), file.header
    if problem and problem.cause == Cause.NOT_WEIGHTS:
        raise BadInput(f"{problem.message} {problem.fix}")
    found = _layers("weights", net, header.size) if net else Inspection("weights")
    found.notes.append(
        f"{file.size:,} bytes: a {header.size}-byte header with version {header.version} and "
        f"seen={header.seen}, then {(file.size - header.size) / 4:,.12g} floats."
    )
    if problem := problem or unusable(file, net):
        found.problem = f"{problem.message} {problem.fix}"
    else:
        found.notes.append(f"It fits {net.file}." if net else "Pass --cfg to see its layers.")
    return found


def _checkpoint(path: StrPath, net: Network | None, entry: str | None) -> Inspection:
    from harness.checkpoint.load import load_checkpoint
    from harness.sources.read import read_source
    from harness.sources.request import SourceRequest

    checkpoint, layers = load_checkpoint(path, entry), {}
    found = Inspection("checkpoint", ("key", "shape", "type", "layer"), notes=checkpoint.notes)
    if net:
        try:
            source = read_source(SourceRequest(path, entry=entry), net)
            layers = {key: str(i) for i, p in source.params.items() for key in p.keys.values()}
            source.require_agreement()
            found.notes = [*source.notes, f"It fits {net.file}."]
        except BadInput as error:
            found.problem = str(error)
    for key, tensor in checkpoint.tensors.items():
        found.rows.append(
            (key, dims(tensor.shape), str(tensor.dtype).removeprefix("torch."), layers.get(key, ""))
        )
    return found
