"""The user's own module: found, filled from a checkpoint, and run without being changed."""

import copy
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.checkpoint.load import Checkpoint, is_bookkeeping, plain_key
from harness.console import listed
from harness.errors import BadInput
from harness.formats.layer import dims
from harness.tracing.recording.factory import Factory

ModelSource = str | nn.Module | Callable[[], nn.Module]


@dataclass
class Model:
    """A module, and what its training code did to an RGB image in 0..1 before calling it."""

    module: nn.Module
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    bgr: bool = False

    def __call__(self, x: Tensor) -> list[Tensor]:
        for name, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (0, 1, x.shape[1]) or (name == "--std" and 0 in values):
                raise BadInput(f"Expected {x.shape[1]} usable numbers in {name}, found {values}.")
        x = x - torch.tensor(self.mean).view(1, -1, 1, 1) if self.mean else x
        x = x / torch.tensor(self.std).view(1, -1, 1, 1) if self.std else x
        x = x.flip(1) if self.bgr else x  # last, since mean and std are given red first
        with users_code(), _evaluating(self.module), torch.no_grad():
            return list(_tensors(self.module(x)))


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)


def unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    return getattr(module, "_orig_mod", module)


def whole_modules(module: nn.Module) -> list[nn.Module]:
    """The module and, if it is only a wrapper, what it wraps. Their attributes speak for all."""
    found = [module]
    while True:
        holders = [
            part for part in found[-1].children() if next(part.parameters(), None) is not None
        ]
        if len(holders) != 1:
            return found
        found.append(holders[0])


def batch_norms(module: nn.Module) -> list[Any]:
    """Of any class, since many libraries have frozen or fused ones of their own."""
    parts = module.modules()
    return [p for p in parts if getattr(p, "running_var", None) is not None and hasattr(p, "eps")]


def open_module(
    source: ModelSource, checkpoint: Checkpoint | None = None, seed: int = 0
) -> nn.Module:
    """In float32 on the CPU, where TF32 cannot blur it. A given module is not changed."""
    if isinstance(source, nn.Module):
        module = unwrapped(source)
        tensors = itertools.chain(module.parameters(), module.buffers())
        plain = all(
            t.is_cpu and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors
        )
        module = module if plain and not checkpoint else copy.deepcopy(module)
    else:
        module = unwrapped(_build(source, seed))
    module = module.cpu().float()
    if checkpoint:
        _fill(module, checkpoint)
    return module


def _build(source: str | Callable[[], nn.Module], seed: int) -> nn.Module:
    factory = Factory.parse(source) if isinstance(source, str) else source
    try:
        with users_code():
            # Seeded, so that export and a later check see the same weights where no file gives any.
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            module = _call(factory) if isinstance(factory, Factory) else factory()
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"--model {source}: {type(error).__name__}: {error}. MODULE must be installed or in "
            "the working folder. Give FACTORY's arguments in brackets, as in 'models:build(80)'."
        ) from error
    if not isinstance(module, nn.Module):
        raise BadInput(f"--model {source}: expected an nn.Module, found {type(module).__name__}.")
    return module


def _call(factory: Factory) -> Any:
    found = factory.imported()
    if not isinstance(found, nn.Module):
        return found(*factory.args, **factory.kwargs)
    if factory.args or factory.kwargs:
        raise TypeError(f"{factory.name} is a module already, and takes no arguments")
    return found


@contextmanager
def users_code() -> Iterator[None]:
    """Whatever it draws, prints or changes into stays out of the caller's way."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([]), chdir(os.curdir), redirect_stdout(sys.stderr):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def stored_for(module: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The checkpoint's tensors under the module's keys. A trainer may have added a prefix."""
    own = {plain_key(key): key for key in module.state_dict()}
    heads = {"", *(key.partition(".")[0] + "." for key in checkpoint.tensors)}
    prefix = max(
        sorted(heads), key=lambda head: sum(head + key in checkpoint.tensors for key in own)
    )
    keys = {key: key.removeprefix(prefix) for key in checkpoint.tensors}
    return {own.get(plain, key): checkpoint.tensors[key] for key, plain in keys.items()}


def _fill(module: nn.Module, checkpoint: Checkpoint) -> None:
    own, found = module.state_dict(), stored_for(module, checkpoint)

    def counts(key: str) -> bool:  # anchor_grid is a cache, whose shape changes with the input
        return not is_bookkeeping(key) and not key.endswith("anchor_grid")

    problems = [f"{key} is missing" for key in own if key not in found and counts(key)]
    for key, tensor in found.items():
        if counts(key) and key not in own:
            problems.append(f"the model has no {key}")
        elif counts(key) and own[key].shape != tensor.shape:
            problems.append(f"{key} is {dims(tensor.shape)}, not {dims(own[key].shape)}")
    if problems:
        raise BadInput(
            f"{checkpoint.path} does not fit the model: {listed(problems, 4)}. Check the factory "
            "and --entry. To load what does fit, call harness.load_matching in the factory."
        )
    usable = {key: t for key, t in found.items() if key in own and own[key].shape == t.shape}
    module.load_state_dict(usable, strict=False)
