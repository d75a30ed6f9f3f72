"""Which layers, keys and activations each fork would ignore or misread."""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.formats.kinds import ACTIVATIONS, KINDS, matters
from harness.formats.layer import Layer
from harness.formats.network import Network

# Elsewhere these give all zeros on the CPU (activations.c:activate has no case for them).
_ONLY_ON = {
    **dict.fromkeys(("swish", "mish"), ("convolutional", "shortcut")),
    **{n: ("convolutional",) for n in ACTIVATIONS if n.startswith(("hard_mish", "normalize"))},
}


def misreadings(net: Network, fork: Fork) -> list[Difference]:
    """Where `fork` computes another function, however tidy the cfg's text is."""
    found = [
        Difference(Cause.UNSUPPORTED, layer.index, f"{layer.place(key)}: {fork.title} {what}.", "")
        for layer in net.layers
        for key, what in _problems(net, layer, fork)
    ]
    for faults in fork.faults:
        found += faults(net)
    return sorted(found, key=lambda difference: difference.layer or 0)


def able_forks(net: Network) -> list[Fork]:
    """Those that have all of the network's layers. Their parsers and builds may still object."""
    return [fork for fork in FORKS.values() if not misreadings(net, fork)]


def _pointwise(layer: Layer) -> bool:
    return layer.kind == "convolutional" and layer["size"] == 1


def _problems(net: Network, layer: Layer, fork: Fork) -> Iterator[tuple[str, str]]:
    kind = KINDS[layer.kind]
    if fork.name not in kind.forks:
        yield "", "cannot run this layer"
        return
    for name, key in kind.keys.items():
        if fork.name not in key.forks and matters(layer, name):
            yield name, f"ignores {name}={layer.section.values[name]}"
    activation = layer.options.get("activation", "linear")
    if fork.name not in ACTIVATIONS[activation]:
        yield "activation", f"does not compute activation={activation}"
    elif fork.activates_by_kind and layer.kind not in _ONLY_ON.get(activation, KINDS):
        yield "activation", f"gives zeros for activation={activation} on this kind of layer"
    odd = _pointwise(layer) and (layer["padding"] or layer["stride_x"] == 1 < layer["stride_y"])
    if odd and not fork.unfolds_pointwise:
        yield "", "misreads a 1×1 kernel with padding, or with only a vertical stride"
    if layer.is_head and layer["classes"] != net.classes:
        yield "classes", "needs the same number of classes in every head"
    yield from fork.limits(net, layer)
