"""Layers that could stand in a cfg in place of its own, since every shape would stay the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from harness.causes import Cause
from harness.checkpoint.statistics import HARD_SWISH
from harness.formats.layer import Layer

# The commonest first, since it wins where two fit about as well.
ACTIVATIONS = ("linear", "relu", "leaky", "swish", "mish", "relu6", "relie", HARD_SWISH)
POOL_SIZES = (3, 5, 7, 9, 13)  # those of SPP blocks
MOST_GROUPS = 4  # of a route; more are slow to try, and no known network has them
KIND = "kind"  # stands for a key, where the section itself is another
_OTHER_POOL = {"maxpool": "local_avgpool", "local_avgpool": "maxpool"}


@dataclass(frozen=True)
class Rival:
    """Another value for one key. Layers that are likely to be wrong together have equal rivals."""

    cause: Cause
    key: str
    stated: str | int
    value: str | int
    only_in: str = ""  # a kind of layer

    def in_place_of(self, layer: Layer) -> Layer:
        if self.key == KIND:
            return replace(layer, kind=str(self.value))
        options = layer.options | {self.key: self.value}
        if self.cause == Cause.POOL_SIZE:
            options["padding"] = int(self.value) - 1
        return replace(layer, options=options)


def rivals_of(layer: Layer) -> Iterator[Rival]:
    activation = layer.options.get("activation")
    # A logistic is a gate or a part of the decoding, and none of the rivals could do its job.
    if activation not in (None, "logistic"):
        for rival in _others(layer, Cause.ACTIVATION, "activation", ACTIVATIONS):
            # Whether convolutions have an activation, and whether shortcuts do, are two choices.
            is_about_linear = "linear" in (rival.stated, rival.value)
            yield replace(rival, only_in=layer.kind) if is_about_linear else rival
    if layer.kind == "route" and layer["groups"] <= MOST_GROUPS:
        yield from _others(layer, Cause.WIRING, "group_id", range(layer["groups"]))
    if layer.kind in _OTHER_POOL:
        yield Rival(Cause.OPERATION, KIND, layer.kind, _OTHER_POOL[layer.kind])
        if _is_in_spp(layer):
            yield from _others(layer, Cause.POOL_SIZE, "size", POOL_SIZES)


def _others(layer: Layer, cause: Cause, key: str, values: Iterable[str | int]) -> Iterator[Rival]:
    for value in values:
        if value != layer[key]:
            yield Rival(cause, key, layer[key], value)


def _is_in_spp(pool: Layer) -> bool:
    return pool["stride_x"] == pool["stride_y"] == 1 and pool["padding"] == pool["size"] - 1
