"""Write docs/verdicts.md from the types that the code uses: python -m scripts.verdict_tables"""

from pathlib import Path

from harness.causes import Cause, Described
from harness.facts import Basis, Fact

PAGE = Path(__file__).parents[1] / "docs/verdicts.md"
TEMPLATE = """\
# Facts and causes

This page explains the short names in the result of a [check](checking.md). In these two lines,
`kernel-layout` is a cause, `order` is a fact, and `read` is that fact's basis:

```text
FAIL: kernel-layout at layer 8, in the original darknet (docker) against PyTorch built from the cfg
  Assumed:   order (read): from the shapes and the batch-norm statistics
```

`python -m scripts.verdict_tables` generates this page from the types that the code uses.

## Facts

A fact is something about your model that darknet's files have to get right.

{facts}

A fact's basis says how the harness knows it. Every fact that is not proven is listed as assumed.

{bases}

## Causes

A cause says why a check failed, or why a fork cannot run your files.

{causes}
"""


def table(title: str, kind: type[Described]) -> str:
    rows = [f"| `{member}` | {member.meaning} |" for member in kind]
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *rows])


def page() -> str:
    return TEMPLATE.format(
        facts=table("Fact", Fact), bases=table("Basis", Basis), causes=table("Cause", Cause)
    )


if __name__ == "__main__":
    PAGE.write_text(page())
