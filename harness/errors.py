"""The two ways a command can stop early. Each message gives the place and the next step."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


class HarnessError(Exception):
    exit_code = 2


class BadInput(HarnessError):
    """A file or an option is wrong."""


class EngineError(HarnessError):
    """Darknet could not be built or run."""

    exit_code = 3


def one_of(what: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise BadInput(f"Expected {what} to be one of {', '.join(choices)}, found {value!r}.")


def inapplicable(reason: str, **options: object) -> None:
    """Refuse whichever of `options` were given. Ignoring one would mislead the user."""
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
