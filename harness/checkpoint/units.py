"""Group a checkpoint's tensors into what one layer stores: a kernel, and its batch norm."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from harness.checkpoint.load import Checkpoint, is_bookkeeping
from harness.errors import BadInput
from harness.formats.layer import Layer, dims
from harness.formats.params import KERNEL_TENSORS, NORM_TENSORS

HEAD = re.compile(r"(.*\.|)m\.(\d+)\.weight")  # in YOLOv5 and its relatives
_DECODING = re.compile(r"(.*\.)?(anchors?(_\w+)?|strides?|grid)")  # conventions.py reads these
Signature = tuple[tuple[int, ...], bool]


@dataclass(eq=False)
class Unit:
    name: str
    keys: dict[str, str]  # by array name
    shape: tuple[int, ...]  # of the kernel, or of the only vectors that there are
    implicit: dict[str, str] = field(default_factory=dict)  # the keys of YOLOv7's ia and im

    @property
    def normalised(self) -> bool:
        return "variance" in self.keys

    def __str__(self) -> str:
        return f"{self.name} ({describe(self.shape, self.normalised)})"

    def joined(self, norm: "Unit") -> "Unit":
        return replace(self, keys=self.keys | norm.keys)


def describe(shape: tuple[int, ...], normalised: bool) -> str:
    return f"{dims(shape)} with batch norm" if normalised else dims(shape)


def main_shape(layer: Layer) -> tuple[int, ...]:
    return layer.arrays.get("kernel") or next(iter(layer.arrays.values()))


def signature(shape: tuple[int, ...], normalised: bool) -> Signature:
    """A 1×1 kernel and a matrix are the same thing."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape, normalised


def natural(text: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,9})", text))]


def numbers(text: str) -> list[int]:
    return natural(text)[1::2]


def was_sorted(checkpoint: Checkpoint) -> bool:
    """Alphabetical keys no longer say in which order the modules were declared."""
    keys = list(checkpoint.spelling.values())
    return len(keys) > 1 and keys == sorted(keys)


def find_parts(checkpoint: Checkpoint, ignore: list[str]) -> list[Unit]:
    """Kernels, batch norms and any other tensors, each alone, in order."""
    shapes = {
        key: tuple(tensor.shape)
        for key, tensor in checkpoint.tensors.items()
        if not is_bookkeeping(key) and not _DECODING.fullmatch(key)
        if not any(fnmatchcase(key, pattern) for pattern in ignore)
    }
    keys = sorted(shapes, key=natural) if was_sorted(checkpoint) else list(shapes)
    if not any(key.rpartition(".")[2] == "weight" for key in keys):
        return _nameless([key for key in keys if shapes[key]], shapes)
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        stem, _, leaf = key.rpartition(".")
        modules[stem if leaf in NORM_TENSORS else key][leaf] = key
    parts = []
    for stem, leaves in modules.items():
        has_kernel = len(shapes.get(leaves.get("weight", ""), ())) > 1
        if {"running_mean", "running_var"} <= leaves.keys() and len(leaves) != 3:
            found = {NORM_TENSORS[leaf]: key for leaf, key in leaves.items()}
        elif has_kernel and leaves.keys() <= KERNEL_TENSORS.keys():
            found = {KERNEL_TENSORS[leaf]: key for leaf, key in leaves.items()}
        elif len(leaves) == 1:
            found = {"mix": next(iter(leaves.values()))}
        else:
            raise BadInput(
                f"{checkpoint.path}: expected a kernel or a whole batch norm in {stem}, found only "
                f"{', '.join(leaves)}. Save the model's state_dict(), which includes its buffers."
            )
        parts.append(Unit(stem, found, shapes[found.get("kernel") or next(iter(found.values()))]))
    return _with_implicit(checkpoint, parts)


def _with_implicit(checkpoint: Checkpoint, parts: list[Unit]) -> list[Unit]:
    """Give each head the implicit layers that fit it. Any others stay, and will find no place."""
    named, fused = {part.name: part for part in parts}, not any(part.normalised for part in parts)
    taken = set()
    for part in parts:
        head = HEAD.fullmatch(part.keys.get("kernel", ""))
        if not head or "bias" not in part.keys or part.shape[2:] != (1, 1):
            continue
        for name, width in (("im", part.shape[0]), ("ia", part.shape[1])):
            key = f"{head[1]}{name}.{head[2]}.implicit"
            if key not in named or named[key].shape != (1, width, 1, 1):
                continue
            if fused:
                raise BadInput(
                    f"{checkpoint.path}: its batch norms are fused, so {key} may already be folded "
                    "into its head. Pass --model, or convert the checkpoint from before fuse(). If "
                    'it is folded, a --mapping file can "ignore" it.'
                )
            part.implicit[name] = key
            taken.add(named[key])
    return [part for part in parts if part not in taken]


def _nameless(keys: list[str], shapes: dict[str, tuple[int, ...]]) -> list[Unit]:
    """Keys that say nothing: rely on PyTorch's order of a module's tensors."""
    parts: list[Unit] = []
    for is_vector, group in itertools.groupby(keys, lambda key: len(shapes[key]) == 1):
        run = list(group)
        if not is_vector:
            parts += [Unit(key, {"kernel": key}, shapes[key]) for key in run]
            continue
        if len(run) % 4 == 1 and parts:
            parts[-1].keys["bias"] = run.pop(0)
        for i in range(0, len(run), 4):
            names = NORM_TENSORS.values() if len(run) >= i + 4 else ["mix"]
            parts.append(Unit(run[i], dict(zip(names, run[i:], strict=False)), shapes[run[i]]))
    return parts


def pair(parts: list[Unit]) -> list[Unit]:
    """Give each batch norm to its kernel: its neighbour if all have one, and else by name."""

    def fits(kernel: Unit, norm: Unit) -> bool:
        return "kernel" in kernel.keys and kernel.shape[:1] == norm.shape

    norms = {i: part for i, part in enumerate(parts) if part.normalised}
    owner = {i - 1: norm for i, norm in norms.items() if i and fits(parts[i - 1], norm)}
    if len(owner) < len(norms):
        owner, family = {}, defaultdict(list)
        for j, part in enumerate(parts):
            family[part.name.rpartition(".")[0]].append(j)
        for i, norm in norms.items():
            groups = family[norm.name.rpartition(".")[0]], range(len(parts))
            options = ([j for j in js if fits(parts[j], norm) and j not in owner] for js in groups)
            if free := next(filter(None, options), None):
                owner[max(free, key=lambda j: _kinship(parts[j].name, norm.name, i - j))] = norm
    taken = set(owner.values())
    return [p.joined(owner[i]) if i in owner else p for i, p in enumerate(parts) if p not in taken]


def _kinship(kernel: str, norm: str, distance: int) -> tuple[int, ...]:
    def shared(a: list[str], b: list[str]) -> int:
        return sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], zip(a, b, strict=False)))

    words = shared(re.split("[._]", kernel), re.split("[._]", norm))
    return words, numbers(kernel) == numbers(norm), distance > 0, -abs(distance)
