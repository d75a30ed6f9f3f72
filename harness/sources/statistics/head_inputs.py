"""Check the order of a concatenation that feeds a head, where no batch norm can show it.

Nearly every cell is empty, so training pushes each objectness weight down by as much as its input
channel is usually active. The weights are then anticorrelated with the channels' means, in the
right order only.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.checkpoint.means import channel_means
from harness.checkpoint.misfit import SIGNIFICANT, TINY
from harness.checkpoint.statistics import AuditRun
from harness.formats.head_layout import OBJECTNESS
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.statistics.concatenations import reversed_concatenation
from harness.sources.statistics.head_outputs import plain_heads

MIN_ANTICORRELATION = 4.0  # standard errors. An untrained head gets so far once in 30,000 times


def check_head_inputs(source: Source, request: SourceRequest, run: AuditRun) -> None:
    """Record a difference if a head was trained on its inputs in the opposite order.

    A head's weights are weaker evidence than a batch norm, so --trust-cfg overrides them.
    """
    pairs = routes_into_heads(source.net)
    routes = [route for route, head in pairs if _is_reversed(run, route, head)]
    if not routes:
        return
    found = reversed_concatenation(source, routes, "the weights of the head that follows")
    if request.trust_cfg:
        source.notes.append(f"--trust-cfg overrode this: {found.message}")
        return
    fix = f"{found.fix} If the weights mislead, --trust-cfg overrides them."
    source.differences.append(replace(found, fix=fix))


def routes_into_heads(net: Network) -> Iterator[tuple[Layer, Layer]]:
    """Yield each concatenation that a head's own convolution reads, with that head."""
    for head, convolution in plain_heads(net):
        if convolution.index == 0 or convolution["groups"] != 1 or not convolution.arrays:
            continue
        route = net.layers[convolution.input_indices[0]]
        if route.kind == "route" and len(route.input_indices) > 1:
            yield route, head


def _is_reversed(run: AuditRun, route: Layer, head: Layer) -> bool:
    """Say whether the head's weights match the opposite order, and clearly not the cfg's."""
    weights = _objectness_weights(run, head)
    means = _means_by_input(run, route)
    as_written = _anticorrelation(weights, means)
    opposite = _anticorrelation(weights, means[::-1])
    return opposite > max(MIN_ANTICORRELATION, as_written + SIGNIFICANT)


def _objectness_weights(run: AuditRun, head: Layer) -> np.ndarray:
    """Return each input channel's weight in the objectness, averaged over the anchors."""
    kernel = run.params[head.input_indices[0]].arrays["kernel"].sum((2, 3))
    anchors = len(head["mask"]) if head.kind == "yolo" else head["num"]
    return kernel.reshape(anchors, -1, kernel.shape[1])[:, OBJECTNESS].mean(0)


def _means_by_input(run: AuditRun, route: Layer) -> list[np.ndarray]:
    """Return the channel means of each of the route's inputs.

    Each input's are standardised, or one strong input would count as many pieces of evidence.
    """
    means = channel_means(run.outputs[route.index])
    widths = [channels // route["groups"] for channels, _, _ in route.inputs]
    return [_standardised(part) for part in np.split(means, np.cumsum(widths)[:-1])]


def _anticorrelation(weights: np.ndarray, means: Sequence[np.ndarray]) -> float:
    """Return by how many standard errors the correlation of the two is below 0."""
    correlation = np.mean(_standardised(weights) * np.hstack(means))
    return float(-correlation * np.sqrt(len(weights)))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + TINY)
