"""How a [yolo] or [region] head turns numbers into boxes, and the cfg lines that say so."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.causes import Cause, Difference
from harness.formats.cfg import format_value
from harness.formats.layer import Layer
from harness.formats.network import Network

ANCHOR_SLACK = 1e-3  # half precision keeps an anchor to about one part in a thousand
SCALE_SLACK = 1e-3  # of scale_x_y. It moves a centre by half of this, in cells
V5_SCALE = 2.0  # the scale_x_y of YOLOv5, whose centres reach half a cell beyond their own
_SHOWN_DECIMALS = 4  # of an anchor in a message


def anchors(head: Layer) -> np.ndarray:
    """Return the (width, height) of each anchor that this head uses, in the cfg's own unit."""
    return np.reshape(head["anchors"], (-1, 2))[list(head["mask"])]


def anchors_text(sizes: np.ndarray) -> str:
    """Write anchors for a message, as a cfg lists them."""
    return format_value(sizes.astype(float).round(_SHOWN_DECIMALS).ravel().tolist())


def mean_area(sizes: np.ndarray) -> float:
    """Return the mean area of anchors that are given as rows of width and height."""
    return float(sizes.prod(1).mean())


def same_anchors(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, ANCHOR_SLACK)


def is_assembled(net: Network, head: Layer) -> bool:
    """Whether a route puts the head together, from branches that each have their activation."""
    feeder = net.layers[head.input_indices[0]]
    return feeder.kind == "route" and len(feeder.input_indices) > 1


def _anchor_unit(net: Network, head: Layer) -> np.ndarray:
    """Return the width and height of the anchors' unit, in pixels. A [region]'s is a cell."""
    if head.kind != "region":
        return np.ones(2)
    _, height, width = net.shape
    _, rows, columns = head.shape
    return np.array([width / columns, height / rows])


@dataclass
class Decoding:
    """The anchors and formulas by which one head's outputs become boxes."""

    anchors: np.ndarray  # one (width, height) a row, in pixels
    scale: float = 1.0  # scale_x_y
    v5: bool = False  # size = (2 · sigmoid)² · anchor, instead of exp · anchor
    softmax: bool = False  # over the classes, instead of a sigmoid on each
    # No section has the next two. `export` adds layers for them.
    linear_centres: bool = False  # a centre is its logit, in cells, as in YOLOX
    bins: int = 0  # a side's distance is the mean of so many bins, as in YOLOv8

    @classmethod
    def of(cls, net: Network, head: Layer) -> "Decoding":
        """Return the decoding that the cfg states for this head."""
        feeder = net.layers[head.input_indices[0]]
        reads_sigmoid = feeder.options.get("activation") == "logistic" or is_assembled(net, head)
        return cls(
            anchors=anchors(head) * _anchor_unit(net, head),
            scale=head.options.get("scale_x_y", 1.0),
            v5=bool(head.options.get("new_coords")) and reads_sigmoid,
            softmax=bool(head.options.get("softmax")),
        )


def decoding_differences(
    net: Network, head: Layer, wanted: Decoding, whose: str
) -> Iterator[Difference]:
    """Yield where the cfg's head departs from `wanted`. `whose` names what decodes that way."""
    found = Decoding.of(net, head)
    if fix := _formula_fix(net, head, found, wanted):
        message = f"{head.place()}: {whose} decodes boxes differently from the cfg."
        yield Difference(Cause.BOX_DECODING, head.index, message, fix)
    if not same_anchors(wanted.anchors, found.anchors):
        unit = _anchor_unit(net, head)
        picked = anchors_text(found.anchors / unit)
        used = anchors_text(wanted.anchors / unit)
        picks = (
            "the head has" if head.kind == "region" else f"mask={format_value(head['mask'])} picks"
        )
        message = (
            f"{head.place('anchors')}: {picks} the anchors {picked}, and {whose} uses {used}. "
            "The weights are not at fault."
        )
        yield Difference(Cause.ANCHORS, head.index, message, "Correct anchors or mask in the cfg.")


def _formula_fix(net: Network, head: Layer, found: Decoding, wanted: Decoding) -> str:
    """Return the advice that gives the head the wanted formulas, or "" if it has them."""
    changes = []
    if wanted.v5 != found.v5:
        feeder = net.layers[head.input_indices[0]]
        activation = "logistic" if wanted.v5 else "linear"
        changes.append(f"activation={activation} at line {feeder.line('activation')}")
        changes.append(f"new_coords={int(wanted.v5)} at line {head.line('new_coords')}")
    if abs(wanted.scale - found.scale) > SCALE_SLACK:
        changes.append(f"scale_x_y={wanted.scale:.6g} at line {head.line('scale_x_y')}")
    if changes and head.kind == "region":
        return "A [region] cannot decode so. Write a cfg with `export`."
    if wanted.softmax and head.kind != "region":
        return "It takes a softmax over the classes, which needs [region] with softmax=1."
    if wanted.softmax != found.softmax:
        changes.append(f"softmax={int(wanted.softmax)} at line {head.line('softmax')}")
    return f"Set {', '.join(changes)}." if changes else ""
