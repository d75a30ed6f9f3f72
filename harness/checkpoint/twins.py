"""Tell twins apart: layers whose tensors have one shape, so that no size shows which belong where.

A small misfit does not tell twins apart, because weak statistics match as well in either place. It
takes a clearly larger misfit once they have changed places.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from harness.checkpoint.means import channel_means, channel_sums, filter_means
from harness.checkpoint.misfit import SIGNIFICANT, live_filters, shift_errors, significance
from harness.checkpoint.statistics import AuditRun, Change, Effect
from harness.checkpoint.units import Signature, main_shape, natural, signature
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import Params

# These were set on the tuning models in docs/audit.md.
MAX_USABLE_MISFIT = 0.5  # statistics that misfit more even in the better place are no evidence
# The worse place has to misfit by this factor more, and by this margin on top.
WORSE_FACTOR = 1.4
WORSE_MARGIN = 0.03


def twin_groups(
    net: Network, params: Mapping[int, Params], among: Iterable[int]
) -> list[list[Layer]]:
    """Return the groups of twins among the layers with these indices."""
    groups: dict[Signature, list[Layer]] = defaultdict(list)
    for index in sorted(among):
        layer = net.layers[index]
        groups[signature(main_shape(layer), params[index].normalised)].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def undecided_twins(
    net: Network, params: Mapping[int, Params], movable: Iterable[int], run: AuditRun | None
) -> tuple[Layer, Layer] | None:
    """Return the first two layers whose tensors might as well change places."""
    for group in twin_groups(net, params, movable):
        test = _SwapTest(run) if run else None  # one a group, so that its caches stay small
        for first, second in itertools.combinations(group, 2):
            if _are_equal(params[first.index], params[second.index]):
                continue
            if not test or not test.confirms_order(first.index, second.index):
                return first, second
    return None


def clearly_worse(errors: np.ndarray, than: np.ndarray) -> bool:
    """Say whether the filters' errors are clearly larger than the same filters' other errors."""
    if than.mean() > MAX_USABLE_MISFIT:
        return False
    if errors.mean() < WORSE_FACTOR * than.mean() + WORSE_MARGIN:
        return False
    return significance(errors, than) > SIGNIFICANT


def _are_equal(first: Params, second: Params) -> bool:
    if first.arrays.keys() != second.arrays.keys():
        return False
    smallest_first = sorted(first.arrays, key=lambda name: first.arrays[name].size)
    return all(np.array_equal(first.arrays[name], second.arrays[name]) for name in smallest_first)


def _clearly_harms(effects: list[Effect]) -> bool:
    """Say whether a change makes some layer clearly worse, and none clearly better."""
    if any(clearly_worse(effect.before, than=effect.after) for effect in effects):
        return False
    return any(clearly_worse(effect.after, than=effect.before) for effect in effects)


def _does_not_help(effects: list[Effect]) -> bool:
    gain = sum(effect.before.mean() - effect.after.mean() for effect in effects)
    return bool(gain < WORSE_MARGIN)


class _SwapTest:
    """Tries twins in each other's place. Layers are given by their indices, the earlier first."""

    def __init__(self, run: AuditRun) -> None:
        self.run = run
        self.layers = run.net.layers
        self.cached_sums: dict[object, np.ndarray] = {}
        self.cached_input_means: dict[int, np.ndarray] = {}

    def confirms_order(self, first: int, second: int) -> bool:
        """Say whether the statistics show that the two layers' tensors are in the right places."""
        if self.layers[first].arrays != self.layers[second].arrays:
            return False  # one cannot run in the other's place
        by_means = self._confirmed_by_means(first, second)
        if by_means is not None:
            return by_means

        layer_swap, *branch_swaps = self._swaps(first, second)
        if not _clearly_harms(self.run.norm_effects(layer_swap)):
            return False
        # Neighbouring residual blocks are fed much the same, and match almost as well when swapped
        # whole. Rising numbers in their names decide, unless the statistics lean the other way.
        is_numbered = self._have_rising_numbers(first, second) and self._leads_to(first, second)
        is_rejected = _does_not_help if is_numbered else _clearly_harms
        return all(is_rejected(self.run.norm_effects(swap)) for swap in branch_swaps)

    def _confirmed_by_means(self, first: int, second: int) -> bool | None:
        """Decide without running a layer, or return None if the means leave it open."""
        for index in (first, second):
            if self.layers[index].kind != "convolutional" or not self.run.has_measured_norm(index):
                return None
        in_place = np.hstack([self._mean_errors(first, first), self._mean_errors(second, second)])
        swapped = np.hstack([self._mean_errors(first, second), self._mean_errors(second, first)])
        if clearly_worse(swapped, than=in_place):
            return True
        if clearly_worse(in_place, than=swapped):
            return False
        return None

    def _mean_errors(self, owner: int, place: int) -> np.ndarray:
        """Return how far the owner's running means are from what they would be in a place."""
        layer = self.layers[place]
        params = self.run.params[owner]
        geometry = (owner, layer.inputs[0], layer.shape)
        if geometry not in self.cached_sums:
            self.cached_sums[geometry] = channel_sums(layer, params.arrays["kernel"])
        if place not in self.cached_input_means:
            self.cached_input_means[place] = channel_means(self.run.outputs[layer.input_indices[0]])
        sums = self.cached_sums[geometry]
        means = filter_means(layer, sums, self.cached_input_means[place])[:, 0]
        gaps = means + params.arrays.get("bias", 0) - params.arrays["mean"]
        live = live_filters(params)
        return shift_errors(gaps[live] / np.sqrt(params.arrays["variance"][live]))

    def _have_rising_numbers(self, first: int, second: int) -> bool:
        """Say whether the two keys differ only in their numbers, as block.1 and block.2 do."""
        first_pieces = natural(self.run.params[first].key)
        second_pieces = natural(self.run.params[second].key)
        same_words = first_pieces[::2] == second_pieces[::2]
        return same_words and first_pieces[1::2] < second_pieces[1::2]

    def _leads_to(self, earlier: int, later: int) -> bool:
        reached = {earlier}
        for layer in self.layers[earlier + 1 : later + 1]:
            if reached.intersection(layer.input_indices):
                reached.add(layer.index)
        return later in reached

    def _swaps(self, first: int, second: int) -> Iterator[Change]:
        """Yield the swap of the two layers, and then of ever longer branches that they begin."""
        pairs = [(first, second)]
        yield self.run.swap(pairs)
        while following := self._next_pair(pairs):
            pairs.append(following)
            yield self.run.swap(pairs)

    def _next_pair(self, pairs: list[tuple[int, int]]) -> tuple[int, int] | None:
        """Return the layers that continue both branches, if those are twins too."""
        readers = [self.run.net.readers[index] for index in pairs[-1]]
        if any(len(own) != 1 for own in readers):
            return None
        (first,), (second,) = readers
        taken = {index for pair in pairs for index in pair}
        if first is second or taken & {first.index, second.index}:
            return None
        if not first.arrays or first.arrays != second.arrays:
            return None
        return first.index, second.index
