"""The original's parser and AlexeyAB's, which grew from it. Mirrors parser.c and option_list.c."""

import math
import re
from collections.abc import Iterator
from typing import Any

from harness.forks.dialect import (
    Dialect,
    Entry,
    Header,
    Objection,
    Reading,
    Repeats,
    Rule,
    leading_number,
)
from harness.forks.dialects import rules

_INT_MAX = 2**31 - 1


def _read_original_line(line: str, number: int) -> Header | Entry | None:
    """Read a line as read_cfg does: only a whole line is a comment, and a CR is not special."""
    line = re.sub("[ \t]", "", line)
    if not line or line[0] in "#;":
        return None
    if line[0] == "[":
        return Header(line[1:-1] if line.endswith("]") else line)
    key, equals, value = line.partition("=")
    return None if equals and not value else Entry(key, value, number)


def _read_alexeyab_line(line: str, number: int) -> Header | Entry | None:
    return _read_original_line(line.replace("\r", ""), number)


def _read_list(text: str, kind: type) -> tuple[Any, ...]:
    return tuple(leading_number(item, kind) for item in text.split(","))


def _count(text: str) -> int:
    """Return how many entries darknet finds in a list. It counts the commas."""
    return text.count(",") + 1


def _count_before_comment(text: str) -> int:
    return _count(text.partition("#")[0])


def _batch_has_room(reading: Reading) -> Iterator[Objection]:
    """Object to a batch for which the original would allocate nothing, or overflow an int.

    It sizes its buffers for training, and only then sets the batch to 1.
    """
    subdivisions = reading.integer("subdivisions", 1)
    if reading.kind != "net" or not subdivisions:
        return
    batch = reading.integer("batch", 1)
    time_steps = reading.integer("time_steps", 1)
    images = int(batch / subdivisions) * time_steps
    largest = max(math.prod(layer.shape) for layer in reading.net.layers)
    if 0 < images * largest <= _INT_MAX:
        return
    what = (
        f"makes room for {images} images (batch={batch}, subdivisions={subdivisions}, "
        f"time_steps={time_steps}), and crashes"
    )
    if time_steps != 1:
        yield reading.write("time_steps", 1, what)
    elif batch < 1:
        yield reading.write("batch", max(subdivisions, 1), what)
    else:
        yield reading.write("subdivisions", batch, what)


def _one_scale_a_step(count: rules.Count, policies: tuple[str, ...], *keys: str) -> Rule:
    """Return a rule that each of `keys` has an entry for every step, under these `policies`.

    The parser reads one for every step, past the end of the list if need be.
    """

    def rule(reading: Reading) -> Iterator[Objection]:
        if reading.kind != "net" or reading.text("policy") not in policies:
            return
        steps = count(reading.text("steps"))
        meant = reading.section.values.get("steps", "").rstrip(",")
        for key in keys:
            found = _count(reading.text(key))
            if key not in reading.entries or found >= steps:
                continue
            what = f"finds {steps} steps but {found} {key}, and crashes"
            if found >= _count(meant):  # the rest is a comment, or a last comma
                yield reading.write("steps", meant, what)
            else:
                yield reading.remove("policy", what, f"Give {steps} {key}, or remove the line.")

    return rule


ORIGINAL = Dialect(
    read_line=_read_original_line,
    read_number=leading_number,
    read_list=_read_list,
    repeats=Repeats.FIRST_WINS,
    rules=(
        *rules.SHARED,
        _batch_has_room,
        _one_scale_a_step(_count, ("steps",), "scales"),
        rules.anchors_fit_their_buffer(_count),
    ),
    keeps_cr=True,
)
ALEXEYAB = Dialect(
    read_line=_read_alexeyab_line,
    read_number=leading_number,
    read_list=_read_list,
    repeats=Repeats.FIRST_WINS,
    rules=(
        *rules.SHARED,
        _one_scale_a_step(_count_before_comment, ("steps", "sgdr"), "scales", "seq_scales"),
        rules.contrastive_has_a_batch,
        rules.embedding_layer_fits,
        rules.one_counter_a_class(_count_before_comment),
    ),
)
