"""Look for an order of the tensors, or a wiring, that the batch-norm statistics match better.

The search takes one *suspect* at a time, which is a layer with a high misfit. It tries changes to
that layer and its feeders, and adopts one only if it clearly cures the suspect.
"""

import itertools
import statistics
from collections.abc import Iterable, Iterator

import numpy as np

from harness.checkpoint.misfit import MAX_CORRECT_MISFIT, SIGNIFICANT, significance
from harness.checkpoint.statistics import AuditRun, Change, Effect
from harness.formats.layer import Layer

# These two were set on the tuning models in docs/audit.md.
SUSPECT_MISFIT = 0.15  # many correct layers are above it too, so it only starts a search
CURED_SHARE = 0.6  # a better wiring leaves at most this share of the suspect's misfit

# These only bound the time of a search.
MAX_FRUITLESS_SUSPECTS = 6
MAX_ROUNDS_A_LAYER = 2
MAX_OTHER_INPUTS = 8  # the nearest layers that are tried in place of a route's or shortcut's input
MAX_OTHER_ORDERS = 23  # of a route's inputs; 4! − 1 is every other order of up to four


def improve_wiring(run: AuditRun) -> None:
    """Have the run adopt every change that the statistics match clearly better."""
    fruitless: set[int] = set()
    for _ in range(MAX_ROUNDS_A_LAYER * len(run.net.layers)):
        suspect = _next_suspect(run, fruitless)
        if not suspect or len(fruitless) == MAX_FRUITLESS_SUSPECTS:
            return
        if change := _best_change(run, suspect):
            run.adopt(change)
        else:
            fruitless.add(suspect.index)


def _next_suspect(run: AuditRun, fruitless: set[int]) -> Layer | None:
    """Return the first layer that misfits badly, or else the first that misfits slightly.

    Early layers come first, since a fault in one spoils the next.
    """
    norms = [index for index, misfit in run.wiring_misfits().items() if misfit > SUSPECT_MISFIT]
    # A head's centres are weaker evidence than a batch norm's statistics.
    heads = [index for index in run.residuals if not run.has_measured_norm(index)]
    heads = [index for index in heads if run.misfit(index) > MAX_CORRECT_MISFIT]
    suspects = {*norms, *heads} - fruitless
    if not suspects:
        return None
    bad = [index for index in suspects if run.misfit(index) >= MAX_CORRECT_MISFIT]
    return run.net.layers[min(bad or suspects)]


def _best_change(run: AuditRun, suspect: Layer) -> Change | None:
    """Return the swap or reversal that cures the suspect best, or else another input that does.

    Another input is the last resort, since there are many to try and one may match by luck.
    """
    nearby = [suspect, *run.feeders(suspect)]
    likely = [*_swaps(run, nearby), *_reversals(run, nearby)]
    if best := _best_of(run, suspect, likely):
        return best

    # After short training every mean falls short, so any weaker input would match better.
    misfits = run.wiring_misfits()
    if not misfits or statistics.median(misfits.values()) > SUSPECT_MISFIT:
        return None
    if run.misfit(suspect.index) < MAX_CORRECT_MISFIT:  # chains of shortcuts are slow to try
        nearby = [layer for layer in nearby if layer.kind == "route"]
    return _best_of(run, suspect, _rewirings(run, nearby))


def _best_of(run: AuditRun, suspect: Layer, changes: Iterable[Change]) -> Change | None:
    """Return the change that gains most in all layers, of those that cure the suspect."""
    before = run.misfit(suspect.index)
    cured_below = min(CURED_SHARE * before, MAX_CORRECT_MISFIT)
    gain_to_beat = (1 - CURED_SHARE) * before  # other layers must not lose what the suspect gains
    best = None
    for change in changes:
        after = run.misfit_with(change, suspect.index)
        if after is None or after >= cured_below:
            continue
        attempted = run.attempt(change)
        comparable = attempted.keys() & run.residuals.keys()
        gain = sum(run.misfit(index) - attempted[index].misfit for index in comparable)
        if gain > gain_to_beat and _is_significant(run.effects(change, attempted)):
            best = change
            gain_to_beat = gain
    return best


def _is_significant(effects: list[Effect]) -> bool:
    """Say whether one layer, or all of them together, improved by more than luck explains."""
    if not effects:
        return False
    if any(significance(effect.before, effect.after) > SIGNIFICANT for effect in effects):
        return True
    all_before = np.hstack([effect.before for effect in effects])
    all_after = np.hstack([effect.after for effect in effects])
    return significance(all_before, all_after) > SIGNIFICANT


def _swaps(run: AuditRun, nearby: list[Layer]) -> Iterator[Change]:
    """Yield each swap of a nearby layer's tensors with another layer's of the same shapes."""
    # Where some layers have keys, one without is a helper layer that `export` added.
    keyed = [layer for layer in run.net.weighted if run.params[layer.index].keys]
    candidates = {layer.index: layer for layer in keyed or run.net.weighted}
    for layer in nearby:
        if layer.index not in candidates:
            continue
        for other in candidates.values():
            if other is not layer and other.arrays == layer.arrays:
                yield run.swap([(layer.index, other.index)])


def _reversals(run: AuditRun, nearby: list[Layer]) -> Iterator[Change]:
    for layer in nearby:
        if layer.kind == "route" and len(layer.input_indices) > 1:
            yield Change(inputs={layer.index: run.inputs_of(layer)[::-1]})


def _rewirings(run: AuditRun, nearby: list[Layer]) -> Iterator[Change]:
    for layer in nearby:
        for inputs in _other_inputs(run, layer):
            yield Change(inputs={layer.index: inputs})


def _other_inputs(run: AuditRun, layer: Layer) -> Iterator[tuple[int, ...]]:
    """Yield a route's inputs in other orders, and a route's or shortcut's with one replaced."""
    if layer.kind not in ("route", "shortcut"):
        return
    inputs = run.inputs_of(layer)
    if layer.kind == "route":  # code bases join the pools of an SPP block in several orders
        yield from itertools.islice(itertools.permutations(inputs), 1, MAX_OTHER_ORDERS + 1)
    first_named = 0 if layer.kind == "route" else 1  # a shortcut always adds the layer before it
    for position in range(first_named, len(inputs)):
        for other in _substitutes(run, layer, run.net.layers[inputs[position]]):
            yield (*inputs[:position], other, *inputs[position + 1 :])


def _substitutes(run: AuditRun, reader: Layer, current: Layer) -> list[int]:
    """Return the layers nearest to one of the reader's inputs that it could read instead."""
    earlier = run.net.layers[: reader.index]
    same_shape = [layer.index for layer in earlier if layer.shape == current.shape]
    unread = [index for index in same_shape if index not in run.inputs_of(reader)]
    unread.sort(key=lambda index: abs(index - current.index))
    return unread[:MAX_OTHER_INPUTS]
