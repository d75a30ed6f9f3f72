"""Rules that the parsers of several darknets share.

Each is named for what has to hold in a section, and yields an objection where it does not.
"""

import os
import re
from collections.abc import Callable, Iterator

from harness.forks.dialect import Objection, Reading, Rule
from harness.formats.network import named_file

Count = Callable[[str], int]  # how many entries a fork finds in a list


def no_zero_subdivisions(reading: Reading) -> Iterator[Objection]:
    if reading.kind == "net" and reading.integer("subdivisions", 1) == 0:
        yield reading.write("subdivisions", 1, "divides batch by 0 subdivisions, and crashes")


def inputs_match_the_image(reading: Reading) -> Iterator[Objection]:
    channels, height, width = reading.net.shape
    values = channels * height * width
    if reading.kind == "net" and reading.integer("inputs", values) != values:
        yield reading.remove("inputs", f"takes inputs for the image's size, which is {values}")


def steps_are_given(reading: Reading) -> Iterator[Objection]:
    given = all(re.search("[0-9]", reading.text(key)) for key in ("steps", "scales"))
    if reading.kind == "net" and reading.text("policy") == "steps" and not given:
        what = "stops at policy=steps without steps and scales"
        yield reading.remove("policy", what, "Add both, or remove the line.")


def contrastive_has_a_batch(reading: Reading) -> Iterator[Objection]:
    if reading.kind != "net" or not reading.integer("contrastive", 0):
        return
    if reading.integer("batch", 1) < 2 * reading.integer("subdivisions", 1):
        yield reading.remove("contrastive", "stops at contrastive unless batch/subdivisions > 1")


def map_exists(reading: Reading) -> Iterator[Objection]:
    """The parser opens the file that a head's `map` names, though detection never uses it."""
    if reading.kind not in ("yolo", "Gaussian_yolo", "region") or "map" not in reading.entries:
        return
    name = reading.text("map")
    if not os.path.isfile(named_file(reading.net.file, name)):
        fix = "Put it beside the cfg, or remove the line: detection does not use it."
        yield reading.remove("map", f"stops because the file {name[:80]!r} is missing", fix)


def embedding_layer_fits(reading: Reading) -> Iterator[Objection]:
    """A head's embedding_layer must be an earlier convolution with equal filters per anchor."""
    head = reading.layer
    if not head or head.kind != "yolo" or "embedding_layer" not in reading.entries:
        return
    index = reading.integer("embedding_layer", 0)
    if index < 0:
        index += head.index
    filters = 0
    if 0 <= index < head.index:
        filters = reading.net.layers[index].options.get("filters", 0)
    if not filters or filters % len(head["mask"]):
        what = "needs an embedding_layer that is a convolution with equal filters for each anchor"
        yield reading.remove("embedding_layer", what)


def one_counter_a_class(count: Count) -> Rule:
    """Return a rule that counters_per_class, if it is given, has an entry for each class."""

    def rule(reading: Reading) -> Iterator[Objection]:
        head = reading.layer
        if not head or head.kind not in ("yolo", "Gaussian_yolo"):
            return
        if "counters_per_class" not in reading.entries:
            return
        found = count(reading.text("counters_per_class"))
        if found and found != head["classes"]:
            what = f"stops at {found} counters_per_class for {head['classes']} classes"
            yield reading.remove(
                "counters_per_class", what, "Give one a class, or remove the line."
            )

    return rule


def anchors_fit_their_buffer(count: Count) -> Rule:
    """Return a rule for a parser that stores every number it finds in room for `num` anchors."""

    def rule(reading: Reading) -> Iterator[Objection]:
        head = reading.layer
        if not head or "anchors" not in head.options:
            return
        found = count(reading.text("anchors"))
        room = 2 * reading.integer("num", 1)
        if found > room:
            what = f"finds {found} entries in anchors, and writes them over room for {room}"
            yield reading.write("anchors", head["anchors"], what)

    return rule


SHARED = (no_zero_subdivisions, inputs_match_the_image, steps_are_given, map_exists)
