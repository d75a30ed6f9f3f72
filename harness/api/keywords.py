"""Reword a message for a Python caller: `--size 192x192` becomes `size=(192, 192)`.

Messages are written once, with the command line's flags. A flag is reworded only if the function
that was called has that keyword, so the flags of other programs stay as they are.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import harness

Keywords = Mapping[str, inspect.Parameter]

# A flag is a word of its own, and not part of a path. Our -o, unlike a compiler's, follows "with".
_FLAG = r"(?:(?<![^\s(])--[a-z]+(?:-[a-z]+)*|(?<=[Ww]ith )-o)(?![\w/\\=-]|\.\w)"
_NOT_OURS = (
    r"(?<!\w)'[^'\n]*'(?!\w)",  # a quoted value
    r"darknet-harness \w+ [^\n]*",  # a whole shell command
    r"(?<=\n)[^\n]*[^.:\n](?=\n)",  # a line of some program's log, which is not a sentence
)
_END_OF_VALUE = r"(?![\w/-]|\.\w)"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_INTEGERS = r"\d+(?:,\d+)*"
_PLACEHOLDER = r"PATH|DIR|FILE|NAME"
_FILE_NAME = r"\S*\w\.[a-z]\w+"
# The flags that are not their keyword with dashes.
_ALIASES = {"-o": "--output", "--rgb": "--no-bgr"}


def _as_tuple(numbers: str) -> str:
    items = re.split("[,x]", numbers)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _as_number_or_tuple(numbers: str) -> str:
    return _as_tuple(numbers) if "," in numbers else numbers


def _as_tuples(masks: str) -> str:
    tuples = [_as_tuple(mask) for mask in masks.split("/")]
    return f"({tuples[0]},)" if len(tuples) == 1 else f"({', '.join(tuples)})"


def _as_string(text: str) -> str:
    is_plain = text.isprintable() and not {'"', "\\"} & set(text)
    return f'"{text}"' if is_plain else repr(text)


class _Syntax(NamedTuple):
    """How an option's value is typed in a shell, and how to write the same in Python."""

    pattern: str
    as_python: Callable[[str], str] = _as_string


_ONE_NUMBER = _Syntax(_NUMBER, str)
_NUMBERS = _Syntax(rf"{_NUMBER}(?:,{_NUMBER})*", _as_number_or_tuple)
_PATH = _Syntax(f"{_PLACEHOLDER}|{_FILE_NAME}")
# Any other keyword is a switch, a number or a path, as its annotation says.
_SYNTAX = {
    "mean": _NUMBERS,
    "std": _NUMBERS,
    "anchors": _NUMBERS,
    "masks": _Syntax(rf"{_INTEGERS}(?:/{_INTEGERS})*", _as_tuples),
    "size": _Syntax(r"\d+x\d+", _as_tuple),
    "cuda_arch": _Syntax(_INTEGERS),
    "model": _Syntax(r"[\w./]+:[\w.]*\w(?:\(.*?\)(?=: ))?"),
    "engine": _Syntax("auto|docker|native|opencv"),
    "target": _Syntax("pjreddie|alexeyab|hank|opencv"),
    "decode": _Syntax("v3|v5"),
    "fill": _Syntax("zeros|normal|mean|repeat"),
    "fit": _Syntax("letterbox|stretch|crop"),
}


class _Value(NamedTuple):
    python: str
    rest: str  # the text that follows it


def with_keywords(
    message: str, function: Callable[..., Any], users_texts: Iterable[str] = ()
) -> str:
    """Return the message with `function`'s keywords in place of the flags that stand for them.

    Args:
        message: The text for the command line.
        function: The public function that was called.
        users_texts: Paths and other text that the message may quote, and that must stay as it is.
    """
    keywords = _keywords_of(function)
    look_like_flags = {text for text in users_texts if re.search(_FLAG, text)}
    longest_first = sorted(look_like_flags, key=len, reverse=True)
    kept = "|".join([*map(re.escape, longest_first), *_NOT_OURS])
    tokens = re.compile(rf"{kept}|`(?P<command>[^`\n]*)`|(?P<flag>{_FLAG})")

    reworded = ""
    position = 0
    while token := tokens.search(message, position):
        reworded += message[position : token.start()]
        rest = message[token.end() :]
        if token["command"]:
            reworded += f"`{_as_call(token['command'])}`"
        elif token["flag"] and (argument := _argument(token["flag"], rest, keywords)):
            reworded += argument.python
            rest = argument.rest
            if rest.startswith(" --"):  # so that both arguments can be pasted together
                reworded += ","
        else:
            reworded += token[0]
        position = len(message) - len(rest)
    return reworded + message[position:]


def _keywords_of(function: Callable[..., Any]) -> Keywords:
    """Return the keyword-only parameters. The others are a command's arguments, not its flags."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY}


def _argument(flag: str, rest: str, keywords: Keywords) -> _Value | None:
    """Reword a flag and its value, which starts `rest`. Return None if it has no keyword."""
    name = _ALIASES.get(flag, flag).removeprefix("--").replace("-", "_")
    is_negated = name.startswith("no_")
    name = name.removeprefix("no_")
    if name not in keywords:
        return None
    annotation = keywords[name].annotation
    if annotation in (bool, bool | None):
        return _Value(f"{name}={not is_negated}", rest)
    if is_negated:
        return None
    is_number = annotation in (int, int | None, float, float | None)
    syntax = _SYNTAX.get(name, _ONE_NUMBER if is_number else _PATH)
    file = _existing_file(rest) if syntax is _PATH else None
    value = file or _value(" ", rest, syntax)
    if not value:
        return _with_example(f"`{name}`", rest, syntax)
    alternatives = []
    while value:  # there are several in "--target alexeyab or hank"
        alternatives.append(f"{name}={value.python}")
        rest = value.rest
        value = _value(" or ", rest, syntax)
    return _Value(" or ".join(alternatives), rest)


def _value(lead: str, text: str, syntax: _Syntax) -> _Value | None:
    """Read the value that follows `lead` at the start of the text, if there is one."""
    match = re.match(rf"{re.escape(lead)}({syntax.pattern}){_END_OF_VALUE}", text)
    return _Value(syntax.as_python(match[1]), text[match.end() :]) if match else None


def _existing_file(text: str) -> _Value | None:
    """Read the path that starts the text. It may hold spaces, so only the disk shows its end."""
    line = text.partition("\n")[0]
    for end in re.finditer(r"[.,:]?(?: |$)", line):
        path = line[1 : end.start()]
        if line.startswith(" ") and re.search(r"[./\\]", path) and os.path.isfile(path):
            return _Value(_as_string(path), text[end.start() :])
    return None


def _with_example(keyword: str, rest: str, syntax: _Syntax) -> _Value:
    """Also reword the example in "--masks with each head's, such as 3,4,5/1,2,3"."""
    lead = re.match(r"[\w ,']* such as ", rest)
    if lead and (example := _value(lead[0], rest, syntax)):
        return _Value(keyword + lead[0] + example.python, example.rest)
    return _Value(keyword, rest)


def _as_call(command: str) -> str:
    """Reword `export --raw` as `export(raw=True)`. Any other program's command stays as it is."""
    name, _, rest = command.partition(" ")
    if name not in harness.__all__ or not re.search(_FLAG, rest):
        return command
    keywords = _keywords_of(getattr(harness, name))
    positional, *options = re.split(r"(?:^| )(?=--)", rest)
    arguments = [_as_string(word) for word in positional.split()]
    for option in options:
        flag = option.partition(" ")[0]
        argument = _argument(flag, option.removeprefix(flag), keywords)
        if not argument or argument.rest:
            return command
        has_value = "=" in argument.python
        arguments.append(argument.python if has_value else f"{argument.python.strip('`')}=...")
    return f"{name}({', '.join(arguments)})"
