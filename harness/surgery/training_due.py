"""Remember that a module from `load` lost classes of a softmax, until it has been trained."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from harness.reference.module import Darknet
from harness.surgery import softmax_heads

_ATTRIBUTE = "training_due"
# A cast to half precision moves a weight by at most this much, and is no training.
_CAST_RELATIVE = 2**-8  # bfloat16 has 8 significant bits
_CAST_ABSOLUTE = 2**-24  # float16's smallest step


@dataclass(frozen=True)
class TrainingDue:
    """The heads' parameters just after the change, and whether classes were added too."""

    parameters: Tensor
    has_new_classes: bool


def training_due(module: nn.Module) -> TrainingDue | None:
    """Return the record of dropped classes, unless the heads have been trained since."""
    due: TrainingDue | None = vars(module).get(_ATTRIBUTE)
    if due is None or not isinstance(module, Darknet):
        return None
    now = _head_parameters(module)
    if now.shape != due.parameters.shape:
        return None
    is_untrained = torch.allclose(now, due.parameters.to(now), _CAST_RELATIVE, _CAST_ABSOLUTE)
    return due if is_untrained else None


def left_untrained(module: nn.Module, old: int, plan: list[int]) -> list[Darknet]:
    """Return the parts that will need training after `plan`. Call it before their heads change."""
    return [
        part
        for part in module.modules()
        if isinstance(part, Darknet)
        and (training_due(part) or softmax_heads.drops_from_softmax(part.net, old, plan))
    ]


def record(module: Darknet, plan: list[int]) -> None:
    """Note the heads as `plan` has just left them."""
    due = TrainingDue(_head_parameters(module), softmax_heads.adds_classes(plan))
    vars(module)[_ATTRIBUTE] = due


def _head_parameters(module: Darknet) -> Tensor:
    """Return a copy of all parameters of the layers before the softmax heads, as one vector."""
    heads = softmax_heads.softmax_heads(module.net)
    feeders = nn.ModuleList(module.layers[head.input_indices[0]] for head in heads)
    return torch.cat([own.detach().cpu().float().flatten() for own in feeders.parameters()])
