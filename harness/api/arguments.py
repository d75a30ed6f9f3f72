"""What the public functions share: their guarantees, and reading their arguments."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from harness.errors import BadInput, clear_errors, one_of
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.imports import temporary_imports

P = ParamSpec("P")
R = TypeVar("R")


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Raise only our own errors for a bad file, and leave none of the user's code imported."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with clear_errors(), temporary_imports():
            return function(*args, **kwargs)

    return wrapped


def numbers(flag: str, values: ArrayLike | None) -> tuple[float, ...]:
    """From a number, a list, an array or a tensor, however it is nested."""
    if values is None:
        return ()
    try:
        flat = np.asarray(values, float).ravel()
    except (TypeError, ValueError):
        raise BadInput(f"Expected numbers in {flag}, found {values!r}.") from None
    if not np.isfinite(flat).all():
        raise BadInput(f"Expected finite numbers in {flag}, found {flat.tolist()}.")
    return tuple(flat.tolist())


def named_fork(target: str | None, choices: tuple[str, ...] = tuple(FORKS)) -> Fork | None:
    one_of("target", target, choices)
    return FORKS[target] if target else None
