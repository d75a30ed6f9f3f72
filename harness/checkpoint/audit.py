"""Use batch-norm statistics as a checksum of the wiring, and look for a wiring that fits better."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

import numpy as np

from harness.checkpoint.statistics import (
    SIGNIFICANT,
    Bench,
    Change,
    Fit,
    has_statistics,
    significance,
)
from harness.console import listed
from harness.files import shipped
from harness.formats.layer import IMAGE, Layer, Shape
from harness.formats.network import Network, smaller
from harness.formats.params import Params
from harness.images import STRETCH, find_images, fit, to_input

IMAGES = 5
PATIENCE = 6  # searches that may come to nothing
OTHER_INPUTS = 8  # the nearest layers that are tried in place of a route's or shortcut's input
OTHER_ORDERS = 23  # of a route's inputs: all, for up to four

# Misfits are in running standard deviations. These were set on the models in docs/audit.md.
SUSPECT = 0.15  # a misfit above this starts a search for something better
FITS = 0.35  # correct layers stay below this even on another kind of image
CURED = 0.6  # a better wiring leaves at most this share of the suspect's misfit
GLARING = 1.5 * FITS
OUTLIER = 5  # times the usual misfit of the other layers
# Other images move a layer's means, but leave their pattern across filters, unless they drown it
# in a much stronger one. A foreign layer has another pattern of about the same strength.
SAME_STRENGTH = 2.5  # a factor
UNRELATED = 0.3  # a correlation with the running means
PATTERN_FILTERS = 24  # fewer are unrelated by chance too often


class State(StrEnum):
    CONFIRMED = "confirmed"
    REPAIRED = "repaired"
    WRONG = "wrong"
    CANNOT_TELL = "cannot-tell"


@dataclass
class Audit:
    state: State
    message: str
    bench: Bench | None = None  # with the best wiring found; None if there are no statistics
    moved: dict[int, Params] = field(default_factory=dict)  # tensors that fit better elsewhere
    rewired: dict[int, tuple[int, ...]] = field(default_factory=dict)  # inputs that fit better
    miswired: int | None = None  # the layer that the message is about, if the state is wrong
    # Makes batches of other kinds of image, for a second opinion. They are ready for the bench.
    other_batches: Callable[[], Iterable[np.ndarray]] = tuple


def audit(
    net: Network,
    params: Mapping[int, Params],
    images: Sequence[Path] = (),
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Audit:
    """`prepare` turns RGB in 0..1 into what the first layer expects.

    The shipped photographs come first, since the user's images may be blank or all alike. Those
    count only where the statistics fit them better.
    """
    if sum(map(has_statistics, params.values())) < 2:
        return Audit(State.CANNOT_TELL, "batch-norm statistics are missing or untrained")
    net = smaller(net)

    def other_batches() -> Iterator[np.ndarray]:
        for paths in filter(None, (find_images([shipped("images/scenes")]), images)):
            yield prepare(_image_batch(paths, net.shape))

    def run(batch: np.ndarray) -> Audit:
        bench = Bench(net, params, prepare(batch))
        _search(bench)
        return replace(_verdict(bench, params), other_batches=other_batches)

    first = run(photograph_batch(net.shape))
    if first.state == State.CONFIRMED or not images or list(images) == find_images([]):
        return first
    return min(first, run(_image_batch(images, net.shape)), key=_mean_misfit)


@lru_cache(maxsize=1)
def photograph_batch(shape: Shape) -> np.ndarray:
    """The shipped photographs. Every caller gets the same array, so none may write to it."""
    return _image_batch(find_images([]), shape)


def _image_batch(paths: Sequence[Path], shape: Shape) -> np.ndarray:
    return np.vstack([to_input(fit(path, shape, STRETCH)[0]) for path in paths[:IMAGES]])


def _mean_misfit(result: Audit) -> float:
    misfits = judged(result.bench) if result.bench else {}
    return statistics.fmean(misfits.values()) if misfits else np.inf


def judged(bench: Bench) -> dict[int, float]:
    """The first batch norm describes the training images, and says nothing about wiring."""
    normalised = [index for index in sorted(bench.fits) if bench.params[index].normalised]
    return {index: bench.fits[index].misfit for index in normalised[1:]}


def _suspects(bench: Bench) -> dict[int, float]:
    """A head's offsets are weaker evidence than a batch norm's statistics."""
    found = {index: misfit for index, misfit in judged(bench).items() if misfit > SUSPECT}
    for index, head in bench.fits.items():
        if not bench.params[index].normalised and head.misfit > FITS:
            found[index] = head.misfit
    return found


def _search(bench: Bench) -> None:
    """Adopt every change that clearly fits better."""
    fruitless: set[int] = set()
    for _ in range(2 * len(bench.net.layers)):
        suspects = {i: misfit for i, misfit in _suspects(bench).items() if i not in fruitless}
        if not suspects or len(fruitless) == PATIENCE:
            return
        # Early layers first, since they spoil the next ones; but glaring misfits before slight.
        suspect = min(suspects, key=lambda index: (suspects[index] < FITS, index))
        if change := _best_change(bench, bench.net.layers[suspect]):
            bench.adopt(change)
        else:
            fruitless.add(suspect)


def _best_change(bench: Bench, suspect: Layer) -> Change | None:
    """Another input is the last resort: there are many to try, and one may fit by luck."""
    nearby = [suspect, *feeders(bench, suspect)]
    likely = [*_swaps(bench, nearby), *_reversals(bench, nearby)]
    if best := _best_of(bench, suspect, likely):
        return best
    # After short training every mean falls short, so any weaker input would fit better.
    misfits = judged(bench)
    if not misfits or statistics.median(misfits.values()) > SUSPECT:
        return None
    if bench.fits[suspect.index].misfit < FITS:  # chains of shortcuts are slow to try
        nearby = [layer for layer in nearby if layer.kind == "route"]
    return _best_of(bench, suspect, list(_other_inputs(bench, nearby)))


def _best_of(bench: Bench, suspect: Layer, changes: list[Change]) -> Change | None:
    before = bench.fits[suspect.index].misfit
    best = None
    largest_gain = (1 - CURED) * before
    for change in changes:
        fits = bench.attempt(change)
        if suspect.index not in fits or fits[suspect.index].misfit >= min(CURED * before, FITS):
            continue
        gain = sum(bench.fits[i].misfit - fits[i].misfit for i in fits.keys() & bench.fits.keys())
        if gain > largest_gain and _beyond_luck(bench, change, fits):
            best = change
            largest_gain = gain
    return best


def _beyond_luck(bench: Bench, change: Change, fits: dict[int, Fit]) -> bool:
    pairs = bench.paired(change, fits)
    errors = [(old.errors, new.errors) for _, old, new in pairs]
    if errors:  # small layers may only be convincing together
        errors.append(
            (np.hstack([old for old, _ in errors]), np.hstack([new for _, new in errors]))
        )
    return any(significance(old, new) > SIGNIFICANT for old, new in errors)


def feeders(bench: Bench, layer: Layer) -> list[Layer]:
    """The layers before this one, back to the nearest batch norms."""
    found = set()
    todo = list(bench.sources(layer))
    while todo:
        index = todo.pop()
        if index != IMAGE and index not in found:
            found.add(index)
            if index not in bench.fits:
                todo += bench.sources(bench.net.layers[index])
    return [bench.net.layers[index] for index in sorted(found)]


def _swaps(bench: Bench, nearby: list[Layer]) -> Iterator[Change]:
    # Among layers with keys, one without is a helper that we made up.
    keyed = [layer for layer in bench.net.weighted if bench.params[layer.index].keys]
    candidates = {layer.index: layer for layer in keyed or bench.net.weighted}
    for layer in nearby:
        if layer.index not in candidates:
            continue
        for other in candidates.values():
            if other is not layer and other.arrays == layer.arrays:
                yield bench.swap([(layer.index, other.index)])


def _reversals(bench: Bench, nearby: list[Layer]) -> Iterator[Change]:
    for layer in nearby:
        if layer.kind == "route" and len(layer.sources) > 1:
            yield Change(sources={layer.index: bench.sources(layer)[::-1]})


def _other_inputs(bench: Bench, nearby: list[Layer]) -> Iterator[Change]:
    layers = bench.net.layers
    for layer in nearby:
        if layer.kind not in ("route", "shortcut"):
            continue
        sources = bench.sources(layer)
        if layer.kind == "route":  # as in an SPP block
            orders = itertools.islice(itertools.permutations(sources), 1, OTHER_ORDERS + 1)
            yield from (Change(sources={layer.index: order}) for order in orders)
        first_named = 0 if layer.kind == "route" else 1  # a shortcut always adds the last layer
        for position in range(first_named, len(sources)):
            current = layers[sources[position]]
            alike = [x.index for x in layers[: layer.index] if x.shape == current.shape]
            alike = [index for index in alike if index not in sources]
            alike.sort(key=lambda index: abs(index - current.index))
            for other in alike[:OTHER_INPUTS]:
                changed = (*sources[:position], other, *sources[position + 1 :])
                yield Change(sources={layer.index: changed})


def _verdict(bench: Bench, params: Mapping[int, Params]) -> Audit:
    layers = bench.net.layers
    moved = {index: p for index, p in bench.params.items() if p is not params[index]}
    rewired = {i: found for i, found in sorted(bench.rewired.items()) if found != layers[i].sources}
    if rewired:
        # Neighbouring layers are alike, so the input that fits best need not be the right one.
        index = min(rewired)
        message = (
            "the batch-norm statistics after it fit clearly better with other inputs than layers "
            f"{listed(layers[index].sources)}, such as {listed(rewired[index])}"
        )
        return Audit(State.WRONG, message, bench, moved, rewired, index)
    misfits = judged(bench)
    if not misfits:
        return Audit(State.CANNOT_TELL, "too few batch norms can be measured", bench, moved)
    usual = statistics.median(misfits.values())
    for index, misfit in misfits.items():
        if misfit > max(OUTLIER * usual, GLARING) and _is_unrelated(bench.fits[index]):
            message = (
                f"its batch-norm statistics miss what it is fed by {misfit:.2f} deviations, where "
                f"other layers miss by {usual:.2f}, and show no trace of it. It, or the layer "
                "before it, is wired wrongly"
            )
            return Audit(State.WRONG, message, bench, moved, miswired=index)
    if bad := [index for index, misfit in misfits.items() if misfit > FITS]:
        message = (
            f"the statistics of layers {listed(bad)} do not fit these images: the weights may be "
            "barely trained, or trained on another kind of image (`check --images` takes yours)"
        )
        return Audit(State.CANNOT_TELL, message, bench, moved)
    message = f"all batch-norm statistics fit, within {max(misfits.values()):.2f} deviations"
    return Audit(State.REPAIRED if moved else State.CONFIRMED, message, bench, moved)


def _is_unrelated(fit: Fit) -> bool:
    """Whether the observed means are no guide to the running ones."""
    observed = fit.expected + fit.shift
    if len(observed) < PATTERN_FILTERS or not (observed.std() and fit.expected.std()):
        return False
    if not 1 / SAME_STRENGTH < observed.std() / fit.expected.std() < SAME_STRENGTH:
        return False
    return bool(np.corrcoef(observed, fit.expected)[0, 1] < UNRELATED)
