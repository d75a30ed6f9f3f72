"""A checkpoint with a cfg as a source. Its tensors are placed by keys, shapes and order."""

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.mapping import map_checkpoint
from harness.checkpoint.units import Unit
from harness.formats.network import Network
from harness.formats.params import Arrays, Params, per_filter
from harness.sources.request import SourceRequest
from harness.sources.source import Source


def from_checkpoint(checkpoint: Checkpoint, net: Network, request: SourceRequest) -> Source:
    mapping = map_checkpoint(checkpoint, net, request.mapping)
    params = {}
    for index, unit in mapping.units.items():
        shapes = net.layers[index].arrays
        arrays = {name: checkpoint.array(key) for name, key in unit.keys.items()}
        arrays = {name: a.reshape(shapes.get(name, a.shape)) for name, a in arrays.items()}
        _fold_implicit(checkpoint, unit, arrays)
        params[index] = Params(arrays, keys=unit.keys)
    basis = {"index": "the layer indices in its keys", "file": "the mapping file"}
    how = f"Mapped {len(params)} layers by {basis.get(mapping.basis, 'order and shape')}."
    source = Source(net, params, checkpoint, movable=mapping.movable, doubt=mapping.doubt)
    source.notes += [*checkpoint.notes, how]
    return source


def _fold_implicit(checkpoint: Checkpoint, unit: Unit, a: Arrays) -> None:
    """YOLOv7's heads compute im · (W · (x + ia) + b)."""
    values = {name: checkpoint.array(key).ravel() for name, key in unit.implicit.items()}
    if "ia" in values:
        a["bias"] = a["bias"] + a["kernel"].reshape(unit.shape[:2]) @ values["ia"]
    if "im" in values:
        a["bias"] = a["bias"] * values["im"]
        a["kernel"] = a["kernel"] * per_filter(values["im"], a["kernel"])
