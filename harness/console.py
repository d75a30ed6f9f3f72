"""Progress on standard error, and text that is safe to print."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal or break XML."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def listed(items: Sequence[object], most: int = 6) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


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
