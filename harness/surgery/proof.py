"""Run a network before and after surgery, to prove that what was to be kept is the same."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.formats.layer import Layer
from harness.formats.network import Network, at_small_size
from harness.formats.params import Params
from harness.reference.module import Darknet
from harness.surgery import rules
from harness.surgery.class_channels import ADAPT_THE_MODULE
from harness.surgery.network import class_filters

Version = tuple[Network, Mapping[int, Params]]

# Both are fractions of an output's largest value.
_ROUNDING = 1e-4  # where both sides run the same code on the same arrays
_REORDERED_ROUNDING = 1e-3  # where the first layer sums in another order, and all others follow


def require_same_classes(old: Version, new: Version, plan: list[int]) -> None:
    """Refuse unless each class that `plan` keeps has the scores that it had, and boxes too."""
    net = old[0]
    image = random_image(at_small_size(net))
    for end, before, after in zip(_ends(net), _run(old, image), _run(new, image), strict=True):
        filters = class_filters(net, end, plan)
        kept = np.flatnonzero(filters != rules.NEW)
        end.require(
            not kept.size or is_close(after[:, kept], before[:, filters[kept]]),
            "",
            f"expected the kept classes to keep their scores, found others. {ADAPT_THE_MODULE}",
        )


def require_same_on_reordered(old: Version, new: Version, order: Sequence[int]) -> None:
    """Refuse unless the new network computes from channels in `order` what the old one did."""
    net = old[0]
    image = random_image(at_small_size(net))
    reordered = image[:, list(order)]
    for end, before, after in zip(_ends(net), _run(old, image), _run(new, reordered), strict=True):
        end.require(
            is_close(after, before, _REORDERED_ROUNDING),
            "",
            "expected the same output from the reordered channels, found another. Change the "
            "PyTorch module with harness.set_input_channels, and export that.",
        )


def random_image(net: Network) -> Tensor:
    """Return a batch of one image for the network, which is the same each time."""
    return torch.rand(1, *net.shape, generator=torch.Generator().manual_seed(0))


def is_close(found: Tensor, wanted: Tensor, tolerance: float = _ROUNDING) -> bool:
    """Whether they differ by at most `tolerance` times the largest value that is wanted."""
    if found.shape != wanted.shape:
        return False
    largest = float(wanted.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
    return torch.allclose(found, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)


def _ends(net: Network) -> list[Layer]:
    return net.heads or [net.output]


def _run(version: Version, image: Tensor) -> list[Tensor]:
    """Return the scores at each end. A last softmax is left out, since it depends on them all."""
    net, params = version
    wanted = [
        end.input_indices[0] if end.is_head or end.kind == "softmax" else end.index
        for end in _ends(net)
    ]
    # Torch warns of arrays that are mapped from a file, since it cannot write to them.
    writable = {
        index: Params({k: np.require(v, requirements="W") for k, v in own.arrays.items()}, own.eps)
        for index, own in params.items()
    }
    with torch.no_grad():
        outputs = Darknet(at_small_size(net), writable).outputs(image)
        found = {layer.index: output for layer, output in outputs if layer.index in wanted}
    return [found[index] for index in wanted]
