"""Write docs/support.md from the tables that the code uses: python -m scripts.support_table"""

from collections.abc import Collection, Mapping
from pathlib import Path

from harness.formats.kinds import ACTIVATIONS, ALL, KINDS, REFUSED

PAGE = Path(__file__).parents[1] / "docs/support.md"
INTRODUCTION = """\
# What each fork runs

This page shows which layers, keys and activations each [fork](forks.md) of darknet computes. Some
combinations fail although their parts are listed, such as a strided 1×1 convolution in the
original (`pjreddie`). This command gives the answer for a whole cfg:

```sh
darknet-harness inspect model.cfg
```

`python -m scripts.support_table` generates this page from the tables that the code uses.
"""


def table(title: str, forks_by_row: Mapping[str, Collection[str]]) -> str:
    lines = [f"| {title} | {' | '.join(ALL)} |", "|---" * (len(ALL) + 1) + "|"]
    for name, forks in forks_by_row.items():
        cells = ["yes" if fork in forks else "" for fork in ALL]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def partly_supported_keys() -> dict[str, set[str]]:
    """Return the forks that apply each key, for the keys that some fork with the layer ignores."""
    found = {}
    for kind_name, kind in KINDS.items():
        for key_name, key in kind.keys.items():
            if key.forks and not set(key.forks) >= set(kind.forks):
                found[f"`[{kind_name}]` `{key_name}`"] = set(key.forks) & set(kind.forks)
    return found


def refused_keys() -> str:
    """Return a list with an item for each layer that has such keys."""
    items = []
    for kind_name, kind in KINDS.items():
        if names := [f"`{name}`" for name, key in kind.keys.items() if not key.forks]:
            items.append(f"- `[{kind_name}]`: {', '.join(names)}")
    return "\n".join(items)


def page() -> str:
    refused_layers = ", ".join(f"`[{name}]`" for name in REFUSED)
    blocks = [
        INTRODUCTION.strip(),
        "## Layers",
        table("Layer", {f"`[{name}]`": kind.forks for name, kind in KINDS.items()}),
        "## Keys that only some forks apply",
        table("Layer and key", partly_supported_keys()),
        "## Activations",
        table("Activation", {f"`{name}`": forks for name, forks in ACTIVATIONS.items()}),
        "## What is refused",
        f"The harness refuses a cfg with one of these layers: {refused_layers}.",
        "It refuses these keys where they would change the result:",
        refused_keys(),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
