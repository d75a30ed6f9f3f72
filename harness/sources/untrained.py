"""Notice a model whose checkpoint was forgotten. Both sides would agree on its random weights."""

import torch
from torch import nn

from harness.console import listed
from harness.errors import BadInput
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.recording.model import batch_norms, open_module

_OTHER_SEED = 1  # any but the one that `open_module` takes by default


def refuse_untrained(source: Source, request: SourceRequest) -> None:
    if reason := untrained_reason(source) or _drawn_at_random(source, request):
        raise BadInput(
            f"The model's weights are freshly initialised: {reason}. Give its checkpoint too. To "
            "write them as they are, pass --untrained."
        )


def untrained_reason(source: Source) -> str:
    """Say why a module's batch norms show it to be untrained, or return an empty string."""
    if source.checkpoint or not source.binding:
        return ""
    norms = batch_norms(source.binding.model.module)
    if norms and all(map(_is_fresh, norms)):
        return "no batch norm has ever seen an image"
    return ""


def _is_fresh(norm: nn.Module) -> bool:
    """Whether a batch norm still has the statistics and the bias that it was created with."""
    state = norm.state_dict()
    shifts = [state[name] for name in ("running_mean", "bias") if name in state]
    return bool((state["running_var"] == 1).all()) and not any(shift.any() for shift in shifts)


def _drawn_at_random(source: Source, request: SourceRequest) -> str:
    """Say which tensors the factory draws at random, or return an empty string.

    A factory that loads its own weights gives the same ones under any seed.
    """
    if source.checkpoint or not source.binding:
        return ""
    if request.model is None or isinstance(request.model, nn.Module):
        return ""
    first = source.binding.model.module.state_dict()
    second = open_module(request.model, seed=_OTHER_SEED).state_dict()
    used = [key for params in source.params.values() for key in params.keys.values()]
    drawn = [key for key in used if not torch.equal(first[key], second[key])]
    return f"the factory draws {listed(drawn, 3)} at random" if drawn else ""
