"""What every public function guarantees to its caller."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import ParamSpec, TypeVar

from harness.api.keywords import with_keywords
from harness.errors import HarnessError, clear_errors
from harness.imports import temporary_imports

P = ParamSpec("P")
R = TypeVar("R")


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function fit for users to call.

    A bad file raises only our own errors, these name keywords instead of flags, and none of the
    user's code stays imported.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with clear_errors(), temporary_imports():
                return function(*args, **kwargs)
        except HarnessError as error:
            if error.with_flags is None:  # or else a public function inside has reworded it
                error.with_flags = str(error)
                users_texts = [*_texts_in([*args, *kwargs.values()]), *_foreign_causes(error)]
                error.args = (with_keywords(error.with_flags, function, users_texts),)
            raise

    return wrapped


def _texts_in(arguments: Iterable[object]) -> Iterator[str]:
    """Yield each text and path, and each part of it, since messages also name the files nearby."""
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _texts_in(argument)
        elif isinstance(argument, str | os.PathLike):
            text = os.fsdecode(argument)
            path = PurePath(text)
            yield from (text, path.stem, *path.parts)


def _foreign_causes(error: BaseException) -> Iterator[str]:
    """Yield the messages of other code's errors that led to this one, which may quote them."""
    while cause := error.__cause__ or error.__context__:
        if not isinstance(cause, HarnessError):
            yield str(cause)
        error = cause
