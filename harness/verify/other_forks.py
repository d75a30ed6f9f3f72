"""Predict, with our own reference, what the forks that did not run make of these weights."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from harness.causes import Cause, Difference
from harness.forks.builds import observed_layers
from harness.forks.fork import Fork
from harness.forks.portability import Portability
from harness.formats.network import Network, at_small_size
from harness.formats.params import Params
from harness.images import STRETCH, find_images, fit, photograph, to_input
from harness.reference.module import Darknet
from harness.verify.compare import layer_error
from harness.verify.sides import CfgSide

# From this variance up, every fork's batch norm gives the same gain to within 1e-5.
_SAFE_VARIANCE = 0.5
# A lone file says nothing about the formula that it was trained with. Published files move by up
# to 1.2% of a layer's range between the forks' formulas, and still find the same things.
LONE_FILE_TOLERANCE = 0.05


def exponents_on_photographs(net: Network, params: Mapping[int, Params]) -> dict[int, float]:
    """Return the largest number that each activation gives to exp, on the shipped photographs."""
    if not observed_layers(net):
        return {}
    net = at_small_size(net)
    side = CfgSide(net, params)
    for path in find_images([]):
        pixels, _ = fit(path, net.shape, STRETCH)
        side.run(torch.from_numpy(to_input(pixels)), lambda layer, output: None)
    return side.exponents


def add_norm_faults(
    found: Portability,
    net: Network,
    written: Mapping[int, Params],
    meant: Mapping[int, Params],
    tolerance: float,
    proven: Fork | None = None,
) -> None:
    """Leave out the forks whose batch-norm formula takes `written` away from what was `meant`.

    `proven` is a fork whose CPU code has just run these arrays, and so needs no prediction.
    """
    forks = [fork for fork in found.forks if fork != proven]
    for fork, fault in norm_faults(net, written, meant, forks, tolerance):
        found.obstacles[fork].append(fault)


@torch.no_grad()
def norm_faults(
    net: Network,
    written: Mapping[int, Params],
    meant: Mapping[int, Params],
    forks: Sequence[Fork],
    tolerance: float,
) -> Iterator[tuple[Fork, Difference]]:
    """Yield each fork whose batch norm takes `written` away from `meant` on a photograph.

    The layers run only as far as the caller reads, so the first fault comes quickly.
    """
    variances = [own.arrays["variance"].min() for own in written.values() if own.normalised]
    if min(variances, default=_SAFE_VARIANCE) >= _SAFE_VARIANCE:
        return
    small = at_small_size(net)
    x = torch.from_numpy(photograph(small.shape))
    # Forks with the same formula read a file alike, so each formula is run once.
    by_formula: dict[str, list[Fork]] = {}
    for fork in forks:
        by_formula.setdefault(fork.norm_divisor(cuda=False), []).append(fork)
    runs = {}
    for formula, (fork, *_) in by_formula.items():
        read = {index: fork.as_read(params, cuda=False) for index, params in written.items()}
        runs[formula] = Darknet(small, read).outputs(x)

    for layer, expected in Darknet(small, meant).outputs(x):
        for formula in list(runs):
            _, found = next(runs[formula])
            error = layer_error(expected, found.contiguous().numpy())
            if error > tolerance:
                del runs[formula]
                for fork in by_formula[formula]:
                    yield fork, _norm_fault(net, fork, layer.index, error)
        if not runs:
            return


def _norm_fault(net: Network, fork: Fork, index: int, error: float) -> Difference:
    message = (
        f"{net.layers[index].place()}: {fork.title} divides by {fork.norm_divisor(cuda=False)} on "
        f"a CPU, which moves this layer's output by {error:.2g} of its range."
    )
    fix = "`convert` without --verbatim, from the checkpoint or through a .pth, suits every fork."
    return Difference(Cause.BN_EPS, index, message, fix)
