"""A checkpoint with a cfg as a source. Its tensors are placed by keys, shapes and order."""

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.mapping import Method, map_checkpoint
from harness.checkpoint.units import Unit
from harness.facts import Basis, Fact
from harness.formats.implicit import with_implicit_folded
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import Arrays, Params
from harness.sources.added_layers import added_params, with_floors
from harness.sources.exported import repeat_export_changes
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling, fills_first_layer
from harness.sources.source import Source

# Order and shape alone are no basis. The audit has to confirm them.
_BASES = {Method.FILE: Basis.GIVEN, Method.COMMENTS: Basis.GIVEN, Method.INDICES: Basis.READ}


def from_checkpoint(checkpoint: Checkpoint, net: Network, request: SourceRequest) -> Source:
    """Map the checkpoint's tensors to the cfg's layers, and make those that it cannot hold."""
    params = {}
    if fills_first_layer(net, request):
        params[0] = Scaling.stated(request, net.shape[0]).as_layer()
    added = added_params(net)
    mapping = map_checkpoint(checkpoint, net, request.mapping, len(params), added)
    for index, unit in mapping.units.items():
        params[index] = Params(_arrays(checkpoint, unit, net.layers[index]), keys=unit.keys)
    if added.keys() - params.keys():  # a checkpoint that was made from the weights has them all
        in_order = dict(sorted((params | added).items()))
        params = with_floors(net, in_order)

    source = Source(net, params, checkpoint, movable=mapping.movable)
    source.notes += [*checkpoint.notes, f"Mapped {len(mapping.units)} layers by {mapping.method}."]
    if mapping.method in _BASES:
        source.claim(Fact.ORDER, _BASES[mapping.method], f"from {mapping.method}")
    with_implicit = {index for index, unit in mapping.units.items() if unit.implicit}
    repeat_export_changes(source, with_implicit)
    return source


def _arrays(checkpoint: Checkpoint, unit: Unit, layer: Layer) -> Arrays:
    """Read a unit's tensors, in the shapes that the layer has for them."""
    arrays = {}
    for name, key in unit.keys.items():
        array = checkpoint.array(key)
        arrays[name] = array.reshape(layer.arrays.get(name, array.shape))
    implicit = {name: checkpoint.array(key) for name, key in unit.implicit.items()}
    return with_implicit_folded(arrays, implicit)
