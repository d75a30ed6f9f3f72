"""Write docs/api.md from the public docstrings: python -m scripts.api_reference

Signatures are read from the source. At run time an alias such as ArrayLike expands to hundreds of
characters, and they differ between versions of Python and NumPy.
"""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import harness

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """\
# Python API

This page lists everything that the package `harness` exports. Each command is a function of the
same name, and its options are keywords: `--bn-eps 0.001` becomes `bn_eps=0.001`.

```python
import harness

result = harness.check("model.pth", cfg="model.cfg", output="model.weights")
if not result:
    print(result.cause, result.fix)
```

`python -m scripts.api_reference` generates this page from the docstrings.
"""
# A section of a docstring in Google's style: a title, and then indented lines.
SECTION = re.compile(r"^(\w+):\n((?: {4}.*\n?)+)", re.MULTILINE)
# The sections that list `name: text` entries, and what their names are.
ENTRY_KINDS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Error"}
# A longer signature gets a line for each parameter.
SIGNATURE_WIDTH = 100


def definition(thing: Any) -> Any:
    """Return the syntax tree of a function or a class."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def entries(body: str) -> list[tuple[str, str]]:
    """Split a section into names and texts. An indented line continues the entry above it."""
    lines = re.sub(r"\n +", " ", textwrap.dedent(body)).splitlines()
    return [line.partition(": ")[::2] for line in lines]


def section_markdown(section: re.Match[str]) -> str:
    title, body = section.groups()
    if title not in ENTRY_KINDS:
        return f"**{title}:** {' '.join(body.split())}\n"
    rows = [f"| {ENTRY_KINDS[title]} | Meaning |", "|---|---|"]
    for name, text in entries(body):
        cell = text.replace("|", r"\|")
        rows.append(f"| `{name}` | {cell} |")
    return "\n".join(rows) + "\n"


def markdown(docstring: str | None) -> str:
    return SECTION.sub(section_markdown, docstring or "").strip()


def parameter(argument: ast.arg, default: ast.expr | None, scope: dict[str, Any]) -> str:
    """Return `name: type = default`, with a named number or text replaced by its value."""
    text = ast.unparse(argument)
    if default is None:
        return text
    value = ast.unparse(default)
    if isinstance(scope.get(value), int | float | str):
        value = repr(scope[value])
    return f"{text} = {value}"


def parameters(arguments: ast.arguments, scope: dict[str, Any]) -> list[str]:
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = [parameter(*pair, scope) for pair in zip(positional, defaults, strict=True)]
    if arguments.vararg:
        found.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        found.append("*")
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    found += [parameter(*pair, scope) for pair in keywords]
    if arguments.kwarg:
        found.append(f"**{ast.unparse(arguments.kwarg)}")
    return found


def signature(name: str, function: Any) -> str:
    node = definition(function)
    listed = parameters(node.args, inspect.unwrap(function).__globals__)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    one_line = f"{name}({', '.join(listed)}){returns}"
    if len(one_line) <= SIGNATURE_WIDTH:
        return one_line
    lines = [f"{name}(", *(f"    {text}," for text in listed), f"){returns}"]
    return "\n".join(lines)


def code_block(code: str) -> str:
    """Not marked as Python, since an outline is not code that the formatter could parse."""
    return f"```text\n{code}\n```"


def function_blocks(name: str, function: Any) -> list[str]:
    description = markdown(inspect.getdoc(function))
    if not inspect.isfunction(function):  # a functools.partial has no source of its own
        return [description]
    return [code_block(signature(f"harness.{name}", function)), description]


def own_classes(kind: type) -> list[type]:
    """Return the class and its bases in this package, with the bases first."""
    return [base for base in reversed(kind.__mro__) if base.__module__.startswith("harness.")]


def fields(kind: type) -> list[str]:
    """Return `name: type` for each public field of a dataclass."""
    if not dataclasses.is_dataclass(kind):
        return []
    types = {}
    for base in own_classes(kind):
        for statement in definition(base).body:
            if isinstance(statement, ast.AnnAssign):
                types[ast.unparse(statement.target)] = ast.unparse(statement.annotation)
    names = [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]
    return [f"{name}: {types[name]}" for name in names]


def members(kind: type) -> list[str]:
    """Return a list item for each public property or method that has a docstring."""
    items = {}
    for base in own_classes(kind):
        for name, member in vars(base).items():
            if name.startswith("_") or not getattr(member, "__doc__", None):
                continue
            summary = " ".join(inspect.cleandoc(member.__doc__).split("\n\n")[0].split())
            if isinstance(member, property):
                items[name] = f"- `{name}`: {summary}"
            elif inspect.isfunction(member):
                items[name] = f"- `{name}()`: {summary}"
    return list(items.values())


def class_blocks(name: str, kind: type) -> list[str]:
    node = definition(kind)
    bases = ", ".join(map(ast.unparse, node.bases))
    heading = f"class {name}({bases})" if bases else f"class {name}"
    outline = "\n    ".join([heading, *fields(kind)])
    # Not __doc__, which a dataclass without a docstring fills with its signature.
    description = markdown(ast.get_docstring(node))
    if issubclass(kind, enum.Enum):
        values = ", ".join(f"`{member.value}`" for member in kind)
        return [description, f"This is an enum with the values {values}."]
    return [code_block(outline), description, "\n".join(members(kind))]


def entry(name: str) -> list[str]:
    """Return the Markdown blocks for one exported name.

    A class's heading says so, which keeps the links to `Export` and `export` apart.
    """
    thing = getattr(harness, name)
    if inspect.isclass(thing):
        return [f"### class `{name}`", *class_blocks(name, thing)]
    return [f"### `{name}`", *function_blocks(name, thing)]


def page() -> str:
    names = sorted(harness.__all__)
    classes = [name for name in names if inspect.isclass(getattr(harness, name))]
    functions = [name for name in names if name not in classes]
    blocks = [INTRODUCTION.strip(), "## Functions"]
    blocks.append(", ".join(f"[`{name}`](#{name})" for name in functions))
    for name in functions:
        blocks += entry(name)
    blocks.append("## Classes")
    blocks.append(", ".join(f"[`{name}`](#class-{name.lower()})" for name in classes))
    for name in classes:
        blocks += entry(name)
    return "\n\n".join(block for block in blocks if block) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
