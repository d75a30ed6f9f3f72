"""Which of a checkpoint's units belongs to which layer, without knowing any model's names."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from harness.checkpoint import units
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.units import Signature, Unit, describe, main_shape, numbers
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.formats.layer import Layer
from harness.formats.network import Network


@dataclass
class Mapping:
    units: dict[int, Unit]
    basis: str  # index, file or order
    movable: list[int]  # the layers whose unit rests on order alone
    doubt: str = ""  # why the order may not be trusted without other evidence


def map_checkpoint(checkpoint: Checkpoint, net: Network, file: StrPath | None = None) -> Mapping:
    pins, ignore = _read_file(file, net) if file else ({}, [])
    parts = units.find_parts(checkpoint, ignore)
    fused = not any(part.normalised for part in parts)
    fitter = _Fitter(checkpoint, net, fused)
    if not pins and (by_index := _by_index(parts, net)):
        return Mapping(fitter.checked(by_index), "index", [])
    pinned, rest = _pinned(parts, pins, str(file))
    layers = [layer for layer in net.weighted if layer.index not in pinned]
    mapping = fitter.by_order(rest, layers)
    mapping.units = fitter.checked(mapping.units | pinned)
    mapping.basis = "order" if layers else "file"
    return mapping


def _read_file(path: StrPath, net: Network) -> tuple[dict[int, list[str]], list[str]]:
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
        found = [unit for unit in pool if f"{unit.name}.".startswith(f"{stem}.")]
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


def _by_index(parts: list[Unit], net: Network) -> dict[int, Unit] | None:
    """Keys carry indices if their first numbers are those of the layers with weights.

    Numbers without gaps could be a mere count, unless the keys are our own.
    """
    groups: dict[int, list[Unit]] = defaultdict(list)
    for part in parts:
        groups[next(iter(numbers(part.name)), -1)].append(part)
    for layer in net.layers:
        if "owner" in layer.options:  # a state dict repeats shared tensors
            groups.pop(layer.index, None)
    indices = sorted(groups)
    counted = indices == list(range(len(indices)))
    if indices != [layer.index for layer in net.weighted]:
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
    fused: bool  # the checkpoint's batch norms are already folded into its kernels

    def wanted(self, layer: Layer) -> Signature:
        return units.signature(main_shape(layer), "variance" in layer.arrays and not self.fused)

    def mismatch(self, layer: Layer, unit: Unit | None, more: str = "") -> BadInput:
        wanted = describe(main_shape(layer), "variance" in layer.arrays)
        advice = "Use this model's own cfg, or write one with `export`."
        heads = [reader for reader in self.net.readers[layer.index] if "mask" in reader.options]
        if unit and heads and unit.shape[1:] == main_shape(layer)[1:]:
            classes = heads[0]["classes"] + (unit.shape[0] - layer.shape[0]) / len(heads[0]["mask"])
            if classes > 0 and classes % 1 == 0:
                advice = f"It would fit classes={classes:.0f} and filters={unit.shape[0]}."
        return BadInput(
            f"{layer.place()}: expected {wanted}, found {unit or 'nothing more'} in "
            f"{self.checkpoint.path}.{more} {advice}"
        )

    def checked(self, found: dict[int, Unit]) -> dict[int, Unit]:
        for layer in self.net.weighted:
            unit = found[layer.index]
            if units.signature(unit.shape, unit.normalised) != self.wanted(layer) or (
                ("kernel" in unit.keys) != ("kernel" in layer.arrays)
            ):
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

    def by_order(self, found: list[Unit], layers: list[Layer]) -> Mapping:
        have = [units.signature(unit.shape, unit.normalised) for unit in found]
        want = [self.wanted(layer) for layer in layers]
        order, tied = _tile(want, have)
        if -1 in order or len(have) > len(want):
            spare = [unit for j, unit in enumerate(found) if j not in order]
            counts = f" The cfg has {len(want)} layers with weights and the checkpoint {len(have)}."
            if -1 in order:
                first = order.index(-1)
                near = found[order[first - 1] + 1 :] if first else found
                unit = next((unit for unit in [*near, *spare] if unit in spare), None)
                raise self.mismatch(layers[first], unit, counts * (len(want) != len(have)))
            raise BadInput(
                f"{self.checkpoint.path}: {self.net.file} has no place for {listed(spare, 4)}."
                f"{counts} Use this model's own cfg, pick one model with --entry, or list unused "
                'tensors under "ignore" in a --mapping file.'
            )
        placed = {layer.index: found[j] for layer, j in zip(layers, order, strict=True)}
        doubt = "its modules are in another order than the cfg's layers" if tied else ""
        last: dict[object, Unit] = {}
        for unit in placed.values():
            family = (*units.natural(unit.name)[::2], unit.shape)
            if family in last and numbers(last[family].name) > numbers(unit.name):
                doubt = f"{last[family].name} comes before {unit.name}, which has the same shape"
            last[family] = unit
        return Mapping(placed, "order", list(placed), doubt)


def _tile(want: list[Signature], have: list[Signature]) -> tuple[list[int], bool]:
    """For each wanted item the position of one that we have, or -1; and whether a tie was broken.

    Code bases declare their modules in blocks, so take the longest runs that match first.
    """
    if want == have:
        return list(range(len(want))), False
    codes = {item: code for code, item in enumerate(dict.fromkeys(want + have))}
    equal = np.equal.outer([codes[item] for item in want], [codes[item] for item in have])
    order, tied = [-1] * len(want), False
    while equal.any():
        runs = np.zeros((len(want) + 1, len(have) + 1), np.int16)
        for i in reversed(range(len(want))):
            runs[i, :-1] = equal[i] * (runs[i + 1, 1:] + 1)
        length = runs.max()
        for i, j in np.argwhere(runs == length).tolist():
            if not equal[i : i + length, j : j + length].diagonal().all():
                tied = True
                continue
            order[i : i + length] = range(j, j + length)
            equal[i : i + length] = equal[:, j : j + length] = False
    return order, tied
