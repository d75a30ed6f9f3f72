"""Where a fork's training goes wrong without a word, although it predicts rightly."""

from collections.abc import Iterator, Sequence

from harness.console import listed
from harness.forks.fork import Fork
from harness.formats.layer import IMAGE
from harness.formats.network import Network

# The kinds with a gradient of their own whose make_*_layer leaves `train` at 0.
_NEVER_CLEARED = ("route", "avgpool", "upsample", "scale_channels", "sam", "connected")


def can_train(net: Network, fork: Fork) -> bool:
    """Whether a fork whose command line runs the network can also train it."""
    _, height, width = net.shape
    return bool(net.heads) or height == width or not fork.trains_square_classifiers


def overwritten_gradients(net: Network) -> list[int]:
    """Return the 1×1 convolutions whose input a later layer reads too.

    The original sets that input's gradient where it should add to it, so the later layer's is lost.
    """
    return [
        layer.index
        for layer in net.layers
        if layer.kind == "convolutional"
        and layer["size"] == 1
        and layer.input_indices[0] != IMAGE
        and len(net.readers[layer.input_indices[0]]) > 1
    ]


def training_caveats(net: Network, forks: Sequence[Fork]) -> Iterator[str]:
    """Yield a warning for each fault that training this network in `forks` would meet."""
    overwriting = overwritten_gradients(net)
    for fork in forks:
        if fork.pointwise_overwrites_gradient and overwriting:
            yield (
                f"In {fork.title}, layers {listed(overwriting)} erase the gradient of the branches "
                "beside them. `export --for-training` writes a cfg that keeps it."
            )
    titles = " and ".join(fork.title for fork in forks if fork.cpu_trains_by_kind)
    present = {layer.kind for layer in net.layers}
    kinds = [f"[{kind}]" for kind in _NEVER_CLEARED if kind in present]
    if titles and kinds:
        frozen = ", and [connected] never learns" if "[connected]" in kinds else ""
        yield (
            f"On a CPU, in {titles}, the gradients of {listed(kinds)} pile up from step to "
            f"step{frozen}. The GPU code does not have that fault."
        )
