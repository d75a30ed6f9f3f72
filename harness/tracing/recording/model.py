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
from harness.formats.layer import COLOUR_CHANNELS, bgr_order, dims
from harness.torch_private import uncompiled
from harness.tracing.recording.factory import Factory

ModelSource = str | nn.Module | Callable[[], nn.Module]

_MOST_LISTED_PROBLEMS = 4  # enough to show a pattern, in a message that stays short


@dataclass
class Model:
    """A module, and what its training code did to an RGB image in 0..1 before calling it."""

    module: nn.Module
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    bgr: bool = False

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Run the module in eval mode, and return every tensor in its output, however nested."""
        x = self._preprocessed(x)
        with users_code(), _evaluating(self.module), torch.no_grad():
            return list(_tensors(self.module(x)))

    def _preprocessed(self, images: Tensor) -> Tensor:
        """Apply --mean, --std and --bgr to a batch of darknet's input."""
        channels = images.shape[1]
        for option, values in (("--mean", self.mean), ("--std", self.std)):
            divides_by_zero = option == "--std" and 0 in values
            if len(values) not in (0, 1, channels) or divides_by_zero:
                raise BadInput(f"Expected {channels} usable numbers in {option}, found {values}.")
        if self.mean:
            images = images - torch.tensor(self.mean).view(1, -1, 1, 1)
        if self.std:
            images = images / torch.tensor(self.std).view(1, -1, 1, 1)
        if self.bgr:  # last, since mean and std are given red first
            has_more_channels = channels > COLOUR_CHANNELS
            images = images[:, bgr_order(channels)] if has_more_channels else images.flip(1)
        return images


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in eval mode, and afterwards give each part its own mode back."""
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
    elif isinstance(output, Mapping):
        yield from _tensors(list(output.values()))
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _tensors(item)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside torch's wrappers for parallel training and for compiling."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    return uncompiled(module)


def whole_modules(module: nn.Module) -> list[nn.Module]:
    """Return the modules that stand for the whole model, from the outside in.

    A module with only one child that has parameters is taken for a wrapper of that child. An
    attribute of any of them, such as `names`, describes the model.
    """
    found = [module]
    while True:
        children = list(filter(_has_parameters, found[-1].children()))
        if len(children) != 1:
            return found
        found.append(children[0])


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def batch_norms(module: nn.Module) -> list[Any]:
    """Return the batch norms of any class, since many libraries have frozen or fused ones."""
    return [
        part
        for part in module.modules()
        if getattr(part, "running_var", None) is not None and hasattr(part, "eps")
    ]


def open_module(
    model: ModelSource, checkpoint: Checkpoint | None = None, seed: int = 0
) -> nn.Module:
    """Return the module with the checkpoint's tensors, in float32 on the CPU.

    On a GPU, TF32 would blur its outputs. A module that is given is copied, if it has to change.
    """
    if isinstance(model, nn.Module):
        module = unwrapped(model)
        if checkpoint or not _is_float32_on_cpu(module):
            module = copy.deepcopy(module)
    else:
        module = unwrapped(_build(model, seed))
    module = module.cpu().float()
    if checkpoint:
        _fill(module, checkpoint)
    return module


def _is_float32_on_cpu(module: nn.Module) -> bool:
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        is_other_float = tensor.is_floating_point() and tensor.dtype != torch.float32
        if is_other_float or not tensor.is_cpu:
            return False
    return True


def _build(model: str | Callable[[], nn.Module], seed: int) -> nn.Module:
    """Call the user's factory with seeded generators. Any failure in it is bad input."""
    factory = Factory.parse(model) if isinstance(model, str) else model
    try:
        with users_code():
            # Seeded, so that export and a later check see the same weights where no file gives any.
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            module = _call(factory) if isinstance(factory, Factory) else factory()
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"--model {model}: {type(error).__name__}: {error}. MODULE must be installed or in "
            "the working folder. Give FACTORY's arguments in brackets, as in 'models:build(80)'."
        ) from error
    if not isinstance(module, nn.Module):
        raise BadInput(f"--model {model}: expected an nn.Module, found {type(module).__name__}.")
    return module


def _call(factory: Factory) -> Any:
    """Return what the factory builds. It may also name a module that is built already."""
    found = factory.imported()
    if not isinstance(found, nn.Module):
        return found(*factory.args, **factory.kwargs)
    if factory.args or factory.kwargs:
        raise TypeError(f"{factory.name} is a module already, and takes no arguments")
    return found


@contextmanager
def users_code() -> Iterator[None]:
    """Shield the caller from the user's code.

    What it prints goes to stderr. The random generators and the working folder are restored.
    """
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([]), chdir(os.curdir), redirect_stdout(sys.stderr):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def stored_for(module: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the checkpoint's tensors under the module's keys, or else under their own."""
    module_keys = {plain_key(key): key for key in module.state_dict()}
    prefix = _trainers_prefix(list(module_keys), checkpoint)
    stored = {}
    for key, tensor in checkpoint.tensors.items():
        module_key = module_keys.get(key.removeprefix(prefix), key)
        stored[module_key] = tensor
    return stored


def _trainers_prefix(keys: list[str], checkpoint: Checkpoint) -> str:
    """Return the prefix, such as `net.`, with which the checkpoint has most of these keys."""

    def keys_found(prefix: str) -> int:
        return sum(prefix + key in checkpoint.tensors for key in keys)

    prefixes = {key.partition(".")[0] + "." for key in checkpoint.tensors}
    return max(["", *sorted(prefixes)], key=keys_found)


def _fill(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the checkpoint into the module, or refuse if their keys or shapes differ."""
    expected = module.state_dict()
    stored = stored_for(module, checkpoint)
    if problems := _loading_problems(expected, stored):
        raise BadInput(
            f"{checkpoint.path} does not fit the model: {listed(problems, _MOST_LISTED_PROBLEMS)}. "
            "Check the factory and --entry. To load what does fit, call harness.load_matching in "
            "the factory."
        )
    usable = {
        key: tensor
        for key, tensor in stored.items()
        if key in expected and expected[key].shape == tensor.shape
    }
    module.load_state_dict(usable, strict=False)


def _loading_problems(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> list[str]:
    problems = [f"{key} is missing" for key in filter(_must_match, expected) if key not in stored]
    for key in filter(_must_match, stored):
        if key not in expected:
            problems.append(f"the model has no {key}")
        elif expected[key].shape != stored[key].shape:
            problems.append(f"{key} is {dims(stored[key].shape)}, not {dims(expected[key].shape)}")
    return problems


def _must_match(key: str) -> bool:
    is_cache = key.endswith("anchor_grid")  # its shape changes with the input
    return not is_bookkeeping(key) and not is_cache
