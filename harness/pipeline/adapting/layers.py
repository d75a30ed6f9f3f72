"""Choose the layers that `adapt` takes from a model."""

from harness.console import listed
from harness.errors import BadInput
from harness.formats.network import Network
from harness.formats.params import Params
from harness.formats.training import helper_layers

MOST_LISTED = 200  # layers in a message. The user may need every number, to paste it


def chosen_layers(
    net: Network, params: dict[int, Params], layers: list[int] | None, cutoff: int | None
) -> dict[int, Params]:
    """Return the arrays of the layers that are listed and lie below the cutoff."""
    count = len(net.layers)
    is_cutoff_valid = cutoff is None or 0 < cutoff <= count
    are_layers_valid = all(0 <= index < count for index in layers or ())
    if not (is_cutoff_valid and are_layers_valid):
        raise BadInput(f"{net.file} has layers 0 to {count - 1}. Correct --layers or --cutoff.")
    wanted = {layer.index for layer in net.weighted if layer.index < (cutoff or count)}
    wanted &= set(params if layers is None else layers)
    if not wanted:
        raise BadInput("The source has no weights there. Choose other --layers.")
    if absent := sorted(wanted - params.keys()):
        raise BadInput(
            f"The source has no weights for layers {listed(absent)}. Choose other --layers."
        )
    return {index: params[index] for index in wanted}


def require_same_shapes(old: Network, new: Network, params: dict[int, Params]) -> None:
    """Refuse to move these layers to the same indices of a network that has other shapes there."""
    for index in params:
        layer = old.layers[index]
        is_same = index < len(new.layers) and new.layers[index].arrays == layer.arrays
        layer.require(is_same, "", f"{new.file} has other shapes here. Leave it out with --layers.")


def require_helper_layers(net: Network, params: dict[int, Params]) -> None:
    """Refuse to initialise a helper layer. Training keeps it fixed, so it would stay noise."""
    if lost := sorted(helper_layers(net) - params.keys()):
        raise BadInput(
            f"{net.file}: layers {listed(lost, MOST_LISTED)} hold the constants of an operation, "
            "which cannot be initialised. Add them to --layers, or take them from a file with "
            "--rest."
        )
