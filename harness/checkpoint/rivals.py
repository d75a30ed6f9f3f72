"""List a layer's rivals: other activations, pools or route groups that would keep every shape."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from harness.causes import Cause
from harness.checkpoint.statistics import HARD_SWISH
from harness.formats.layer import Layer

# The commonest come first, since the first wins where two match about as well.
ACTIVATIONS = ("linear", "relu", "leaky", "swish", "mish", "relu6", "relie", HARD_SWISH)
POOL_SIZES = (3, 5, 7, 9, 13)  # those of SPP blocks
MAX_GROUPS = 4  # of a route; more are slow to try, and no known network has them
KIND = "kind"  # a rival's key where the section's name changes, and not one of its keys
_OTHER_POOL = {"maxpool": "local_avgpool", "local_avgpool": "maxpool"}


@dataclass(frozen=True)
class Rival:
    """Another value for one key. Layers that are likely to be wrong together have equal rivals."""

    cause: Cause
    key: str
    stated: str | int  # the cfg's value
    value: str | int
    only_in: str = ""  # a kind of layer, which keeps its rivals apart from those of other kinds

    def in_place_of(self, layer: Layer) -> Layer:
        """Return a copy of the layer with this value."""
        if self.key == KIND:
            return replace(layer, kind=str(self.value))
        options = layer.options | {self.key: self.value}
        if self.cause == Cause.POOL_SIZE:
            options["padding"] = int(self.value) - 1
        return replace(layer, options=options)


def rivals_of(layer: Layer) -> Iterator[Rival]:
    yield from _other_activations(layer)
    if layer.kind == "route" and layer["groups"] <= MAX_GROUPS:
        yield from _other_values(layer, Cause.WIRING, "group_id", range(layer["groups"]))
    if layer.kind in _OTHER_POOL:
        yield Rival(Cause.OPERATION, KIND, layer.kind, _OTHER_POOL[layer.kind])
        if _keeps_its_input_size(layer):
            yield from _other_values(layer, Cause.POOL_SIZE, "size", POOL_SIZES)


def _other_activations(layer: Layer) -> Iterator[Rival]:
    # A logistic is a gate or a part of the decoding, and none of the rivals could do its job.
    if layer.options.get("activation") in (None, "logistic"):
        return
    for rival in _other_values(layer, Cause.ACTIVATION, "activation", ACTIVATIONS):
        # Whether convolutions have an activation, and whether shortcuts do, are two choices.
        is_about_linear = "linear" in (rival.stated, rival.value)
        yield replace(rival, only_in=layer.kind) if is_about_linear else rival


def _other_values(
    layer: Layer, cause: Cause, key: str, values: Iterable[str | int]
) -> Iterator[Rival]:
    for value in values:
        if value != layer[key]:
            yield Rival(cause, key, layer[key], value)


def _keeps_its_input_size(pool: Layer) -> bool:
    return pool["stride_x"] == pool["stride_y"] == 1 and pool["padding"] == pool["size"] - 1
