"""The audit: use the batch norms' running statistics as a checksum of the order and the wiring."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

import numpy as np

from harness.checkpoint.misfit import MAX_CORRECT_MISFIT, Residuals
from harness.checkpoint.statistics import AuditRun, has_statistics
from harness.checkpoint.wiring_search import improve_wiring
from harness.console import listed
from harness.files import shipped
from harness.formats.layer import Shape
from harness.formats.network import Network, at_small_size
from harness.formats.params import Params
from harness.images import STRETCH, find_images, fit, to_input

BATCH_SIZE = 5  # the number of shipped photographs
MIN_NORMS = 2  # the first says nothing about the wiring

# A layer is wrong, even if no better wiring is found, when it passes all of the limits below. They
# were set on the tuning models in docs/audit.md.
GLARING_MISFIT = 1.5 * MAX_CORRECT_MISFIT
OUTLIER_FACTOR = 5  # times the median misfit of all layers
# Other images move a layer's means, but leave their pattern across filters, unless they drown it
# in a much stronger one. A foreign layer has another pattern of about the same strength.
MAX_STRENGTH_FACTOR = 2.5  # between the deviations of the two patterns
MAX_UNRELATED_CORRELATION = 0.3
MIN_PATTERN_FILTERS = 24  # fewer are unrelated by chance too often


class State(StrEnum):
    CONFIRMED = "confirmed"
    REPAIRED = "repaired"
    WRONG = "wrong"
    CANNOT_TELL = "cannot-tell"


@dataclass
class Audit:
    """What the audit found. Layers are given by their indices."""

    state: State
    message: str
    run: AuditRun | None = None  # the one with the best wiring found; None without statistics
    moved: dict[int, Params] = field(default_factory=dict)  # better tensors for these layers
    rewired: dict[int, tuple[int, ...]] = field(default_factory=dict)  # better inputs for these
    miswired: int | None = None  # the layer that the message is about, if the state is wrong
    # Makes batches of other kinds of image for a second opinion, scaled for the first layer.
    other_batches: Callable[[], Iterable[np.ndarray]] = tuple


def audit(
    net: Network,
    params: Mapping[int, Params],
    images: Sequence[Path] = (),
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Audit:
    """Judge whether the tensors were trained in these layers, and with this wiring.

    The shipped photographs come first, since the user's `images` may be blank or all alike. Those
    count only where the statistics match them better. `prepare` turns RGB in 0..1 into what the
    first layer expects.
    """
    if sum(map(has_statistics, params.values())) < MIN_NORMS:
        return Audit(State.CANNOT_TELL, "batch-norm statistics are missing or untrained")
    net = at_small_size(net)

    def other_batches() -> Iterator[np.ndarray]:
        drawn_scenes = find_images([shipped("images/scenes")])
        yield prepare(image_batch(drawn_scenes, net.shape))
        if images:
            yield prepare(image_batch(images, net.shape))

    def audit_on(batch: np.ndarray) -> Audit:
        run = AuditRun(net, params, prepare(batch))
        improve_wiring(run)
        return replace(_verdict(run, params), other_batches=other_batches)

    on_photographs = audit_on(photograph_batch(net.shape))
    if on_photographs.state == State.CONFIRMED or not images or list(images) == find_images([]):
        return on_photographs
    on_own_images = audit_on(image_batch(images, net.shape))
    return min(on_photographs, on_own_images, key=_mean_misfit)


@lru_cache(maxsize=1)
def photograph_batch(shape: Shape) -> np.ndarray:
    """Return the shipped photographs. Every caller gets the same array, so none may write to it."""
    return image_batch(find_images([]), shape)


def image_batch(paths: Sequence[Path], shape: Shape) -> np.ndarray:
    return np.vstack([to_input(fit(path, shape, STRETCH)[0]) for path in paths[:BATCH_SIZE]])


def _mean_misfit(result: Audit) -> float:
    misfits = result.run.wiring_misfits() if result.run else {}
    return statistics.fmean(misfits.values()) if misfits else np.inf


def _verdict(run: AuditRun, given_params: Mapping[int, Params]) -> Audit:
    """Turn a run that has been through the search into a result."""
    moved = {index: own for index, own in run.params.items() if own is not given_params[index]}
    if wrong := _better_inputs(run) or _foreign_layer(run):
        return replace(wrong, moved=moved)

    misfits = run.wiring_misfits()
    if not misfits:
        return Audit(State.CANNOT_TELL, "too few batch norms can be measured", run, moved)
    if bad := [index for index, misfit in misfits.items() if misfit > MAX_CORRECT_MISFIT]:
        message = (
            f"the statistics of layers {listed(bad)} do not fit these images: the weights may be "
            "barely trained, or trained on another kind of image (`check --images` takes yours)"
        )
        return Audit(State.CANNOT_TELL, message, run, moved)
    message = f"all batch-norm statistics fit, within {max(misfits.values()):.2f} deviations"
    return Audit(State.REPAIRED if moved else State.CONFIRMED, message, run, moved)


def _better_inputs(run: AuditRun) -> Audit | None:
    """Return the result for a network in which the search rewired a route or a shortcut."""
    layers = run.net.layers
    rewired = {
        index: inputs
        for index, inputs in sorted(run.rewired.items())
        if inputs != layers[index].input_indices
    }
    if not rewired:
        return None
    first = min(rewired)
    # "Such as": neighbouring layers are alike, so the best input need not be the right one.
    message = (
        "the batch-norm statistics after it fit clearly better with other inputs than layers "
        f"{listed(layers[first].input_indices)}, such as {listed(rewired[first])}"
    )
    return Audit(State.WRONG, message, run, rewired=rewired, miswired=first)


def _foreign_layer(run: AuditRun) -> Audit | None:
    """Return the result for a network with a layer whose statistics show no trace of its input."""
    misfits = run.wiring_misfits()
    if not misfits:
        return None
    usual = statistics.median(misfits.values())
    limit = max(OUTLIER_FACTOR * usual, GLARING_MISFIT)
    for index, misfit in misfits.items():
        if misfit > limit and _has_unrelated_means(run.residuals[index]):
            message = (
                f"its batch-norm statistics miss what it is fed by {misfit:.2f} deviations, where "
                f"other layers miss by {usual:.2f}, and show no trace of it. It, or the layer "
                "before it, is wired wrongly"
            )
            return Audit(State.WRONG, message, run, miswired=index)
    return None


def _has_unrelated_means(residuals: Residuals) -> bool:
    """Say whether the observed means are no guide to the running ones, though as strong."""
    observed = residuals.observed_means
    running = residuals.running_means
    if len(observed) < MIN_PATTERN_FILTERS or not (observed.std() and running.std()):
        return False
    strength = observed.std() / running.std()
    if not 1 / MAX_STRENGTH_FACTOR < strength < MAX_STRENGTH_FACTOR:
        return False
    return bool(np.corrcoef(observed, running)[0, 1] < MAX_UNRELATED_CORRELATION)
