"""Fix a lone class output at 1, for a model that scores its boxes by objectness alone."""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.formats.ignored_class import always_sure, is_always_sure
from harness.formats.layer import Layer
from harness.formats.params import Params
from harness.formats.weights import WeightsFile
from harness.sources.source import Source

_WHY = "darknet multiplies that by the class output, which was never trained"


def lone_class_heads(source: Source) -> list[Layer]:
    """Return the heads with one class whose score is not yet a constant 1."""
    heads = []
    for head in source.net.heads:
        feeder = source.net.layers[head.input_indices[0]]
        is_lone = head["classes"] == 1 and head.kind in ("yolo", "region")
        if not is_lone or "kernel" not in feeder.arrays:
            continue
        if head.options.get("softmax"):  # over one class, that is 1 already
            continue
        if not is_always_sure(source.params[feeder.index], len(head["mask"])):
            heads.append(head)
    return heads


def fix_lone_class(source: Source, who: str) -> None:
    """Make each lone class score a constant 1 in the source's own copy of the tensors.

    `who` names, for the note, the model or the code base that ignores the class.
    """
    heads = lone_class_heads(source)
    source.require_finite(source.net.layers[head.input_indices[0]] for head in heads)
    for head in heads:
        feeder = head.input_indices[0]
        source.params[feeder] = always_sure(source.params[feeder], len(head["mask"]))
        source.sure_classes[feeder] = len(head["mask"])
    if heads:
        source.notes.append(
            f"The class output is fixed at 1: {who} scores a box by objectness alone, and {_WHY}."
        )


def unrepaired_classes(source: Source, file: WeightsFile) -> Iterator[Difference]:
    """Yield the layers in which another converter's file keeps the ignored class output."""
    for index, anchors_count in source.sure_classes.items():
        layer = source.net.layers[index]
        if file.holds(layer) and not is_always_sure(Params(file.arrays(layer)), anchors_count):
            message = (
                f"{file.path}, {layer}: the model scores a box by objectness alone, and {_WHY}."
            )
            fix = "Write the file with `convert`, which fixes that output at 1."
            yield Difference(Cause.CLASS_IGNORED, index, message, fix)
