"""The two ways a command can stop early. Each message gives the place and the next step."""

from collections.abc import Iterable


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


def only_keywords_of(kind: type, given: Iterable[str]) -> None:
    """Python does not check `**options` against their TypedDict."""
    if unknown := set(given) - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
