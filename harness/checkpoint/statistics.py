"""How well each batch norm's running statistics fit what its layer outputs on real images.

Every batch norm normalises by the statistics that it observes. So neither unfamiliar images nor a
wrong layer throw off the layers further on, and a misfit stays where its cause is.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import Params
from harness.reference.activations import ACTIVATE
from harness.reference.module import Block

# So that a few wild filters cannot decide a layer's misfit.
MAX_SHIFT = 3.0  # running standard deviations
MAX_SPREAD = 2.0  # natural logarithm of a ratio of deviations
SIGNIFICANT = 3.0  # standard errors
MIN_SAMPLES = 16  # values of a filter, over all images; fewer give no usable variance
HARD_SWISH = "hard-swish"  # darknet lacks it, but a model may have been trained with it
_ACTIVATE = ACTIVATE | {HARD_SWISH: F.hardswish}


@dataclass(frozen=True)
class Fit:
    """How each live filter's output departs from its running statistics."""

    shift: np.ndarray  # of the mean, in running standard deviations
    spread: np.ndarray  # the logarithm of the observed deviation over the running one
    expected: np.ndarray  # the running mean, in running standard deviations

    @property
    def errors(self) -> np.ndarray:
        """One for each filter. Other images widen or narrow them all alike, which is no error."""
        scatter = self.spread - np.median(self.spread)
        return np.abs(self.shift).clip(max=MAX_SHIFT) + np.abs(scatter).clip(max=MAX_SPREAD) / 2

    @property
    def misfit(self) -> float:
        return float(self.errors.mean())


@dataclass(frozen=True)
class Change:
    """Other tensors, inputs or outputs for some layers."""

    params: dict[int, Params] = field(default_factory=dict)
    sources: dict[int, tuple[int, ...]] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)  # can be attempted, but not adopted

    @property
    def layers(self) -> list[int]:
        return [*self.params, *self.sources, *self.outputs]


def significance(worse: np.ndarray, better: np.ndarray) -> float:
    """Student's t for two errors of each filter. Among few filters, luck can look like a fit."""
    gaps = worse - better
    if len(gaps) < 2:
        return 0.0
    return float(gaps.mean() / (gaps.std(ddof=1) + 1e-12) * np.sqrt(len(gaps)))


def has_statistics(params: Params) -> bool:
    """A batch norm that has never run, or that only stands in for a bias, has means of 0."""
    return params.normalised and bool(params.arrays["mean"].any())


def live_filters(params: Params) -> np.ndarray:
    """A dead filter's statistics are rounding errors."""
    variance = params.arrays["variance"]
    return variance > max(1e-4 * float(np.median(variance)), 1e-7)


class Bench:
    """Keeps every output, so that a change can be tried on only the layers near it."""

    def __init__(self, net: Network, params: Mapping[int, Params], images: np.ndarray) -> None:
        self.net = net
        self.params = dict(params)
        self.rewired: dict[int, tuple[int, ...]] = {}
        self.fits: dict[int, Fit] = {}
        pixels = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
        self.outputs = {IMAGE: pixels}
        self._run_from(0)

    def sources(self, layer: Layer) -> tuple[int, ...]:
        return self.rewired.get(layer.index, layer.sources)

    def swap(self, pairs: Iterable[tuple[int, int]]) -> Change:
        """The change in which each pair of layers trades its tensors."""
        params: dict[int, Params] = {}
        for a, b in pairs:
            params |= {a: self.params[b], b: self.params[a]}
        return Change(params)

    def attempt(self, change: Change) -> dict[int, Fit]:
        """The fits that the change would alter."""
        return self._run(self._near(change.layers), change)[1]

    def paired(self, change: Change, fits: dict[int, Fit]) -> list[tuple[Params, Fit, Fit]]:
        """The same tensors' fit before and after an attempt, wherever the change put them."""
        before = {id(self.params[index]): fit for index, fit in self.fits.items()}
        params = self.params | change.params
        known = [index for index in fits if id(params[index]) in before]
        return [(params[index], before[id(params[index])], fits[index]) for index in known]

    def rerun(self, others: Iterable[Layer] = (), images: np.ndarray | None = None) -> "Bench":
        """A whole new run. `others` take the place of the layers with their indices."""
        layers = [replace(layer) for layer in self.net.layers]
        for other in others:
            layers[other.index] = replace(other)
        for index, sources in self.rewired.items():
            layers[index].sources = sources
        if images is None:
            images = self.outputs[IMAGE].numpy()
        return Bench(replace(self.net, layers=layers), self.params, images)

    def output_of(self, layer: Layer, given: Mapping[int, Tensor]) -> Tensor:
        """What a layer gives, or another in its place, if the earlier ones give these outputs."""
        inputs = {index: given[index] for index in self.sources(layer)}
        return self._run([layer], Change(outputs=inputs))[0][layer.index]

    def adopt(self, change: Change) -> None:
        self.params |= change.params
        self.rewired |= change.sources
        self._run_from(min(change.layers))

    def _run_from(self, start: int) -> None:
        last = self.net.weighted[-1].index
        outputs, fits = self._run(self.net.layers[start : last + 1], Change())
        self.outputs |= outputs
        self.fits = {index: fit for index, fit in self.fits.items() if index < start} | fits

    def _near(self, changed: list[int]) -> list[Layer]:
        """The changed layers, and those after them up to the next batch norms."""
        passing = set(changed)  # the layers that pass the change on
        found = []
        for layer in self.net.layers[min(changed) : max(self.outputs) + 1]:
            if layer.index in changed or passing.intersection(self.sources(layer)):
                found.append(layer)
                if layer.index not in self.fits:
                    passing.add(layer.index)
        return found

    @torch.no_grad()
    def _run(
        self, layers: Iterable[Layer], change: Change
    ) -> tuple[dict[int, Tensor], dict[int, Fit]]:
        all_params = self.params | change.params
        outputs = dict(change.outputs)
        fits: dict[int, Fit] = {}
        for layer in layers:
            if layer.index in change.outputs:
                continue
            sources = change.sources.get(layer.index, self.sources(layer))
            inputs = [outputs[i] if i in outputs else self.outputs[i] for i in sources]
            params = all_params.get(layer.options.get("owner", layer.index))
            block = Block(layer, params).eval()
            y = block.linear(*inputs)
            fit = None
            if params and has_statistics(params) and y[:, 0].numel() >= MIN_SAMPLES:
                y, fit = _normalise(y, params)
            elif block.bn:
                y = block.bn(y)
            elif params and (head := self._head_after(layer)):
                fit = _head_fit(y, head)
            if fit and layer.arrays:  # shared tensors hold their owner's statistics
                fits[layer.index] = fit
            outputs[layer.index] = activated(layer, y)
        return outputs, fits

    def _head_after(self, layer: Layer) -> Layer | None:
        return next((x for x in self.net.readers[layer.index] if x.kind == "yolo"), None)


def activated(layer: Layer, y: Tensor) -> Tensor:
    return _ACTIVATE[layer.options.get("activation", "linear")](y)


def _head_fit(y: Tensor, head: Layer) -> Fit:
    """A head has no statistics, but a trained one centres its boxes' offsets on 0."""
    offsets = y.unflatten(1, (len(head["mask"]), -1))[:, :, :2].mean((0, 3, 4)).flatten().numpy()
    return Fit(_bounded(offsets), np.zeros_like(offsets), np.zeros_like(offsets))


def _normalise(y: Tensor, params: Params) -> tuple[Tensor, Fit | None]:
    """Normalise by the observed statistics, and compare them with the running ones."""
    arrays = params.arrays
    running = arrays["variance"].clip(min=1e-30)
    # In a filter that is dying, epsilon outweighs the variance and damps the output.
    gain = torch.from_numpy(arrays["gamma"] * np.sqrt(running / (running + params.eps)))
    beta = torch.from_numpy(arrays["beta"])
    mean = torch.zeros_like(gain)
    variance = torch.ones_like(gain)
    y = torch.batch_norm(y, gain, beta, mean, variance, True, 1.0, 1e-20, False)
    live = live_filters(params)
    if not live.any():
        return y, None
    deviation = np.sqrt(running[live], dtype=np.float64)
    expected = arrays["mean"][live] / deviation
    shift = mean.numpy()[live] / deviation - expected
    spread = np.log((variance.numpy()[live] + 1e-20) / deviation**2) / 2
    return y, Fit(_bounded(shift), _bounded(spread), expected)


def _bounded(values: np.ndarray) -> np.ndarray:
    """An overflow is as bad a fit as there is."""
    worst = 1e3
    return np.nan_to_num(values, nan=worst).clip(-worst, worst)


def channel_sums(layer: Layer, kernel: np.ndarray) -> np.ndarray:
    """What each input channel's mean adds to each filter's, as filters × channels of a group.

    A tap counts as often as it falls inside the input, and not on the padding.
    """
    shares = []
    for axis, stride in ((1, layer["stride_y"]), (2, layer["stride_x"])):
        taps = (np.arange(layer["size"]) - layer["padding"]) * layer["dilation"]
        positions = taps[:, None] + stride * np.arange(layer.shape[axis])
        inside = (positions >= 0) & (positions < layer.inputs[0][axis])
        shares.append(inside.mean(1, dtype=np.float32))
    weights = np.outer(*shares).ravel()
    return (kernel.reshape(-1, len(weights)) @ weights).reshape(kernel.shape[:2])


def filter_means(layer: Layer, sums: np.ndarray, channel_means: np.ndarray) -> np.ndarray:
    """A convolution's mean output without its bias. `channel_means` is channels × any columns."""
    groups = layer["groups"]
    by_group = sums.reshape(groups, -1, sums.shape[1])
    means: np.ndarray = by_group @ channel_means.reshape(groups, sums.shape[1], -1)
    return means.reshape(len(sums), -1)
