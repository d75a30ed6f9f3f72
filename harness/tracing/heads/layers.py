"""The layers that turn a model's heads into what a [yolo] section reads.

A [yolo] section knows only YOLOv3's and YOLOv5's formulas, on one tensor. Separate branches,
YOLOX's centres, YOLOv8's distances and a softmax over classes need ordinary layers before it.
"""

import math
from dataclasses import replace

import numpy as np

from harness.errors import BadInput
from harness.formats.decoding import Decoding
from harness.formats.head_layout import BOX_ENTRIES, X, Y
from harness.tracing.heads.branches import JoinedHead, branches_of
from harness.tracing.lowering import functions, graph
from harness.tracing.lowering.functions import mixed
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.lower import lower
from harness.tracing.recording.record import Op, Trace, Value

# With so large a scale_x_y, only the straight middle of the sigmoid is used. Its curve then moves
# a centre that is 10 cells away by 3e-4 cells, and float32's rounding moves any by about as much.
_LINEAR_SCALE = 2000.0
_SIGMOID_SLOPE = 0.25  # at 0
_SIZE_ERROR = 0.015  # in pixels, that interpolating a square root may add
_LEAST_OBJECTNESS = 2.0**-10  # just below 0.001, the lowest threshold that darknet's commands use
_MOST_SOFTMAX_TERMS = 1024  # finding the largest takes a kernel of their number squared


def section_decoding(decoding: Decoding) -> Decoding:
    """Return what the [yolo] section has to say, after the layers that `lower_heads` adds."""
    if decoding.bins:
        return Decoding(decoding.anchors, v5=True)
    if decoding.linear_centres:
        return Decoding(decoding.anchors, _LINEAR_SCALE)
    return replace(decoding, softmax=False)


def adds_layers(head: Value, decoding: Decoding) -> bool:
    """Whether darknet needs more than the head's own convolution before the section."""
    return isinstance(head, JoinedHead) or decoding.linear_centres


def is_expressible(head: Value, decoding: Decoding) -> bool:
    """Whether a [yolo] section can decode like this, with any layers that we add before it.

    Only a softmax over the classes can prevent that. The section takes a sigmoid of each class,
    unless it has YOLOv5's formula for sizes.
    """
    if not decoding.softmax:
        return True
    return isinstance(head, JoinedHead) and decoding.v5 and not decoding.linear_centres


def lower_heads(
    trace: Trace, heads: list[Value], decodings: list[Decoding] | None, literal: bool
) -> list[Node]:
    """Lower the model as `lower` does, and add the layers that each head's decoding needs."""
    nodes = lower(trace, branches_of(heads), literal)
    if not decodings:
        return list(nodes)
    ends = []
    start = 0
    for head, decoding in zip(heads, decodings, strict=True):
        stop = start + len(branches_of([head]))
        branches = nodes[start:stop]
        start = stop
        if adds_layers(head, decoding):
            ends.append(_section_input(head, branches, decoding))
        else:
            ends.append(branches[0])
    return ends


def _section_input(head: Value, branches: list[Node], decoding: Decoding) -> Node:
    """Add layers after a head's branches, and return the last, which the [yolo] section reads."""
    if not isinstance(head, JoinedHead):
        end = _with_linear_centres(branches[0], len(decoding.anchors))
    elif decoding.bins:
        end = _from_distances(head, branches, decoding)
    else:
        end = _from_branches(head, branches, decoding)
    # Name the new layers for what they do, and not for the convolution that they follow.
    origin = Op(head.op.number, "box decoding", module=head.op.module, source=head.op.source)
    added = set(graph.in_order([end])) - set(graph.in_order(branches))
    for node in added:
        node.origin = origin
    return end


def _from_branches(head: JoinedHead, branches: list[Node], decoding: Decoding) -> Node:
    """Interleave the branches for boxes, objectness and classes, one anchor after another."""
    boxes, objectness, classes = branches
    anchors = head.joining.anchors
    if decoding.linear_centres:
        boxes = _with_linear_centres(boxes, anchors)
    if decoding.v5:  # with new_coords=1, the section takes no sigmoid itself
        boxes = _sigmoid(boxes)
        objectness = _sigmoid(objectness)
    if decoding.v5 and not decoding.softmax:
        classes = _sigmoid(classes)
    class_sets = _split_channels(classes, 1 if head.joining.shares_classes else anchors)
    if decoding.softmax:
        _require_small_softmax(head, head.joining.classes, "classes")
        class_sets = [functions.softmax(logits) for logits in class_sets]
    if head.joining.shares_classes:
        class_sets *= anchors
    box_sets = _split_channels(boxes, anchors)
    objectness_sets = _split_channels(objectness, anchors)
    by_anchor = zip(box_sets, objectness_sets, class_sets, strict=True)
    return graph.joined([part for parts in by_anchor for part in parts], head.op)


def _with_linear_centres(logits: Node, anchors: int) -> Node:
    """Scale x and y, so that darknet's (sigmoid − ½) · scale_x_y + ½ gives them back."""
    gain = np.ones((anchors, logits.shape[0] // anchors))
    offset = np.zeros_like(gain)
    gain[:, [X, Y]] = 1 / (_SIGMOID_SLOPE * _LINEAR_SCALE)
    offset[:, [X, Y]] = -0.5 * gain[:, [X, Y]]
    return graph.affine(logits, logits.origin, gain.ravel(), offset.ravel())


def _from_distances(head: JoinedHead, branches: list[Node], decoding: Decoding) -> Node:
    """Turn YOLOv8's branches into one anchor's entries, for a section with new_coords=1.

    There a centre may leave its cell, and a size is 4 · value² · anchor. The anchor is
    one cell, so the value has to be half the root of the size in cells.
    """
    boxes, classes = branches
    _require_small_softmax(head, decoding.bins, "bins")
    left, top, right, bottom = np.eye(BOX_ENTRIES)
    distances = functions.expected_bin(boxes, decoding.bins)
    centres = mixed(distances, [(right - left) / 2, (bottom - top) / 2], 0.5)
    largest_size = 2 * (decoding.bins - 1)
    knots = _root_knots(largest_size, stride=float(decoding.anchors.max()))
    sizes = functions.piecewise_linear(
        distances, [left + right, top + bottom], lambda cells: np.sqrt(cells) / 2, knots
    )
    objectness, class_values = _as_objectness_and_classes(_sigmoid(classes))
    return graph.joined([centres, sizes, objectness, class_values], head.op)


def _root_knots(largest: float, stride: float) -> np.ndarray:
    """Return the sizes, in cells, between which a square root is interpolated within _SIZE_ERROR.

    Between roots that are `step` apart, a chord's square is off by step² / 4 at most.
    """
    step = 2 * math.sqrt(_SIZE_ERROR / stride)
    largest_root = math.sqrt(largest)
    return np.linspace(0, largest_root, math.ceil(largest_root / step) + 1) ** 2


def _as_objectness_and_classes(scores: Node) -> tuple[Node, Node]:
    """Return an objectness and class values whose products are `scores`.

    A constant 1 would do, but darknet sorts every cell whose objectness passes the threshold, once
    for each class. The sum of the scores, up to 1, passes only where one of them may.
    """
    count = scores.shape[0]
    # The objectness is min(1, sum + _LEAST_OBJECTNESS). A relu gives what it lacks of 1.
    shortfall = mixed(scores, -np.ones((1, count)), 1 - _LEAST_OBJECTNESS, "relu")
    one_and_objectness = mixed(shortfall, [[0], [-1]], 1)
    reciprocal = functions.quotient(one_and_objectness, _LEAST_OBJECTNESS, 1)
    classes = functions.product(mixed(reciprocal, np.ones((count, 1))), scores)
    objectness = mixed(shortfall, [[-1]], 1)
    return objectness, classes


def _require_small_softmax(head: JoinedHead, count: int, what: str) -> None:
    if count > _MOST_SOFTMAX_TERMS:
        raise BadInput(
            f"{head.op.place()}: expected a softmax over at most {_MOST_SOFTMAX_TERMS} {what}, "
            f"found {count}. Pass --raw, and decode the outputs in your own code."
        )


def _sigmoid(logits: Node) -> Node:
    """Add a sigmoid as a layer of its own, so that the model's logits can still be compared."""
    return mixed(logits, [[1]], activation="logistic")


def _split_channels(node: Node, count: int) -> list[Node]:
    return [graph.part(node, node.origin, count, number) for number in range(count)]
