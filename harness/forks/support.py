"""Which layers, keys and activations each fork would ignore or misread."""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.formats.kinds import ACTIVATIONS, KINDS, matters
from harness.formats.layer import Layer
from harness.formats.network import Network

# The kinds of layer on which these activations work. Elsewhere they give all zeros on the CPU,
# since activations.c:activate has no case for them.
_ONLY_ON = {
    **dict.fromkeys(("swish", "mish"), ("convolutional", "shortcut")),
    "hard_mish": ("convolutional",),
    **{name: ("convolutional",) for name in ACTIVATIONS if name.startswith("normalize_channels")},
}


def misreadings(net: Network, fork: Fork) -> list[Difference]:
    """Return where `fork` computes another function, however tidy the cfg's text is."""
    found = [
        Difference(Cause.UNSUPPORTED, layer.index, f"{layer.place(key)}: {fork.title} {what}.", "")
        for layer in net.layers
        for key, what in _problems(net, layer, fork)
    ]
    for faults in fork.faults:
        found += faults(net)
    return sorted(found, key=lambda difference: difference.layer or 0)


def able_forks(net: Network) -> list[Fork]:
    """Return the forks that compute all the layers. Their parsers and builds may still object."""
    return [fork for fork in FORKS.values() if not misreadings(net, fork)]


def _is_irregular_pointwise(layer: Layer) -> bool:
    """Whether it is a 1×1 convolution with padding, or with only a vertical stride."""
    if layer.kind != "convolutional" or layer["size"] != 1:
        return False
    strides_only_vertically = layer["stride_x"] == 1 and layer["stride_y"] > 1
    return bool(layer["padding"] or strides_only_vertically)


def _problems(net: Network, layer: Layer, fork: Fork) -> Iterator[tuple[str, str]]:
    """Yield each key at fault, or "" for the whole layer, and what the fork does there."""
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
    if _is_irregular_pointwise(layer) and not fork.unfolds_pointwise:
        yield "", "misreads a 1×1 kernel with padding, or with only a vertical stride"
    if layer.is_head and layer["classes"] != net.classes:
        yield "classes", "needs the same number of classes in every head"
    yield from fork.limits(net, layer)
