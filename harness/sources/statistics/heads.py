"""A head has no batch norm to audit, but a trained one calls nearly all its cells empty."""

from collections.abc import Iterator

from torch import Tensor

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import Bench
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.heads import OBJECTNESS, X, Y

MOST_OBJECTNESS = 0.25  # as a mean over photographs. An untrained head's is 0.5
QUIET = 0.05  # the same for any entry. Only training brings one so low


def misordered_heads(net: Network, bench: Bench, fits: bool) -> Iterator[Difference]:
    """Where another entry behaves as an objectness would, and an objectness does not.

    One anchor is evidence only if the other layers' statistics show that the network `fits`.
    """
    for head, means in _mean_chances(net, bench):
        objectness = float(means[:, OBJECTNESS].max())
        in_all_anchors = (
            means[:, OBJECTNESS].mean() > MOST_OBJECTNESS and means.amax(0).min() < QUIET
        )
        in_one_anchor = objectness > MOST_OBJECTNESS and means[:, [X, Y]].min() < QUIET
        if in_all_anchors or (fits and in_one_anchor):
            message = (
                f"{head.place()}: darknet reads x, y, width, height, objectness and the classes "
                f"for each anchor in turn. On photographs, that gives an objectness of "
                f"{objectness:.2f} on average, while another entry stays near 0."
            )
            fix = (
                "Put the filters of the last convolution in that order. If they are, pass "
                "--trust-cfg."
            )
            yield Difference(Cause.BOX_DECODING, head.index, message, fix)


def untrained_heads(net: Network, bench: Bench, file: str) -> Iterator[Difference]:
    """For a lone file. A model's new head may be untrained on purpose, to train it in darknet."""
    for head, means in _mean_chances(net, bench):
        if (objectness := float(means[:, OBJECTNESS].mean())) > MOST_OBJECTNESS:
            feeder = net.layers[head.sources[0]]
            message = (
                f"{file}, {feeder}: the layers before it are trained, but this head's mean "
                f"objectness on photographs is {objectness:.2f}, where a trained one's is near 0."
            )
            fix = (
                "Check that its bias comes before its kernel, and that the model was trained. "
                "If the file is as you want it, pass --trust-cfg."
            )
            yield Difference(Cause.UNKNOWN, feeder.index, message, fix)


def _mean_chances(net: Network, bench: Bench) -> Iterator[tuple[Layer, Tensor]]:
    """Each [yolo] head's mean sigmoid, as anchors × entries."""
    for head in net.heads:
        if head.kind == "yolo" and head.sources[0] in bench.outputs:
            output = bench.outputs[head.sources[0]].unflatten(1, (len(head["mask"]), -1))
            chances = output if head.options.get("new_coords") else output.sigmoid()
            yield head, chances.mean((0, 3, 4))
