"""Look for a rival cfg that the batch-norm statistics fit clearly better than the stated one.

A run of the whole network for each rival would be slow. So each is first tried in a few layers,
on the next batch norm's means alone, and only those that gain there get a whole run.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from harness.causes import Cause
from harness.checkpoint.audit import FITS, feeders, judged
from harness.checkpoint.rivals import Rival, rivals_of
from harness.checkpoint.statistics import (
    MAX_SHIFT,
    SIGNIFICANT,
    Bench,
    activated,
    channel_sums,
    filter_means,
    live_filters,
    significance,
)
from harness.formats.layer import Layer
from harness.reference.module import Block

SPREAD_PROBES = 4  # layers of each rival, from the first to the last
WORST_PROBES = 3  # batch norms, whose feeders are probed too
FEEDERS = 4  # of each, the nearest
MOST_RUNS = 6
# A rival's misfit as a share of the cfg's. These were set on the models in docs/audit.md.
PROMISING = 0.9  # over all probes
BETTER = 0.75  # enough over many batch norms
FAR_BETTER = 0.5  # enough over a few
TIE = 0.9  # of one rival's gain over another's, above which they may be tied
MANY = 8  # batch norms
# Of a map. A smaller one is mostly padding, so a model that was trained on larger images misfits.
LEAST_SIDE = 7
# In running standard deviations, for each batch norm.
LEAST_GAIN = 0.02
LEAST_LONE_GAIN = 0.1
FAMILIAR = 0.2  # the usual misfit, above which the images are too unlike the training set


@dataclass(frozen=True)
class Finding:
    rival: Rival
    layers: list[Layer]
    witnesses: set[int]  # the batch norms that follow those layers
    before: float  # their mean misfit with the cfg's layers
    after: float
    ties: tuple[Rival, ...] = ()  # other values that fit about as well

    @property
    def gain(self) -> float:
        return len(self.witnesses) * (self.before - self.after)


def better_rival(bench: Bench, other_batches: Callable[[], Iterable[np.ndarray]]) -> Finding | None:
    """`other_batches` are a second opinion: a wrong cfg misfits on every kind of image."""
    groups = _groups(bench)
    promising = _promising(bench, groups)
    tried = (_try(bench, rival, layers) for rival, layers in groups.items() if rival in promising)
    findings = [finding for finding in tried if finding]
    if not findings:
        return None
    finding = _likeliest(bench, findings)
    is_refuted = any(_refutes(batch, bench, finding) for batch in other_batches())
    return None if is_refuted else finding


def _refutes(batch: np.ndarray, bench: Bench, finding: Finding) -> bool:
    """Whether the cfg fits these images about as well as the rival fits any."""
    stated = _mean_misfit(bench.rerun(images=batch), finding.witnesses)
    if finding.after < BETTER * stated:
        return False
    other = bench.rerun(map(finding.rival.in_place_of, finding.layers), batch)
    return _mean_misfit(other, finding.witnesses) > BETTER * stated


def _groups(bench: Bench) -> dict[Rival, list[Layer]]:
    groups: dict[Rival, list[Layer]] = {}
    for layer in bench.net.layers[: max(bench.outputs) + 1]:
        # The last layers may share a wrong activation with the rest, but many are rightly linear.
        if layer.options.get("activation") == "linear" and not _path(bench, layer):
            continue
        for rival in rivals_of(layer):
            groups.setdefault(rival, []).append(layer)
    return groups


def _likeliest(bench: Bench, findings: list[Finding]) -> Finding:
    """Of those that fit about as well as the best, one that the cfg has elsewhere."""
    best = max(findings, key=lambda finding: finding.gain)
    tied = [
        finding
        for finding in findings
        if finding.rival.key == best.rival.key and finding.rival.stated == best.rival.stated
        if finding.gain >= TIE * best.gain and BETTER * finding.after <= best.after
    ]
    used = Counter(layer.options.get(best.rival.key) for layer in bench.net.layers)
    chosen = max(tied, key=lambda finding: used[finding.rival.value])
    return replace(chosen, ties=tuple(other.rival for other in tied if other is not chosen))


def _mean_misfit(bench: Bench, witnesses: set[int]) -> float:
    return statistics.fmean(bench.fits[index].misfit for index in witnesses)


def _path(bench: Bench, layer: Layer) -> list[Layer]:
    """The layers after this one, up to the first batch norm that hears it. Empty if none does."""
    path = []
    reached = {layer.index}
    for later in bench.net.layers[layer.index + 1 : max(bench.outputs) + 1]:
        if not reached.intersection(bench.sources(later)):
            continue
        if later.index not in bench.fits:
            path.append(later)
            reached.add(later.index)
        elif bench.params[later.index].normalised:
            return [*path, later]
    return []


def _probes(bench: Bench, groups: dict[Rival, list[Layer]]) -> dict[int, list[Rival]]:
    """Which rivals to try in which layers."""
    misfits = judged(bench)
    suspects: set[int] = set()
    for index in sorted(misfits, key=lambda index: -misfits[index])[:WORST_PROBES]:
        nearest = feeders(bench, bench.net.layers[index])[-FEEDERS:]
        suspects.update(layer.index for layer in nearest)
    probes: dict[int, list[Rival]] = {}
    for rival, layers in groups.items():
        spread = (np.arange(SPREAD_PROBES) + 0.5) / SPREAD_PROBES * len(layers)
        chosen = {layers[int(position)].index for position in spread}
        for index in chosen | (suspects & {layer.index for layer in layers}):
            probes.setdefault(index, []).append(rival)
    return probes


def _promising(bench: Bench, groups: dict[Rival, list[Layer]]) -> list[Rival]:
    gaps: dict[Rival, list[tuple[float, float]]] = {}
    for index, rivals in _probes(bench, groups).items():
        for rival, before, after in _probe(bench, bench.net.layers[index], rivals):
            gaps.setdefault(rival, []).append((before, after))
    gains = {}
    for rival, pairs in gaps.items():
        before, after = np.mean(pairs, axis=0)
        in_all = after < PROMISING * before
        in_one = any(new < min(BETTER * old, old - LEAST_LONE_GAIN / 2) for old, new in pairs)
        if in_all or in_one:
            gains[rival] = sum(max(old - new, 0) for old, new in pairs)
    return sorted(gains, key=lambda rival: -gains[rival])[:MOST_RUNS]


def _probe(bench: Bench, layer: Layer, rivals: list[Rival]) -> Iterator[tuple[Rival, float, float]]:
    """How far the next batch norm's means are off: with the cfg's layer, and with each rival.

    One image is enough to estimate by how much a rival moves them.
    """
    path = _path(bench, layer)
    if not path:
        return
    *between, witness = path
    shifts = bench.fits[witness.index].shift
    if _gap(shifts) < LEAST_GAIN:
        return
    one_image = {index: output[:1] for index, output in bench.outputs.items()}
    read_means = _mean_reader(bench, witness)

    def means_after(output: Tensor) -> np.ndarray:
        outputs = one_image | {layer.index: output}
        for later in between:
            outputs[later.index] = bench.output_of(later, outputs)
        return read_means(outputs[bench.sources(witness)[0]])

    unactivated = replace(layer, options=layer.options | {"activation": "linear"})
    linear = bench.output_of(unactivated, one_image)
    stated = means_after(activated(layer, linear))
    for rival in rivals:
        other = rival.in_place_of(layer)
        keeps_linear = rival.cause == Cause.ACTIVATION
        output = activated(other, linear) if keeps_linear else bench.output_of(other, one_image)
        yield rival, _gap(shifts), _gap(shifts + means_after(output) - stated)


def _gap(shifts: np.ndarray) -> float:
    return float(np.abs(shifts).clip(max=MAX_SHIFT).mean())


def _mean_reader(bench: Bench, witness: Layer) -> Callable[[Tensor], np.ndarray]:
    """From a layer's input to what its batch norm's means would be, in the units of `Fit.shift`."""
    params = bench.params[witness.index]
    live = live_filters(params)
    deviations = np.sqrt(params.arrays["variance"][live])
    is_convolution = witness.kind == "convolutional"
    sums = channel_sums(witness, params.arrays["kernel"]) if is_convolution else None

    @torch.no_grad()
    def read(x: Tensor) -> np.ndarray:
        if sums is None:
            means = Block(witness, params).linear(x).mean((0, 2, 3)).numpy()
        else:  # far quicker than the convolution itself
            means = filter_means(witness, sums, x.mean((0, 2, 3)).numpy())[:, 0]
        scaled: np.ndarray = means[live] / deviations
        return scaled

    return read


def _try(bench: Bench, rival: Rival, layers: list[Layer]) -> Finding | None:
    """In all its layers, or else in the stretch of them where it gains, such as a backbone."""
    witnesses = {x.index: path[-1].index for x in layers if (path := _path(bench, x))}
    other = bench.rerun(map(rival.in_place_of, layers))
    gains = [
        _gain(bench, other, witnesses[layer.index]) if layer.index in witnesses else 0.0
        for layer in layers
    ]
    stretch = _best_stretch(gains)
    loss_outside = sum(gains[stretch]) - sum(gains)
    if loss_outside > max(LEAST_LONE_GAIN, (1 - TIE) * sum(gains[stretch])):
        layers = layers[stretch]
        other = bench.rerun(map(rival.in_place_of, layers))
    heard = {witnesses[layer.index] for layer in layers if layer.index in witnesses}
    if not heard or statistics.median(judged(other).values()) > FAMILIAR:
        return None
    finding = Finding(rival, layers, heard, _mean_misfit(bench, heard), _mean_misfit(other, heard))
    if _pattern_misfit(other, heard) >= _pattern_misfit(bench, heard):
        return None
    errors = (np.hstack([run.fits[index].errors for index in heard]) for run in (bench, other))
    sides = [max(bench.net.layers[index].shape[1:]) for index in heard]
    if len(heard) < MANY and 1 < max(sides) < LEAST_SIDE:
        return None
    return finding if _is_clear(finding) and significance(*errors) > SIGNIFICANT else None


def _pattern_misfit(bench: Bench, witnesses: set[int]) -> float:
    """Of the means, but for one factor in each layer.

    After short training all running means fall short, so any weaker activation would fit better.
    """
    total = 0.0
    for index in witnesses:
        fit = bench.fits[index]
        observed = fit.expected + fit.shift
        factor = (observed @ fit.expected) / (observed @ observed + 1e-20)
        total += _gap(factor * observed - fit.expected)
    return total


def _gain(bench: Bench, other: Bench, index: int) -> float:
    return bench.fits[index].misfit - other.fits[index].misfit


def _best_stretch(gains: list[float]) -> slice:
    """The neighbours with the largest sum."""
    totals = np.cumsum([0.0, *gains])
    end = int(np.argmax(totals - np.minimum.accumulate(totals)))
    start = end - int(np.argmin(totals[end::-1]))
    return slice(start, end)


def _is_clear(finding: Finding) -> bool:
    gain = finding.before - finding.after
    if finding.after < min(FAR_BETTER * finding.before, FITS) and gain > LEAST_LONE_GAIN:
        return True
    is_better = finding.after < min(BETTER * finding.before, FAMILIAR) and gain > LEAST_GAIN
    return is_better and len(finding.witnesses) >= MANY
