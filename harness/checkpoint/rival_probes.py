"""Shortlist the rivals that deserve a run of the whole network.

A *probe* tries a rival in one layer and on one image, and looks only at the means of the next batch
norm. Each rival is probed in a few layers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.causes import Cause
from harness.checkpoint.means import channel_means, channel_sums, filter_means
from harness.checkpoint.misfit import live_filters, shift_misfit
from harness.checkpoint.rivals import Rival
from harness.checkpoint.statistics import AuditRun, activated
from harness.formats.layer import Layer
from harness.reference.module import Block

# These only bound the time of a search.
SPREAD_PROBES = 4  # layers of each rival, evenly spread
WORST_NORMS = 3  # the feeders of the batch norms that misfit most are probed too
NEAREST_FEEDERS = 4  # of each
MAX_SHORTLIST = 6

# These were set on the tuning models in docs/audit.md. A share is the rival's misfit over the
# cfg's, and a gain is the cfg's misfit less the rival's.
PROMISING_SHARE = 0.9  # over all of a rival's probes
BETTER_SHARE = 0.75
MIN_GAIN = 0.02  # for each batch norm, where many agree
MIN_LONE_GAIN = 0.1  # where one or a few have to carry the finding
MIN_PROBE_GAIN = MIN_LONE_GAIN / 2  # a probe sees the means only


class _Probe(NamedTuple):
    """The misfit of the next batch norm's means, with the cfg's layer and with a rival."""

    before: float
    after: float


def shortlist(run: AuditRun, layers_by_rival: Mapping[Rival, list[Layer]]) -> list[Rival]:
    """Return the rivals that gain most in their probes."""
    probes: dict[Rival, list[_Probe]] = defaultdict(list)
    for index, rivals in _rivals_to_probe(run, layers_by_rival).items():
        for rival, probe in _probe_layer(run, run.net.layers[index], rivals):
            probes[rival].append(probe)
    promising = [rival for rival in probes if _is_promising(probes[rival])]
    promising.sort(key=lambda rival: -_total_gain(probes[rival]))
    return promising[:MAX_SHORTLIST]


def _is_promising(probes: list[_Probe]) -> bool:
    """Say whether a rival gains a little over all its probes, or much in one of them."""
    mean_before, mean_after = np.mean(probes, axis=0)
    if mean_after < PROMISING_SHARE * mean_before:
        return True
    return any(
        after < min(BETTER_SHARE * before, before - MIN_PROBE_GAIN) for before, after in probes
    )


def _total_gain(probes: list[_Probe]) -> float:
    """Add up the gains. Losses do not count, since a rival may be right in some layers only."""
    return sum(max(before - after, 0) for before, after in probes)


def _rivals_to_probe(
    run: AuditRun, layers_by_rival: Mapping[Rival, list[Layer]]
) -> dict[int, list[Rival]]:
    """Return the rivals to probe in each layer, by its index."""
    suspects = _feeders_of_the_worst(run)
    rivals_by_layer = defaultdict(list)
    for rival, layers in layers_by_rival.items():
        positions = (np.arange(SPREAD_PROBES) + 0.5) / SPREAD_PROBES * len(layers)
        spread = {layers[int(position)].index for position in positions}
        suspected = suspects & {layer.index for layer in layers}
        for index in spread | suspected:
            rivals_by_layer[index].append(rival)
    return rivals_by_layer


def _feeders_of_the_worst(run: AuditRun) -> set[int]:
    misfits = run.wiring_misfits()
    worst = sorted(misfits, key=lambda index: -misfits[index])[:WORST_NORMS]
    found: set[int] = set()
    for index in worst:
        nearest = run.feeders(run.net.layers[index])[-NEAREST_FEEDERS:]
        found.update(layer.index for layer in nearest)
    return found


def _probe_layer(
    run: AuditRun, layer: Layer, rivals: list[Rival]
) -> Iterator[tuple[Rival, _Probe]]:
    """Probe each rival in this layer, unless the next batch norm leaves nothing to gain.

    One image is enough to estimate by how much a rival moves the means that all images gave.
    """
    path = run.path_to_next_norm(layer)
    if not path:
        return
    *between, next_norm = path
    shifts = run.residuals[next_norm.index].shift
    before = shift_misfit(shifts)
    if before < MIN_GAIN:
        return
    first_image = {index: output[:1] for index, output in run.outputs.items()}
    predict_means = _mean_predictor(run, next_norm)

    def means_after(output: Tensor) -> np.ndarray:
        outputs = first_image | {layer.index: output}
        for later in between:
            outputs[later.index] = run.output_of(later, outputs)
        return predict_means(outputs[run.inputs_of(next_norm)[0]])

    without_activation = layer.with_options(activation="linear")
    unactivated = run.output_of(without_activation, first_image)
    stated_means = means_after(activated(layer, unactivated))
    for rival in rivals:
        other = rival.in_place_of(layer)
        if rival.cause == Cause.ACTIVATION:  # the convolution need not run again
            output = activated(other, unactivated)
        else:
            output = run.output_of(other, first_image)
        after = shift_misfit(shifts + means_after(output) - stated_means)
        yield rival, _Probe(before, after)


def _mean_predictor(run: AuditRun, layer: Layer) -> Callable[[Tensor], np.ndarray]:
    """Return a function from the layer's input to its live filters' means, in deviations."""
    params = run.params[layer.index]
    live = live_filters(params)
    deviations = np.sqrt(params.arrays["variance"][live])
    is_convolution = layer.kind == "convolutional"
    sums = channel_sums(layer, params.arrays["kernel"]) if is_convolution else None

    @torch.no_grad()
    def predict(layer_input: Tensor) -> np.ndarray:
        if sums is None:
            means = channel_means(Block(layer, params).linear(layer_input))
        else:  # far quicker than the convolution itself
            means = filter_means(layer, sums, channel_means(layer_input))[:, 0]
        return means[live] / deviations

    return predict
