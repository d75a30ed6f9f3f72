"""OpenCV 4's reader, which has defaults of its own. Mirrors darknet_io.cpp."""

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
    leading_float,
    leading_number,
)
from harness.formats.kinds import matters

# Its defaults, where they are not darknet's. None means that it stops without the key.
_DEFAULTS: dict[str, dict[str, object]] = {
    "convolutional": {"activation": "linear", "size": None, "filters": None},
    "connected": {"activation": "linear"},
    "maxpool": {"size": 2, "stride": 2},
    "upsample": {"stride": 1},
    "crop": {"crop_height": None, "crop_width": None},
    "reorg": {"stride": 2},
    "yolo": {"classes": None, "num": None, "mask": None},
    "region": {"classes": None, "num": None},
}
# Keys that it acts on though darknet's newer forks do not, each with its harmless value.
_OWN_KEYS = {"shortcut": {"alpha": 1.0, "beta": 0.0}, "yolo": {"nms_threshold": 0.0}}


def _read_line(line: str, number: int) -> Header | Entry | None:
    """Read a line as OpenCV does, which first drops every character outside ! to z."""
    line = re.sub("[^!-z]", "", line)
    if not line or line[0] in "#;":
        return None
    if line[0] == "[":
        name, _, rest = line[1:].partition("]")
        # [net] alone is compared as a whole line.
        return Header(line if name == "net" and rest else name)
    key, _, value = line.partition("=")
    return Entry(key, value, number) if key and value else None


def _read_list(text: str, kind: type) -> tuple[Any, ...]:
    return tuple(leading_number(item, kind) for item in text.removesuffix(",").split(","))


def _no_stray_activation(reading: Reading) -> Iterator[Objection]:
    layer = reading.layer
    if not layer or "activation" in layer.options:
        return
    if reading.text("activation") not in ("", "linear"):
        yield reading.remove("activation", "applies an activation here, which darknet ignores")


def _no_keys_of_its_own(reading: Reading) -> Iterator[Objection]:
    for key, harmless in _OWN_KEYS.get(reading.kind, {}).items():
        if key not in reading.entries or (reading.layer and matters(reading.layer, key)):
            continue
        if leading_float(reading.text(key)) != harmless:
            yield reading.remove(key, f"acts on {key}, which changes nothing in darknet here")


def _one_thresh(reading: Reading) -> Iterator[Objection]:
    """Object to a thresh that only OpenCV sees, since it gives no score below that."""
    if not reading.layer or not reading.layer.is_head or "thresh" not in reading.entries:
        return
    if reading.line("thresh") != reading.section.lines.get("thresh"):
        yield reading.remove("thresh", "takes its lowest score from this stray thresh")


def _switches_are_one(reading: Reading) -> Iterator[Objection]:
    layer = reading.layer
    for key in ("batch_normalize", "softmax", "new_coords"):
        if layer and layer.options.get(key, 0) > 1:
            yield reading.write(key, 1, f"switches {key} on only for a value of 1")


def _num_counts_the_anchors(reading: Reading) -> Iterator[Objection]:
    """Object unless there are exactly `num` anchors."""
    head = reading.layer
    if not head or "anchors" not in head.options or "num" not in reading.entries:
        return
    found = len(_read_list(reading.text("anchors"), float))
    num = reading.integer("num", 1)
    what = f"stops at {found} numbers in anchors for num={num}"
    if found > 2 * num:
        yield reading.write("anchors", head["anchors"], what)
    elif found < 2 * num:
        yield reading.write("num", head["num"], what)


DIALECT = Dialect(
    read_line=_read_line,
    read_number=leading_number,
    read_list=_read_list,
    repeats=Repeats.LAST_WINS,
    rules=(
        _no_stray_activation,
        _no_keys_of_its_own,
        _one_thresh,
        _switches_are_one,
        _num_counts_the_anchors,
    ),
    knows_aliases=False,
    defaults=_DEFAULTS,
)
