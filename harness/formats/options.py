"""A section's text as typed values. What darknet would silently misread is an error here."""

import difflib
import re
from typing import Any, get_args

from harness.errors import BadInput
from harness.formats.cfg import Section
from harness.formats.kinds import Key

_NUMBER = {
    int: re.compile(r"[-+]?[0-9]{1,12}(\.0*)?"),
    float: re.compile(r"[-+]?([0-9]{1,12}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?"),
}
_OTHER_NAMES = {"silu": "swish", "sigmoid": "logistic", "leakyrelu": "leaky", "none": "linear"}
# Names that resemble one of darknet's activations, but mean another function.
_LACKING = {
    "hswish": "hard swish",
    "hardswish": "hard swish",
    "hsigmoid": "hard sigmoid",
    "hardsigmoid": "hard sigmoid",
    "hlogistic": "hard sigmoid",
    "hardlogistic": "hard sigmoid",
}
# Real keys that only look like slips of the hand.
_LOOKALIKES = {"dontsave", "max", "pad", "padding", "rescore", "resize", "scales"}


def nearest(word: str, words: list[str], cutoff: float = 0.8) -> str | None:
    lower = {w.lower(): w for w in words}
    close = difflib.get_close_matches(word[:60].lower(), lower, 1, cutoff)
    return lower[close[0]] if close else None


def read(section: Section, keys: dict[str, Key], file: str, label: str) -> dict[str, Any]:
    options = {name: key.default for name, key in keys.items()}
    for name, text in section.values.items():
        place = f"{file}, line {section.lines[name]}, {label}"
        if name not in keys:
            if name not in _LOOKALIKES and (meant := nearest(name, list(keys))):
                raise BadInput(f"{place}: darknet would ignore the key {name!r}. Write {meant}.")
            continue
        key = keys[name]
        try:
            options[name] = typed(name, key, text, section.comments.get(name))
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        if not key.forks and options[name] != key.default:
            raise BadInput(f"{place}: {name}={text} is not supported. Use a cfg without it.")
    return options


def typed(name: str, key: Key, text: str, comment: str | None = None) -> Any:
    """The value that `text` spells. `comment` is what follows it on its line."""
    is_list = bool(get_args(key.type))
    if comment is not None and (key.type is str or (is_list and "," in comment)):
        raise ValueError(
            f"darknet reads the comment as part of {name}, and runs something else without an "
            "error. Move the comment to a line of its own."
        )
    if key.type is str:
        if key.choices and text not in key.choices:
            raise ValueError(_unknown_choice(name, key, text))
        return text
    if not is_list:
        return _number(name, key.type, key.least, text)
    if text.endswith(",") and name != "anchors":
        raise ValueError(
            f"darknet reads the comma at the end of {name} as one more entry, a 0. Remove it."
        )
    items = text.removesuffix(",").split(",")
    return tuple(_number(name, get_args(key.type)[0], key.least, item) for item in items)


def _unknown_choice(name: str, key: Key, text: str) -> str:
    fallback = "relu" if name == "activation" else key.default
    problem = f"darknet does not know {name}={text}, and would silently use {fallback}."
    if lacking := _LACKING.get(re.sub("[-_]", "", text.lower())):
        return (
            f"{problem} That is {lacking}, which no darknet has. `export` builds it from other "
            "layers: give it the PyTorch model instead of this cfg."
        )
    meant = _OTHER_NAMES.get(text.lower()) or nearest(text, list(key.choices), 0.6)
    advice = meant if meant in key.choices else "one of " + ", ".join(key.choices)
    return f"{problem} Write {advice}."


def _number(name: str, kind: type, least: int | None, text: str) -> Any:
    if not _NUMBER[kind].fullmatch(text) or (least is not None and float(text) < least):
        wanted = "a whole number" if kind is int else "a number"
        bound = "" if least is None else f" of {least} or more"
        raise ValueError(f"expected {wanted}{bound} in {name}, found {text[:40]!r}. Correct it.")
    return kind(float(text))
