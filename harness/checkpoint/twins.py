"""Twins are layers whose tensors have one shape, so that no size shows which belong where.

A good fit does not tell twins apart, because weak statistics fit as well in either place. It takes
a clearly worse fit once they have changed places.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from harness.checkpoint.statistics import (
    MAX_SHIFT,
    SIGNIFICANT,
    Bench,
    Change,
    channel_sums,
    filter_means,
    live_filters,
    significance,
)
from harness.checkpoint.units import Signature, main_shape, natural, signature
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import Params

# In running standard deviations, set on the models in docs/audit.md.
USABLE = 0.5  # statistics that miss by more in their own place are no evidence
MARGIN = 0.03  # the least by which the other place must fit worse
CONTRAST = 1.4  # and by what factor

Errors = tuple[np.ndarray, np.ndarray]  # of a layer's filters, after a change and before it


def twin_groups(
    net: Network, params: Mapping[int, Params], among: Iterable[int]
) -> list[list[Layer]]:
    groups: dict[Signature, list[Layer]] = defaultdict(list)
    for index in sorted(among):
        layer = net.layers[index]
        groups[signature(main_shape(layer), params[index].normalised)].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def undecided_twins(
    net: Network, params: Mapping[int, Params], movable: Iterable[int], bench: Bench | None
) -> tuple[Layer, Layer] | None:
    """The first two layers whose tensors might as well change places."""
    for group in twin_groups(net, params, movable):
        judge = _Judge(bench) if bench else None
        for a, b in itertools.combinations(group, 2):
            if _are_equal(params[a.index], params[b.index]):
                continue
            if not judge or not judge.tells_apart(a.index, b.index):
                return a, b
    return None


def _are_equal(a: Params, b: Params) -> bool:
    if a.arrays.keys() != b.arrays.keys():
        return False
    smallest_first = sorted(a.arrays, key=lambda name: a.arrays[name].size)
    return all(np.array_equal(a.arrays[name], b.arrays[name]) for name in smallest_first)


def clearly_worse(there: np.ndarray, here: np.ndarray) -> bool:
    """For each filter's error in the other place, and in its own."""
    if here.mean() > USABLE or there.mean() < CONTRAST * here.mean() + MARGIN:
        return False
    return significance(there, here) > SIGNIFICANT


def _spoils(layers: list[Errors]) -> bool:
    if any(clearly_worse(here, there) for there, here in layers):
        return False
    return any(clearly_worse(there, here) for there, here in layers)


def _does_not_improve(layers: list[Errors]) -> bool:
    return sum(there.mean() - here.mean() for there, here in layers) > -MARGIN


class _Judge:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.layers = bench.net.layers
        self.sums: dict[object, np.ndarray] = {}
        self.input_means: dict[int, np.ndarray] = {}

    def tells_apart(self, a: int, b: int) -> bool:
        if self.layers[a].arrays != self.layers[b].arrays:
            return False  # one cannot run in the other's place
        if self._has_means(a) and self._has_means(b):
            here = np.hstack([self._mean_errors(a, a), self._mean_errors(b, b)])
            there = np.hstack([self._mean_errors(a, b), self._mean_errors(b, a)])
            if clearly_worse(there, here):
                return True
            if clearly_worse(here, there):
                return False
        alone, *branches = self._swaps(a, b)
        if not _spoils(self._compared(alone)):
            return False
        # Neighbouring residual blocks are fed much the same, and fit almost as well when swapped
        # whole. Numbers in their names settle that, unless the statistics lean the other way.
        test = _does_not_improve if self._numbered_in_series(a, b) else _spoils
        return all(test(self._compared(change)) for change in branches)

    def _numbered_in_series(self, a: int, b: int) -> bool:
        first, second = (natural(self.bench.params[index].key) for index in (a, b))
        numbered = first[::2] == second[::2] and first[1::2] < second[1::2]
        return numbered and self._depends_on(b, a)

    def _depends_on(self, later: int, earlier: int) -> bool:
        reached = {earlier}
        for layer in self.layers[earlier + 1 : later + 1]:
            if reached.intersection(layer.sources):
                reached.add(layer.index)
        return later in reached

    def _has_means(self, index: int) -> bool:
        measured = index in self.bench.fits and self.bench.params[index].normalised
        return measured and self.layers[index].kind == "convolutional"

    def _mean_errors(self, owner: int, place: int) -> np.ndarray:
        """How far one layer's running means are from what they would be fed in a place.

        A convolution's means follow from its input's means, so this needs no forward pass.
        """
        layer = self.layers[place]
        params = self.bench.params[owner]
        geometry = owner, layer.inputs[0], layer.shape
        if geometry not in self.sums:
            self.sums[geometry] = channel_sums(layer, params.arrays["kernel"])
        if place not in self.input_means:
            inputs = self.bench.outputs[layer.sources[0]]
            self.input_means[place] = inputs.mean((0, 2, 3)).numpy()
        means = filter_means(layer, self.sums[geometry], self.input_means[place])[:, 0]
        gaps = means + params.arrays.get("bias", 0) - params.arrays["mean"]
        live = live_filters(params)
        return (np.abs(gaps[live]) / np.sqrt(params.arrays["variance"][live])).clip(max=MAX_SHIFT)

    def _swaps(self, a: int, b: int) -> Iterator[Change]:
        """The two layers, and then ever longer branches that begin with them."""
        pairs = [(a, b)]
        while True:
            yield self.bench.swap(pairs)
            readers = [self.bench.net.readers[index] for index in pairs[-1]]
            if any(len(found) != 1 for found in readers):
                return
            (first,), (second,) = readers
            taken = {index for pair in pairs for index in pair}
            if first is second or taken & {first.index, second.index}:
                return
            if not first.arrays or first.arrays != second.arrays:
                return
            pairs.append((first.index, second.index))

    def _compared(self, change: Change) -> list[Errors]:
        pairs = self.bench.paired(change, self.bench.attempt(change))
        return [(new.errors, old.errors) for params, old, new in pairs if params.normalised]
