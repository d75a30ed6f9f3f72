"""Results on standard output, progress on standard error, and text that is safe to print."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import click


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal or break XML."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def listed(items: Sequence[object], most: int = 6) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def say(text: str) -> None:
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
    """Or the next file that we open would get such a stream's number, and the text meant for it."""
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
        yield lambda step: status.update(Text(f"{title}: {printable(step.strip())[:60]}"))


def follow(title: str, lines: Iterable[str]) -> str:
    """Show a program's output as progress, and return its last lines."""
    last: deque[str] = deque(maxlen=8)
    with progress(title) as show_step:
        for line in filter(None, map(str.strip, lines)):
            last.append(line)
            show_step(line)
    return "\n".join(last)
