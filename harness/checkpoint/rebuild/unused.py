"""Find the parts of a rebuilt model that only the code which trained it knows about."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn

from harness.checkpoint.rebuild.vetting import mentioned_names

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def unknown_unused_parts(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """Return the paths of parts with weights that `run` never calls and their owner never names.

    Such a part was added by other code than the model now runs on. A head that only training uses
    is named by its owner's class, so it does not count.
    """
    called = _called_parts(model, run)
    found = []
    for path, owner in model.named_modules():
        if isinstance(owner, _CONTAINERS) or owner not in called:
            continue
        for name, part in owner.named_children():
            has_weights = bool(list(part.parameters()))
            is_unused = called.isdisjoint(part.modules())
            if has_weights and is_unused and name not in mentioned_names(type(owner)):
                found.append(f"{path}.{name}".lstrip("."))
    return found


def _called_parts(model: nn.Module, run: Callable[[], object]) -> set[nn.Module]:
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for part in model.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda own, _: called.add(own)))
        run()
    return called
