"""The code bases that are known by their keys, and what each does whatever the cfg says.

To add one:

1. Add a `CodeBase` to `ENTRIES` in the file of its family. `fixed_models.py` has the simplest
   examples, and `description.py` explains each field. A new file has to be listed in `known.py`.
   Where the same keys span several behaviours, write one entry for each period.
2. Add some of its keys to `test_keys_that_tell_one_code_base` in tests/unit/test_code_bases.py.
3. Run `python -m scripts.code_base_table`, which writes the table in docs/code-bases.md.
"""

from harness.sources.records.code_bases.description import (
    CfgReader,
    CodeBase,
    LoneClass,
    Padding,
    has_pattern,
)
from harness.sources.records.code_bases.known import CODE_BASES
from harness.sources.records.code_bases.recognition import (
    declaring_in_order,
    fitting,
    joined_names,
    possible_epsilons,
    recognise,
)
from harness.sources.records.code_bases.yolov3_archive import CONVERTED

__all__ = [
    "CODE_BASES",
    "CONVERTED",
    "CfgReader",
    "CodeBase",
    "LoneClass",
    "Padding",
    "declaring_in_order",
    "fitting",
    "has_pattern",
    "joined_names",
    "possible_epsilons",
    "recognise",
]
