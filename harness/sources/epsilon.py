"""The batch-norm epsilon, which a state dict does not record."""

from dataclasses import replace

import torch

from harness.errors import BadInput
from harness.formats.network import Network, smaller
from harness.formats.params import Params
from harness.sources.code_bases import possible_epsilons
from harness.sources.pickled import pickled_eps
from harness.sources.source import Source


def settle_eps(source: Source, given: float | None) -> tuple[str, float | None]:
    """Set each layer's epsilon. Returns why, and another value that the file could mean."""
    checkpoint, params = source.checkpoint, source.params
    pickled = {
        i: checkpoint and pickled_eps(checkpoint, p.keys) for i, p in params.items() if p.normalised
    }
    if source.binding and not given:
        if others := {eps for i, eps in pickled.items() if eps and eps != params[i].eps}:
            raise BadInput(
                f"The model's batch norms lack the epsilon {min(others):g} that the checkpoint was "
                "trained with. Set it in the model, or choose one with --bn-eps."
            )
        return "from the model", None
    known, name = possible_epsilons(source)
    first, *rest = known or (1e-5, 1e-3)
    for index, eps in pickled.items():
        params[index] = replace(params[index], eps=given or eps or first)
    if given:
        return "from --bn-eps", None
    if all(pickled.values()):
        return "from the pickled model", None
    return f"as in {name}" if known else "PyTorch's default", next(iter(rest), None)


def effect(net: Network, params: dict[int, Params], other: float) -> str:
    """How far the other epsilon would move the outputs on a photograph."""
    norms = [p for p in params.values() if p.normalised]
    if all(abs(other - p.eps) < 1e-4 * p.arrays["variance"].min() for p in norms):
        return f"{other:g} would make no difference"
    from harness.detection.heads import decode
    from harness.images import photograph
    from harness.reference.module import Darknet

    net = smaller(net)
    x = torch.from_numpy(photograph(net.shape))
    sides = (
        Darknet(net, p).outputs(x)
        for p in (params, {i: replace(p, eps=other) for i, p in params.items()})
    )
    most = 0.0
    with torch.no_grad():
        for (layer, a), (_, b) in zip(*sides, strict=True):
            if layer.is_head:
                first, second = (decode(layer, y.numpy(), net.shape).scores for y in (a, b))
                most = max(most, float(abs(first - second).max()))
            elif layer is net.output:
                most = float((a - b).abs().max())
    return f"{other:g} would move the scores by up to {most:.2g}; --bn-eps sets it"
