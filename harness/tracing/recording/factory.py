"""Parse the text of --model: MODULE:FACTORY, with or without arguments in brackets."""

import ast
import operator
from dataclasses import dataclass
from typing import Any, Self

from harness.errors import BadInput
from harness.imports import import_from_working_folder

_EXAMPLE = """'timm:create_model("resnet18", num_classes=6)'"""


@dataclass(frozen=True)
class Factory:
    """Where to import the function that builds the user's module, and what to call it with."""

    module: str
    name: str  # may have dots, as in Net.build
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read MODULE:FACTORY, which arguments in brackets may follow."""
        target, bracket, rest = text.partition("(")
        path, _, name = target.strip().rpartition(":")
        if not path or not name:
            raise BadInput(
                f"Expected --model MODULE:FACTORY, such as models:build, found {text!r}."
            )
        module = path.removesuffix(".py").replace("/", ".")
        if not bracket:
            return cls(module, name, (), {})
        args, kwargs = _arguments(bracket + rest)
        return cls(module, name, args, kwargs)

    def imported(self) -> Any:
        """Import the factory and return it. Call this inside `temporary_imports`."""
        python_module = import_from_working_folder(self.module)
        return operator.attrgetter(self.name)(python_module)


def _arguments(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and the keyword arguments of a text such as `(80, width=0.5)`."""
    try:
        call = ast.parse(f"factory{text}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise BadInput(f"Expected one call in --model, such as {_EXAMPLE}, found {text!r}.")
    kwargs = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in kwargs:
            raise BadInput(
                f"Expected each keyword in --model once and by name, found {ast.unparse(keyword)}."
            )
        kwargs[keyword.arg] = _literal(keyword.value)
    return tuple(map(_literal, call.args)), kwargs


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise BadInput(
            f"Expected only literals as arguments in --model, found {ast.unparse(node)}. Quote "
            f"text, as in {_EXAMPLE}. For anything else, write a function that builds the model."
        ) from None
