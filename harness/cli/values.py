"""Read the values of options. Click shows a ValueError from here as a usage error."""

import re

_INDEX_OR_RANGE = re.compile(r"(\d{1,5})(?:\s*-\s*(\d{1,5}))?")  # five digits bound its length
_SIZE = re.compile(r"\s*(\d+)\s*(?:[xX×]\s*(\d+))?\s*")


def words(text: str) -> list[str]:
    """Read a list such as `cat,traffic light`."""
    return [word.strip() for word in text.split(",") if word.strip()]


def numbers(text: str) -> list[float]:
    """Read numbers that have commas or spaces between them."""
    return [float(word) for word in text.replace(",", " ").split()]


def indices(text: str) -> list[int]:
    """Read numbers and ranges such as `0,2,5-9`. A range includes both its ends."""
    found: list[int] = []
    for word in words(text):
        match = _INDEX_OR_RANGE.fullmatch(word)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ValueError(f"expected numbers or ranges such as 0,2,5-9, found {word!r}")
        found += span
    return found


def masks(text: str) -> list[list[int]]:
    """Read each head's anchor numbers, such as `3,4,5/0,1,2`."""
    return [indices(part) for part in text.split("/")]


def size(text: str) -> tuple[int, int]:
    """Read a width and a height, such as `416x320`. One number stands for a square."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"expected a width and a height such as 416x320, found {text!r}")
    return int(match[1]), int(match[2] or match[1])
