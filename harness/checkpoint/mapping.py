"""Decide which of a checkpoint's units belongs to which layer, knowing no model's names."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.mapping_file import MappingFile, read_mapping_file
from harness.checkpoint.shape_check import SCALING_ADVICE, ShapeCheck
from harness.checkpoint.units import Signature, Unit, find_parts, is_fused, join_norms, numbers
from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.editing import has_scaling_layer, is_helper, title
from harness.formats.layer import Layer
from harness.formats.network import Network

# Of modules that are built from a cfg: ours, and those of the common PyTorch ports of YOLOv3.
_INDEXED_PREFIXES = ("layers.", "module_list.")


class Method(StrEnum):
    """What placed the units, as the notes say it."""

    FILE = "the mapping file"
    COMMENTS = "the cfg's comments"
    INDICES = "the layer indices in its keys"
    ORDER = "order and shape"


@dataclass
class Mapping:
    units: dict[int, Unit]  # by layer
    method: Method
    movable: list[int]  # the layers whose unit rests on order alone


def map_checkpoint(
    checkpoint: Checkpoint,
    net: Network,
    file: StrPath | None = None,
    first: int = 0,
    added: Container[int] = (),
) -> Mapping:
    """Give each layer with weights a unit of its shape, or raise BadInput.

    Args:
        file: The user's mapping file.
        first: The first layer that the checkpoint holds.
        added: Layers that `export` added. A checkpoint of the exported model lacks them.
    """
    given = read_mapping_file(file, net) if file else MappingFile()
    parts = find_parts(checkpoint, given.ignore)
    layers = [layer for layer in net.weighted if layer.index >= first]
    if added and len(join_norms(parts)) < len(layers):
        layers = [layer for layer in layers if layer.index not in added]
    check = ShapeCheck(checkpoint, net, layers, is_fused(parts))

    mapping = _place(parts, check, given, first)
    for layer in layers:
        check.require_match(layer, mapping.units[layer.index])
    return Mapping(dict(sorted(mapping.units.items())), mapping.method, mapping.movable)


def _place(parts: list[Unit], check: ShapeCheck, given: MappingFile, first: int) -> Mapping:
    """Place the units by the first method that applies."""
    if not given.modules:
        if by_comments := _by_comments(parts, check):
            return Mapping(by_comments, Method.COMMENTS, [])
        if by_indices := _by_indices(parts, check.net, first):
            return Mapping(by_indices, Method.INDICES, [])
    by_file, other_units = given.place(parts)
    other_layers = [layer for layer in check.layers if layer.index not in by_file]
    by_order = _by_order(other_units, other_layers, check)
    method = Method.FILE if given.modules else Method.ORDER
    return Mapping(by_order | by_file, method, movable=list(by_order))


def _by_comments(parts: list[Unit], check: ShapeCheck) -> dict[int, Unit] | None:
    """Place the units by the module names that `export` wrote above the layers.

    Returns None if any comment is missing or names no unit of the right shape.
    """
    titles = {layer.index: title(check.net, layer) for layer in check.layers}
    helpers = [layer for layer in check.layers if is_helper(titles[layer.index])]
    named = [layer for layer in check.layers if not is_helper(titles[layer.index])]
    unused = {unit.name: unit for unit in join_norms(parts)}

    # Either side may have come from a wrapper that holds the model as one of its attributes.
    cfg_prefix = _extra_prefix(list(titles.values()), list(unused))
    titles = {index: name.removeprefix(cfg_prefix) for index, name in titles.items()}
    checkpoint_prefix = _extra_prefix(list(unused), list(titles.values()))

    placed = {}
    for layer in named:
        name = titles[layer.index]
        unit = unused.pop(checkpoint_prefix + name, None) if name else None
        if not unit or not check.matches(layer, unit):
            return None
        placed[layer.index] = unit
    if placed and helpers:
        raise _unfilled_helper(check, helpers[0], titles[helpers[0].index])
    if placed and unused:
        raise check.no_place(list(unused.values()))
    return placed


def _extra_prefix(names: list[str], others: list[str]) -> str:
    """Return the prefix, such as "net." or "", that turns the most of `others` into `names`."""
    prefixes = sorted({"", *(name.partition(".")[0] + "." for name in names)})
    known = set(names)
    return max(prefixes, key=lambda prefix: sum(prefix + other in known for other in others))


def _unfilled_helper(check: ShapeCheck, helper: Layer, purpose: str) -> BadInput:
    scales_the_input = helper.index == 0 and has_scaling_layer(check.net)
    advice = SCALING_ADVICE if scales_the_input else "Pass --model."
    return BadInput(
        f"{helper.place()}: this layer was added for '{purpose}', and "
        f"{check.checkpoint.path} holds no tensors for it. {advice}"
    )


def _by_indices(parts: list[Unit], net: Network, first: int) -> dict[int, Unit] | None:
    """Place the units by the first number in their names, if those are the layers with weights."""
    groups: dict[int, list[Unit]] = defaultdict(list)
    for part in parts:
        own_numbers = numbers(part.name)
        if not own_numbers:
            return None
        groups[first + own_numbers[0]].append(part)
    for layer in net.layers:
        if "owner" in layer.options:  # a state dict repeats shared tensors
            groups.pop(layer.index, None)

    indices = sorted(groups)
    if indices != [layer.index for layer in net.weighted if layer.index >= first]:
        return None
    # Numbers without gaps could be a mere count of the modules, in whatever order.
    has_no_gaps = indices == list(range(first, first + len(indices)))
    if has_no_gaps and not all(part.name.startswith(_INDEXED_PREFIXES) for part in parts):
        return None
    joined = {index: join_norms(group) for index, group in groups.items()}
    if any(len(units) != 1 for units in joined.values()):
        return None
    return {index: unit for index, (unit,) in joined.items()}


def _by_order(units: list[Unit], layers: list[Layer], check: ShapeCheck) -> dict[int, Unit]:
    """Place the units by their shapes, keeping as much of their order as those allow."""
    positions = _align([check.wanted(layer) for layer in layers], [u.signature for u in units])
    taken = set(positions.values())
    spare = [unit for position, unit in enumerate(units) if position not in taken]
    counts = ""
    if len(layers) != len(units):
        counts = f" The cfg has {len(layers)} layers with weights and the checkpoint {len(units)}."

    for number, layer in enumerate(layers):
        if number not in positions:
            # The unit that was meant is probably the first spare one after the last layer's.
            start = positions[number - 1] + 1 if number else 0
            likeliest = [unit for unit in units[start:] if unit in spare] or spare
            raise check.mismatch(layer, likeliest[0] if likeliest else None, counts)
    if spare:
        raise check.no_place(spare, counts)
    return {layer.index: units[positions[number]] for number, layer in enumerate(layers)}


def _align(wanted: list[Signature], present: list[Signature]) -> dict[int, int]:
    """Map positions in `wanted` to distinct positions of equal items in `present`, where possible.

    Code bases declare their modules in blocks, so the longest runs that match are taken first.
    """
    if wanted == present:
        return {position: position for position in range(len(wanted))}
    codes = {item: code for code, item in enumerate(dict.fromkeys(wanted + present))}
    # True where a wanted item (the row) equals a present one (the column) and both are free.
    available = np.equal.outer([codes[item] for item in wanted], [codes[item] for item in present])
    positions: dict[int, int] = {}
    while available.any():
        lengths = _run_lengths(available)
        longest = lengths.max()
        for row, column in np.argwhere(lengths == longest).tolist():
            rows = slice(row, row + longest)
            columns = slice(column, column + longest)
            if available[rows, columns].diagonal().all():  # or an equally long run took part of it
                positions |= {row + step: column + step for step in range(longest)}
                available[rows, :] = False
                available[:, columns] = False
    return positions


def _run_lengths(available: np.ndarray) -> np.ndarray:
    """Return, for each cell, how many cells are True along the diagonal that starts there."""
    rows, columns = available.shape
    lengths = np.zeros((rows + 1, columns + 1), np.int16)
    for row in reversed(range(rows)):
        lengths[row, :-1] = available[row] * (lengths[row + 1, 1:] + 1)
    return lengths
