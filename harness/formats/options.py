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
# Darknet's names for activations that PyTorch calls otherwise.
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
# Real keys that only look like typos.
_LOOKALIKES = {"dontsave", "max", "pad", "padding", "rescore", "resize", "scales"}


# How alike two words must be, from 0 to 1, for us to suggest one for the other. An unknown key may
# be a harmless training key, so it must be close. An unknown kind or choice is wrong in any case,
# so there difflib's own default serves.
_CLOSE_LIKENESS = 0.8
LOOSE_LIKENESS = 0.6
_LONGEST_COMPARED = 60  # characters, since difflib takes quadratic time


def nearest(word: str, words: list[str], cutoff: float = _CLOSE_LIKENESS) -> str | None:
    """Return the one of `words` that `word` is most likely a typo of, whatever its case."""
    by_lower_case = {known.lower(): known for known in words}
    close = difflib.get_close_matches(word[:_LONGEST_COMPARED].lower(), by_lower_case, 1, cutoff)
    return by_lower_case[close[0]] if close else None


def read(section: Section, keys: dict[str, Key], file: str, label: str) -> dict[str, Any]:
    """Return the value of each of `keys`, or its default. `label` names the section in errors.

    Other keys, such as those for training, are skipped unless they look like a typo.
    """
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
    """Return `text` as a value of the key's type, or raise ValueError with what to correct.

    `comment` is what follows the value on its line.
    """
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
    (item_type,) = get_args(key.type)
    return tuple(_number(name, item_type, key.least, item) for item in items)


def _unknown_choice(name: str, key: Key, text: str) -> str:
    """Return the message for a word that is not among the key's choices."""
    fallback = "relu" if name == "activation" else key.default
    problem = f"darknet does not know {name}={text}, and would silently use {fallback}."
    if lacking := _LACKING.get(re.sub("[-_]", "", text.lower())):
        return (
            f"{problem} That is {lacking}, which no darknet has. `export` builds it from other "
            "layers: give it the PyTorch model instead of this cfg."
        )
    meant = _OTHER_NAMES.get(text.lower()) or nearest(text, list(key.choices), LOOSE_LIKENESS)
    advice = meant if meant in key.choices else "one of " + ", ".join(key.choices)
    return f"{problem} Write {advice}."


def _number(name: str, kind: type, least: int | None, text: str) -> Any:
    if not _NUMBER[kind].fullmatch(text) or (least is not None and float(text) < least):
        wanted = "a whole number" if kind is int else "a number"
        bound = "" if least is None else f" of {least} or more"
        raise ValueError(f"expected {wanted}{bound} in {name}, found {text[:40]!r}. Correct it.")
    return kind(float(text))
