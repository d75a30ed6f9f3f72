"""Report concatenations whose inputs were joined in the opposite order in training."""

import re

from harness.causes import Cause, Difference
from harness.checkpoint.units import HEAD
from harness.formats.cfg import format_value
from harness.formats.layer import Layer
from harness.sources.source import Source

_YAML_LAYER = re.compile(r"model\.\d+\.conv\.weight")  # a plain Conv in a YOLOv5 or YOLOv7 yaml


def reversed_concatenation(source: Source, routes: list[Layer], evidence: str) -> Difference:
    """Return the difference for these routes. `evidence` is the subject of its message."""
    first = routes[0]
    message = (
        f"{first.place('layers')}: {evidence} show that in training these layers "
        "were joined in the opposite order."
    )
    if source.binding:  # the kernels follow the model, so an edit of the cfg would change nothing
        node = source.binding.nodes.get(first.index)
        where = f", at {node.origin.place()}" if node else ""
        fix = f"Reverse the concatenation in the model's forward{where}."
    elif source.checkpoint:
        fix = f"Write {_lines_to_write(routes)}. Or pass --model, which repairs it."
    else:
        fix = f"Write {_lines_to_write(routes)}."
    return Difference(Cause.REVERSED_CONCAT, first.index, message, fix)


def reversed_in_yaml(source: Source) -> Difference | None:
    """Find by a checkpoint's keys the routes that YOLOv5's or YOLOv7's code joins the other way.

    Their yamls join the newest layer first, and YOLOv7's cfg the oldest. Every shape is the same
    either way, so without statistics only the keys can show it.
    """
    if source.binding or not any(HEAD.fullmatch(params.key) for params in source.params.values()):
        return None
    routes = [
        layer
        for layer in source.net.layers
        if layer.kind == "route"
        and layer.input_indices[0] != max(layer.input_indices)
        and _feeds_a_yaml_layer(source, layer)
    ]
    if not routes:
        return None
    message = (
        f"{routes[0].place('layers')}: the keys are those of YOLOv7 or YOLOv5, whose code joins "
        "these layers in the opposite order, and no statistics show that this model differs."
    )
    edits = _lines_to_write(routes)
    fix = f"Write {edits}. Or pass --model, which repairs it, or --trust-cfg if the cfg is right."
    return Difference(Cause.REVERSED_CONCAT, routes[0].index, message, fix)


def _feeds_a_yaml_layer(source: Source, route: Layer) -> bool:
    readers = [source.params.get(reader.index) for reader in source.net.readers[route.index]]
    return any(params and _YAML_LAYER.search(params.key) for params in readers)


def _lines_to_write(routes: list[Layer]) -> str:
    edits = [
        f"layers={format_value(route['layers'][::-1])} at line {route.line('layers')}"
        for route in routes
    ]
    return "; ".join(edits)
