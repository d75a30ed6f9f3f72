"""The two ways a command can stop early. Each message gives the place and the next step.

Messages name options as the command line's flags. For a Python caller, `api/keywords.py` rewords
them as keywords.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


class HarnessError(Exception):
    """The base of every error that darknet-harness raises on purpose.

    Attributes:
        exit_code: What the command line exits with.
        with_flags: The message as the command line prints it, with flags in place of keywords.
            It is None until the error has left a public function.
    """

    exit_code = 2
    with_flags: str | None = None


class BadInput(HarnessError):
    """A file or an option is wrong, or a guess has to be confirmed first."""


class EngineError(HarnessError):
    """Darknet could not be built or run."""

    exit_code = 3


def one_of(what: str, value: str | None, choices: tuple[str, ...]) -> None:
    """Refuse a value that was given and is none of the choices."""
    if value is not None and value not in choices:
        raise BadInput(f"Expected {what} to be one of {', '.join(choices)}, found {value!r}.")


def inapplicable(reason: str, **options: object) -> None:
    """Refuse whichever of `options` were given. Ignoring one would mislead the user.

    None and () mean that an option was not given, so pass a switch that is off as None.
    """
    given = [name for name, value in options.items() if value is not None and value != ()]
    if given:
        flags = " and ".join("--" + name.replace("_", "-") for name in given)
        raise BadInput(f"Leave out {flags}: {reason}.")


@contextmanager
def clear_errors() -> Iterator[None]:
    """Report a full disk, an unreadable file or a lack of memory as any other bad input."""
    try:
        yield
    except OSError as error:
        place = error.filename or tempfile.gettempdir()
        advice = "Check the path, its permissions and the free space there."
        raise BadInput(f"{place}: {error.strerror or error}. {advice}") from error
    except MemoryError as error:
        raise BadInput("Out of memory. Use a smaller input size, or a larger machine.") from error
