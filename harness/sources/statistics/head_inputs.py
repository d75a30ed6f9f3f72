"""The order of a concatenation that feeds a head, where no batch norm can show it.

Nearly every cell is empty, so training pushes each objectness weight down by as much as its input
channel is usually active. The weights then mirror the channels' means, in the right order only.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.checkpoint.statistics import SIGNIFICANT, Bench
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.tracing.heads.grids import OBJECTNESS

MIRRORED = 4.0  # standard errors. An untrained head gets so far once in 30,000 times


def routes_into_heads(net: Network) -> Iterator[tuple[Layer, Layer]]:
    """Each concatenation that a head's own convolution reads, with that head."""
    for head in net.heads:
        if head.kind not in ("yolo", "region") or head.options.get("coords", 4) != OBJECTNESS:
            continue
        last = net.layers[head.sources[0]]
        if last.kind != "convolutional" or last["groups"] != 1 or not (last.index and last.arrays):
            continue
        route = net.layers[last.sources[0]]
        if route.kind == "route" and len(route.sources) > 1:
            yield route, head


def reversed_routes(net: Network, bench: Bench) -> list[Layer]:
    """Those whose head mirrors the opposite order, and clearly not the cfg's."""
    found = []
    for route, head in routes_into_heads(net):
        weights = _objectness_weights(bench, head)
        means = _source_means(bench, route)
        as_written = _mirroring(weights, means)
        opposite = _mirroring(weights, means[::-1])
        if opposite > max(MIRRORED, as_written + SIGNIFICANT):
            found.append(route)
    return found


def _objectness_weights(bench: Bench, head: Layer) -> np.ndarray:
    """One for each input channel, over all anchors."""
    kernel = bench.params[head.sources[0]].arrays["kernel"].sum((2, 3))
    anchors = len(head["mask"]) if head.kind == "yolo" else head["num"]
    weights: np.ndarray = kernel.reshape(anchors, -1, kernel.shape[1])[:, OBJECTNESS].mean(0)
    return weights


def _source_means(bench: Bench, route: Layer) -> list[np.ndarray]:
    """Each source's are standardised, or one strong source would count as many witnesses."""
    means = bench.outputs[route.index].mean((0, 2, 3)).numpy()
    widths = [channels // route["groups"] for channels, _, _ in route.inputs]
    return [_standardised(part) for part in np.split(means, np.cumsum(widths)[:-1])]


def _mirroring(weights: np.ndarray, means: Sequence[np.ndarray]) -> float:
    """By how many standard errors their correlation is below 0."""
    correlation = np.mean(_standardised(weights) * np.hstack(means))
    return float(-correlation * np.sqrt(len(weights)))


def _standardised(values: np.ndarray) -> np.ndarray:
    standardised: np.ndarray = (values - values.mean()) / (values.std() + 1e-20)
    return standardised
