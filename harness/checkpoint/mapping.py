"""Which of a checkpoint's units belongs to which layer, without knowing any model's names."""

import json
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from harness.checkpoint import units
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.units import Signature, Unit, describe, main_shape, numbers
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.formats.editing import has_scaling_layer, is_helper, title
from harness.formats.layer import Layer
from harness.formats.network import Network

_SCALING_ADVICE = "Pass the --mean and --std that this cfg was written with, or --model."


class Method(StrEnum):
    """What placed the units, as the notes say it."""

    FILE = "the mapping file"
    COMMENTS = "the cfg's comments"
    INDICES = "the layer indices in its keys"
    ORDER = "order and shape"


@dataclass
class Mapping:
    units: dict[int, Unit]
    method: Method
    movable: list[int]  # the layers whose unit rests on order alone


def map_checkpoint(
    checkpoint: Checkpoint,
    net: Network,
    file: StrPath | None = None,
    first: int = 0,
    added: Container[int] = (),
) -> Mapping:
    """The checkpoint holds the layers from `first` on.

    If it is of the model that the cfg was exported from, it lacks those in `added`.
    """
    pins, ignore = read_mapping(file, net) if file else ({}, [])
    parts = units.find_parts(checkpoint, ignore)
    fused = not any(part.normalised for part in parts)
    layers = [layer for layer in net.weighted if layer.index >= first]
    if added and len(units.pair(parts)) < len(layers):
        layers = [layer for layer in layers if layer.index not in added]
    fitter = _Fitter(checkpoint, net, layers, fused)
    if not pins:
        if by_comment := _by_comments(parts, fitter):
            return Mapping(fitter.checked(by_comment), Method.COMMENTS, [])
        if by_index := _by_index(parts, net, first):
            return Mapping(fitter.checked(by_index), Method.INDICES, [])
    pinned, rest = _pinned(parts, pins, str(file))
    by_order = fitter.by_order(rest, [layer for layer in layers if layer.index not in pinned])
    method = Method.FILE if pins else Method.ORDER
    return Mapping(fitter.checked(by_order | pinned), method, list(by_order))


def read_mapping(path: StrPath, net: Network) -> tuple[dict[int, list[str]], list[str]]:
    """The modules that the file gives each layer, and the patterns of keys to ignore."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if repeated := [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]:
            raise ValueError(f"{repeated[0]!r} is there twice")
        return dict(pairs)

    example = 'Write JSON such as {"0": "stem.conv", "1": ["conv1", "bn1"], "ignore": ["aux.*"]}.'
    try:
        data = existing(path, "a mapping file", 4 << 20).read_bytes()
        entries = json.loads(data, object_pairs_hook=unique)
        entries = {k.strip(): [v] if isinstance(v, str) else list(v) for k, v in entries.items()}
        entries = {k: [name.strip() for name in names] for k, names in entries.items()}
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise BadInput(f"{path}: not a mapping ({error}). {example}") from None
    ignore, indices = entries.pop("ignore", []), {str(layer.index) for layer in net.weighted}
    if unknown := [key for key, names in entries.items() if key not in indices or not names]:
        raise BadInput(
            f"{path}: {unknown[0]!r} maps no layer with weights in {net.file}. {example}"
        )
    return {int(key): names for key, names in entries.items()}, ignore


def _pinned(
    parts: list[Unit], pins: dict[int, list[str]], file: str
) -> tuple[dict[int, Unit], list[Unit]]:
    """The units that the user placed, and the others."""

    def take(pool: list[Unit], name: str) -> Unit:
        stem = name.removeprefix("module.").removesuffix(".weight")
        exact = [unit for unit in pool if unit.name == stem or name in unit.keys.values()]
        found = exact or [unit for unit in pool if unit.name.startswith(f"{stem}.")]
        if len(found) != 1:
            raise BadInput(
                f"{file}: expected {name!r} to name one unused module of the checkpoint, found "
                f"{len(found)}. `inspect` lists the keys."
            )
        pool.remove(found[0])
        return found[0]

    pinned = {
        index: take(parts, names[0]).joined(take(parts, names[1]))
        for index, names in pins.items()
        if len(names) > 1
    }
    rest = units.pair(parts)
    return pinned | {i: take(rest, names[0]) for i, names in pins.items() if i not in pinned}, rest


def _by_comments(parts: list[Unit], fitter: "_Fitter") -> dict[int, Unit] | None:
    """`export` writes each layer's module above it. One that does not fit voids them all."""
    titles = {layer.index: title(fitter.net, layer) for layer in fitter.layers}
    helpers = [layer for layer in fitter.layers if is_helper(titles[layer.index])]
    named = [layer for layer in fitter.layers if not is_helper(titles[layer.index])]
    paired = units.pair(parts)
    unused = {unit.name: unit for unit in paired}
    wrapper = _trainer_prefix(list(titles.values()), list(unused))
    titles = {index: name.removeprefix(wrapper) for index, name in titles.items()}
    prefix = _trainer_prefix(list(unused), list(titles.values()))
    found = {}
    for layer in named:
        unit = unused.pop(prefix + titles[layer.index], None) if titles[layer.index] else None
        if not unit or not fitter.fits(layer, unit):
            return None
        found[layer.index] = unit
    if found and helpers:
        scales = helpers[0].index == 0 and has_scaling_layer(fitter.net)
        advice = _SCALING_ADVICE if scales else "Pass --model."
        raise BadInput(
            f"{helpers[0].place()}: this layer was added for '{titles[helpers[0].index]}', and "
            f"{fitter.checkpoint.path} holds no tensors for it. {advice}"
        )
    if found and unused:
        raise fitter.no_place(list(unused.values()))
    return found


def _trainer_prefix(names: list[str], titles: list[str]) -> str:
    """A trainer or a wrapper may hold the model as one of its own attributes."""
    prefixes = sorted({"", *(name.partition(".")[0] + "." for name in names)})
    known = set(names)
    return max(prefixes, key=lambda prefix: sum(prefix + name in known for name in titles))


def _by_index(parts: list[Unit], net: Network, first: int) -> dict[int, Unit] | None:
    """Keys carry indices if their first numbers are those of the layers with weights.

    Numbers without gaps could be a mere count, unless the keys are our own.
    """
    groups: dict[int, list[Unit]] = defaultdict(list)
    for part in parts:
        if not (found := numbers(part.name)):
            return None
        groups[first + found[0]].append(part)
    for layer in net.layers:
        if "owner" in layer.options:  # a state dict repeats shared tensors
            groups.pop(layer.index, None)
    indices = sorted(groups)
    counted = indices == list(range(first, first + len(indices)))
    if indices != [layer.index for layer in net.weighted if layer.index >= first]:
        return None
    if counted and not all(part.name.startswith(("layers.", "module_list.")) for part in parts):
        return None
    paired = {index: units.pair(group) for index, group in groups.items()}
    return (
        {i: p[0] for i, p in paired.items()} if all(len(p) == 1 for p in paired.values()) else None
    )


@dataclass
class _Fitter:
    checkpoint: Checkpoint
    net: Network
    layers: list[Layer]  # those that the checkpoint has to fill
    fused: bool  # the checkpoint's batch norms are already folded into its kernels

    def wanted(self, layer: Layer) -> Signature:
        return units.signature(main_shape(layer), "variance" in layer.arrays and not self.fused)

    def fits(self, layer: Layer, unit: Unit) -> bool:
        same_kind = ("kernel" in unit.keys) == ("kernel" in layer.arrays)
        return same_kind and units.signature(unit.shape, unit.normalised) == self.wanted(layer)

    def no_place(self, spare: list[Unit], more: str = "") -> BadInput:
        return BadInput(
            f"{self.checkpoint.path}: {self.net.file} has no place for {listed(spare, 4)}.{more} "
            "Use this model's own cfg, pick one model with --entry, or list unused tensors under "
            '"ignore" in a --mapping file.'
        )

    def mismatch(self, layer: Layer, unit: Unit | None, more: str = "") -> BadInput:
        wanted = describe(main_shape(layer), "variance" in layer.arrays)
        advice = "Use this model's own cfg, pass --model, or write a cfg with `export`."
        if unit and (channels := self._fitting_channels(layer, unit)):
            line = self.net.section.lines["channels"]
            advice = f"It would fit channels={channels} at line {line}."
        elif layer.index == 0 and has_scaling_layer(self.net):
            advice = _SCALING_ADVICE
        heads = [reader for reader in self.net.readers[layer.index] if "mask" in reader.options]
        if unit and heads and unit.shape[1:] == main_shape(layer)[1:]:
            classes = heads[0]["classes"] + (unit.shape[0] - layer.shape[0]) / len(heads[0]["mask"])
            if classes > 0 and classes % 1 == 0:
                advice = f"It would fit classes={classes:.0f} and filters={unit.shape[0]}."
        return BadInput(
            f"{layer.place()}: expected {wanted}, found {unit or 'nothing more'} in "
            f"{self.checkpoint.path}.{more} {advice}"
        )

    def _fitting_channels(self, layer: Layer, unit: Unit) -> int | None:
        """If the first kernel differs only in the number of the image's channels."""
        wanted = main_shape(layer)
        if layer.index or len(unit.shape) != 4 or len(wanted) != 4:
            return None
        only_channels = (unit.shape[0], *unit.shape[2:]) == (wanted[0], *wanted[2:])
        return unit.shape[1] * layer["groups"] if only_channels and unit.shape != wanted else None

    def checked(self, found: dict[int, Unit]) -> dict[int, Unit]:
        for layer in self.layers:
            unit = found[layer.index]
            if not self.fits(layer, unit):
                raise self.mismatch(layer, unit)
            if "kernel" in unit.keys and not unit.normalised and "bias" not in unit.keys:
                # Darknet always has a bias here, so a lost tensor is likelier than bias=False.
                raise BadInput(
                    f"{layer.place()}: expected a bias or a batch norm for {unit}, found none in "
                    f"{self.checkpoint.path}. If the model really has none, pass --model."
                )
            for name, key in unit.keys.items():
                shape = tuple(self.checkpoint.tensors[key].shape)
                if name not in ("kernel", "mix") and shape != layer.arrays.get(
                    name, layer.shape[:1]
                ):
                    raise self.mismatch(layer, Unit(key, {}, shape))
        return dict(sorted(found.items()))

    def by_order(self, found: list[Unit], layers: list[Layer]) -> dict[int, Unit]:
        have = [units.signature(unit.shape, unit.normalised) for unit in found]
        want = [self.wanted(layer) for layer in layers]
        order = _tile(want, have)
        spare = [unit for position, unit in enumerate(found) if position not in order]
        counts = ""
        if len(want) != len(have):
            counts = f" The cfg has {len(want)} layers with weights and the checkpoint {len(have)}."
        if -1 in order:
            first = order.index(-1)
            near = found[order[first - 1] + 1 :] if first else found
            unit = next((unit for unit in [*near, *spare] if unit in spare), None)
            raise self.mismatch(layers[first], unit, counts)
        if spare:
            raise self.no_place(spare, counts)
        return {layer.index: found[j] for layer, j in zip(layers, order, strict=True)}


def _tile(want: list[Signature], have: list[Signature]) -> list[int]:
    """For each wanted item the position of one that we have, or -1.

    Code bases declare their modules in blocks, so take the longest runs that match first.
    """
    if want == have:
        return list(range(len(want)))
    codes = {item: code for code, item in enumerate(dict.fromkeys(want + have))}
    equal = np.equal.outer([codes[item] for item in want], [codes[item] for item in have])
    order = [-1] * len(want)
    while equal.any():
        runs = np.zeros((len(want) + 1, len(have) + 1), np.int16)
        for i in reversed(range(len(want))):
            runs[i, :-1] = equal[i] * (runs[i + 1, 1:] + 1)
        length = runs.max()
        for i, j in np.argwhere(runs == length).tolist():
            if not equal[i : i + length, j : j + length].diagonal().all():
                continue
            order[i : i + length] = range(j, j + length)
            equal[i : i + length] = equal[:, j : j + length] = False
    return order
