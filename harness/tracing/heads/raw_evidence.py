"""Where a cfg's formulas depart from what a model with raw heads shows of its own."""

from collections.abc import Iterator, Sequence

from harness.causes import Cause, Difference
from harness.formats.cfg import format_value
from harness.formats.decoding import SCALE_SLACK, Decoding
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.heads.boxes.layout import Layout


def layout_differences(
    net: Network, layers: list[Layer], layouts: Sequence[Layout], is_drafted: bool
) -> Iterator[Difference]:
    """Yield a difference for each head that the model rearranges against the cfg's reading of it.

    `is_drafted` says that `export` wrote the cfg, so that a fix has to name options.
    """
    for layer, layout in zip(layers, layouts, strict=False):  # none for heads left as they are
        if layer.kind not in ("yolo", "region"):
            continue
        anchors = len(layer["mask"])
        if not layout.suits_darknet(anchors):
            message = (
                f"{layer.place()}: darknet reads x, y, width, height, objectness and the classes "
                f"for each of {anchors} anchors in turn. The model splits this head's channels "
                "in another way."
            )
            fix = "Put the filters of its last convolution in that order, and return it as it is."
            yield Difference(Cause.BOX_DECODING, layer.index, message, fix)
        elif layout.has_sigmoid_on_sizes(anchors) and not Decoding.of(net, layer).v5:
            message = (
                f"{layer.place()}: darknet would take exp of the sizes, and the model returns "
                "their sigmoid, as for YOLOv5's formulas."
            )
            change = "Pass --decode v5" if is_drafted else "Write the cfg with `export --decode v5`"
            fix = f"{change}. If your code undoes the sigmoid, return the heads before it."
            yield Difference(Cause.BOX_DECODING, layer.index, message, fix)


def class_differences(layers: list[Layer], counts: Sequence[int]) -> Iterator[Difference]:
    """Yield a difference if the cfg's number of classes is none of `counts`, the model's own.

    The channels do not show this, since a head may hold more than classes, such as an angle.
    """
    head = layers[0]
    if counts and head["classes"] not in counts:
        message = (
            f"{head.place('classes')}: darknet reads {head['classes']} classes from this head, "
            f"and the model's attribute says {counts[0]}."
        )
        fix = "Take any other outputs out of the heads. If the attribute is stale, correct it."
        yield Difference(Cause.BOX_DECODING, head.index, message, fix)


def scale_differences(
    net: Network, layers: list[Layer], scales: Sequence[float], is_drafted: bool
) -> Iterator[Difference]:
    """Yield a difference for each head whose scale_x_y is none of `scales`, the model's own."""
    if not scales:
        return
    for layer in layers:
        found = Decoding.of(net, layer).scale
        if min(abs(found - scale) for scale in scales) > SCALE_SLACK:
            message = (
                f"{layer.place('scale_x_y')}: the head has scale_x_y={found:g}, and the model's "
                f"attribute {format_value(list(scales))}."
            )
            change = "Pass that as --scale-xy" if is_drafted else "Set that in the cfg"
            fix = f"{change}. If training did not use the attribute, correct or remove it."
            yield Difference(Cause.BOX_DECODING, layer.index, message, fix)
