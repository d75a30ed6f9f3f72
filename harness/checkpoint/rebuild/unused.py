"""Find the parts of a rebuilt model that were added by other code than it now runs on."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn

from harness.checkpoint.rebuild.vetting import mentioned_names

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def unknown_unused_parts(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """The paths of parts with weights that `run` never calls, and their owner's class never names.

    A head that only training uses is named by its class, so it does not count.
    """
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for part in model.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda own, _: called.add(own)))
        run()
    found = []
    for path, owner in model.named_modules():
        if isinstance(owner, _CONTAINERS) or owner not in called:
            continue
        for name, part in owner.named_children():
            is_idle = called.isdisjoint(part.modules()) and any(True for _ in part.parameters())
            if is_idle and name not in mentioned_names(type(owner)):
                found.append(f"{path}.{name}".lstrip("."))
    return found
