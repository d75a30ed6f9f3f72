"""How a [yolo] head turns numbers into boxes, and the cfg lines that say so."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.causes import Cause, Difference
from harness.formats.cfg import spell
from harness.formats.layer import Layer
from harness.formats.network import Network


def anchors(head: Layer) -> np.ndarray:
    """The (width, height) of each anchor that this head uses."""
    return np.reshape(head["anchors"], (-1, 2))[list(head["mask"])]


@dataclass
class Decoding:
    anchors: np.ndarray  # one (width, height) a row, in pixels
    scale: float = 1.0  # scale_x_y
    v5: bool = False  # size = (2 · sigmoid)² · anchor, instead of exp · anchor

    @classmethod
    def of(cls, net: Network, head: Layer) -> "Decoding":
        squashed = net.layers[head.sources[0]].options.get("activation") == "logistic"
        return cls(anchors(head), head["scale_x_y"], bool(head["new_coords"]) and squashed)


def decoding_differences(
    net: Network, head: Layer, wanted: Decoding, whose: str
) -> Iterator[Difference]:
    found, feeder = Decoding.of(net, head), net.layers[head.sources[0]]
    changes = []
    if wanted.v5 != found.v5:
        activation = "logistic" if wanted.v5 else "linear"
        changes.append(f"activation={activation} at line {feeder.line('activation')}")
        changes.append(f"new_coords={int(wanted.v5)} at line {head.line('new_coords')}")
    if abs(wanted.scale - found.scale) > 1e-4:
        changes.append(f"scale_x_y={wanted.scale:.6g} at line {head.line('scale_x_y')}")
    if changes:
        message = f"{head.place()}: {whose} decodes boxes differently from the cfg."
        yield Difference(Cause.BOX_DECODING, head.index, message, f"Set {', '.join(changes)}.")
    # Half precision keeps an anchor to about one part in a thousand.
    if wanted.anchors.shape != found.anchors.shape or not np.allclose(
        wanted.anchors, found.anchors, 1e-3
    ):
        theirs, ours = (
            spell(a.astype(float).round(4).ravel().tolist())
            for a in (wanted.anchors, found.anchors)
        )
        message = (
            f"{head.place('anchors')}: mask={spell(head['mask'])} picks the anchors {ours}, and "
            f"{whose} uses {theirs}. The weights are not at fault."
        )
        yield Difference(Cause.ANCHORS, head.index, message, "Correct anchors or mask in the cfg.")
