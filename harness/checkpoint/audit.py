"""Use batch-norm statistics as a checksum of the wiring, and repair it where they show how."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import Bench
from harness.console import listed
from harness.formats.cfg import spell
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network, smaller
from harness.formats.params import Params
from harness.images import find_images, fit, to_input

IMAGES = 5
SUSPECT = 0.15  # a misfit above this starts a search for something better
FITS = 0.35  # correct layers stay below this even on another kind of image
PATIENCE = 6  # searches that may come to nothing


@dataclass
class Audit:
    state: str  # confirmed, repaired, wrong or cannot-tell
    message: str
    params: dict[int, Params] = field(default_factory=dict)  # the layers that were repaired
    problem: Difference | None = None


def audit(
    net: Network, params: Mapping[int, Params], movable: Sequence[int], images: Sequence[Path] = ()
) -> Audit:
    """Only the layers in `movable` may change places."""
    means = [p.arrays["mean"] for p in params.values() if p.normalised]
    if len(means) < 2 or not all(mean.any() for mean in means):
        return Audit("cannot-tell", "batch-norm statistics are missing or untrained")
    net = smaller(net)
    paths = list(dict.fromkeys([*images, *find_images([])]))[:IMAGES]
    pixels = [fit(path, net.shape, "stretch")[0] for path in paths]
    bench = Bench(net, params, np.vstack([to_input(image) for image in pixels]))
    tried: set[int] = set()
    for _ in range(2 * len(net.layers)):
        suspects = [i for i in _judged(bench) if bench.misfits[i] > SUSPECT and i not in tried]
        if not suspects or len(tried) == PATIENCE:
            break
        # Early layers first, since they spoil the next ones; but glaring misfits before slight.
        suspect = min(suspects, key=lambda i: (bench.misfits[i] < FITS, i))
        if not _improve(bench, net.layers[suspect], movable):
            tried.add(suspect)
    return _verdict(bench, params, movable)


def _feeders(bench: Bench, layer: Layer) -> list[Layer]:
    """The layers before this one, back to the nearest batch norms."""
    found, todo = set(), list(layer.sources)
    while todo:
        if (i := todo.pop()) != IMAGE and i not in found:
            found.add(i)
            todo += [] if i in bench.misfits else bench.net.layers[i].sources
    return [bench.net.layers[i] for i in sorted(found)]


def _judged(bench: Bench) -> list[int]:
    """The first batch norm describes the training images, and says nothing about wiring."""
    return sorted(bench.misfits)[1:]


def _improve(bench: Bench, suspect: Layer, movable: Sequence[int]) -> bool:
    """Make the one swap or reversal near the suspect that clearly fits better, if there is one."""
    nearby = [suspect, *_feeders(bench, suspect)]
    moves = [[layer.index] for layer in nearby if layer.kind == "route" and layer.sources[1:]]
    for layer, other in itertools.product(nearby, movable):
        alike = layer.arrays == bench.net.layers[other].arrays
        if alike and layer.index in movable and layer.index != other:
            moves.append([layer.index, other])
    best, before = None, bench.misfits[suspect.index]
    most = 0.4 * before
    for move in moves:
        params = bench.params | {i: bench.params[j] for i, j in itertools.permutations(move, 2)}
        reverse = bench.reversed ^ (set(move) if len(move) == 1 else set())
        misfits = bench.run(bench.near(move), params, reverse).misfits
        gain = sum(bench.misfits[i] - misfit for i, misfit in misfits.items())
        if gain > most and misfits[suspect.index] < min(0.6 * before, FITS):
            best, most = (params, reverse, min(move)), gain
    if best:
        bench.params, bench.reversed, start = best
        bench.refresh(start)
    return best is not None


def _blind_twins(bench: Bench, movable: Sequence[int]) -> list[int]:
    """Layers of one shape with no batch norm in or after them, such as two heads."""
    blind = [
        bench.net.layers[i]
        for i in movable
        if not any("variance" in layer.arrays for layer in bench.near([i]))
    ]
    return [a.index for a in blind if any(a is not b and a.arrays == b.arrays for b in blind)]


def _verdict(bench: Bench, params: Mapping[int, Params], movable: Sequence[int]) -> Audit:
    net = bench.net
    if routes := [net.layers[i] for i in sorted(bench.reversed)]:
        message = (
            f"{routes[0].place('layers')}: the batch-norm statistics show that the model joins "
            "these layers in the opposite order."
        )
        lines = [f"layers={spell(r['layers'][::-1])} at line {r.line('layers')}" for r in routes]
        fix = f"Pass --model, which repairs it, or write {'; '.join(lines)}."
        return Audit(
            "wrong", message, {}, Difference(Cause.REVERSED_CONCAT, routes[0].index, message, fix)
        )
    misfits = {i: bench.misfits[i] for i in _judged(bench) if bench.params[i].normalised}
    usual = statistics.median(misfits.values())
    bad = [i for i, misfit in misfits.items() if misfit > FITS]
    if wrong := [i for i in bad if misfits[i] > max(5 * usual, 1.5 * FITS)]:
        message = (
            f"{net.layers[wrong[0]].place()}: its batch-norm statistics miss what it is fed by "
            f"{misfits[wrong[0]]:.2f} deviations, where other layers miss by {usual:.2f}. It, or "
            "the layer before it, is wired wrongly."
        )
        fix = "Use this model's own cfg, pass --model, or place the layers with --mapping."
        return Audit("wrong", message, {}, Difference(Cause.WIRING, wrong[0], message, fix))
    moved = {i: p for i, p in bench.params.items() if p is not params[i]}
    moves = listed([f"layer {i} takes {p.key}" for i, p in moved.items()], 20)
    if bad or (twins := _blind_twins(bench, movable)):
        if bad:
            message = (
                f"the statistics of layers {listed(bad)} do not fit these images: the weights may "
                "be untrained, or trained on another kind of image (`check --images` takes yours)"
            )
        else:
            message = f"layers {listed(twins)} have one shape and no batch norm"
        return Audit("cannot-tell", message + f". Even so, {moves}" * bool(moved), moved)
    if moved:
        return Audit("repaired", f"the batch-norm statistics show another order: {moves}", moved)
    worst = max(misfits.values())
    return Audit("confirmed", f"all batch-norm statistics fit, within {worst:.2f} deviations")
