"""Results on standard output, progress on standard error, and text that is safe to print."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import click

_LONGEST_STEP = 60  # characters, so that the status stays on one line
_LAST_LINES = 8  # of a program's output, which usually hold its error


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot drive a terminal or break XML."""
    return "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return ascii(character)[1:-1]  # without the quotes


def listed(items: Sequence[object], most: int = 6) -> str:
    """Return the first items with commas between them, as in "a, b and 3 more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def say(text: str) -> None:
    """Print progress or an error on standard error."""
    with suppress(OSError):  # there is nowhere else to say it
        click.echo(printable(text), err=True)


def show(text: str) -> None:
    """Print a result. The exit code gives the verdict, whether or not anyone reads this."""
    try:
        click.echo(text)
    except OSError as error:
        # Python would try the unwritten text again at exit, and then change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            say(f"Cannot write to standard output: {error.strerror}.")


def open_closed_streams() -> None:
    """Open the null device for each standard stream that the process was started without.

    Otherwise the next file that we open would get that stream's number, and the text meant for it.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step on a terminal. A log gets nothing."""
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(title)) as status:
        yield lambda step: status.update(
            Text(f"{title}: {printable(step.strip())[:_LONGEST_STEP]}")
        )


def follow(title: str, lines: Iterable[str]) -> str:
    """Show a program's output as progress, and return its last lines."""
    last: deque[str] = deque(maxlen=_LAST_LINES)
    with progress(title) as show_step:
        for line in filter(None, map(str.strip, lines)):
            last.append(line)
            show_step(line)
    return "\n".join(last)
