"""A checkpoint with a cfg as a source. Its tensors are placed by keys, shapes and order."""

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.mapping import Method, map_checkpoint
from harness.checkpoint.units import Unit
from harness.facts import Basis, Fact
from harness.formats.network import Network
from harness.formats.params import Arrays, Params, per_filter
from harness.sources.added_layers import added_params, with_floors
from harness.sources.exported import heed_folding
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling, fills_first_layer
from harness.sources.source import Source

# Order and shape alone are no basis. The audit has to settle them.
_BASES = {Method.FILE: Basis.GIVEN, Method.COMMENTS: Basis.GIVEN, Method.INDICES: Basis.READ}


def from_checkpoint(checkpoint: Checkpoint, net: Network, request: SourceRequest) -> Source:
    params = {}
    if fills_first_layer(net, request):
        params[0] = Scaling.stated(request, net.shape[0]).as_layer()
    added = added_params(net)
    mapping = map_checkpoint(checkpoint, net, request.mapping, len(params), added)
    for index, unit in mapping.units.items():
        shapes = net.layers[index].arrays
        arrays = {name: checkpoint.array(key) for name, key in unit.keys.items()}
        arrays = {name: a.reshape(shapes.get(name, a.shape)) for name, a in arrays.items()}
        _fold_implicit(checkpoint, unit, arrays)
        params[index] = Params(arrays, keys=unit.keys)
    if added.keys() - params.keys():
        params = with_floors(net, dict(sorted((params | added).items())))
    source = Source(net, params, checkpoint, movable=mapping.movable)
    source.notes += [*checkpoint.notes, f"Mapped {len(mapping.units)} layers by {mapping.method}."]
    if mapping.method in _BASES:
        source.claim(Fact.ORDER, _BASES[mapping.method], f"from {mapping.method}")
    heed_folding(source, {index for index, unit in mapping.units.items() if unit.implicit})
    return source


def _fold_implicit(checkpoint: Checkpoint, unit: Unit, a: Arrays) -> None:
    """YOLOv7's heads compute im · (W · (x + ia) + b)."""
    values = {name: checkpoint.array(key).ravel() for name, key in unit.implicit.items()}
    if "ia" in values:
        a["bias"] = a["bias"] + a["kernel"].reshape(unit.shape[:2]) @ values["ia"]
    if "im" in values:
        a["bias"] = a["bias"] * values["im"]
        a["kernel"] = a["kernel"] * per_filter(values["im"], a["kernel"])
