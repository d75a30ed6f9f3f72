"""Group a checkpoint's tensors into units. A unit is what one darknet layer stores.

`find_parts` gives each kernel, each batch norm and each other tensor as a unit of its own, called a
*part*. `join_norms` then joins each batch norm to its kernel.
"""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from harness.checkpoint.load import Checkpoint, is_bookkeeping
from harness.errors import BadInput
from harness.formats.implicit import implicit_key, implicit_shapes
from harness.formats.layer import Layer, dims
from harness.formats.params import KERNEL_TENSORS, NORM_TENSORS

# The key of a head's kernel in YOLOv5 and its relatives. The groups are its prefix and its number.
HEAD = re.compile(r"(.*\.|)m\.(\d+)\.weight")
# Tensors for decoding boxes. They belong to no layer, and `harness.sources.records` reads them.
_DECODING = re.compile(r"(.*\.)?(anchors?(_\w+)?|strides?|grid)")
_NUMBER = re.compile(r"([0-9]{1,9})")  # bounded, since Python refuses to convert very long ones

TensorShape = tuple[int, ...]
Signature = tuple[TensorShape, bool]  # the shape, and whether there is a batch norm


@dataclass(eq=False)
class Unit:
    name: str  # its module's path
    keys: dict[str, str]  # the checkpoint's key for each array, by the names that `Params` uses
    shape: TensorShape  # of the kernel, or else of its other tensors
    implicit: dict[str, str] = field(default_factory=dict)  # the keys of YOLOv7's ia and im

    @property
    def normalised(self) -> bool:
        return "variance" in self.keys

    @property
    def signature(self) -> Signature:
        return signature(self.shape, self.normalised)

    def __str__(self) -> str:
        return f"{self.name} ({describe(self.shape, self.normalised)})"

    def joined(self, norm: "Unit") -> "Unit":
        """Return this kernel with that batch norm."""
        return replace(self, keys=self.keys | norm.keys)


def describe(shape: TensorShape, normalised: bool) -> str:
    return f"{dims(shape)} with batch norm" if normalised else dims(shape)


def main_shape(layer: Layer) -> TensorShape:
    """Return the shape of the layer's kernel, or else of its first array."""
    return layer.arrays.get("kernel") or next(iter(layer.arrays.values()))


def signature(shape: TensorShape, normalised: bool) -> Signature:
    """Return what a layer and a unit must agree on. A 1×1 kernel and a matrix count as the same."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    return shape, normalised


def natural(text: str) -> list[Any]:
    """Return a sort key that puts "b2" before "b10". Its items are text and numbers in turn."""
    pieces: list[Any] = _NUMBER.split(text)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces


def numbers(text: str) -> list[int]:
    """Return the whole numbers that occur in a key."""
    return natural(text)[1::2]


def is_fused(parts: list[Unit]) -> bool:
    """Say whether there is no batch norm, as after they have been folded into the kernels."""
    return not any(part.normalised for part in parts)


def find_parts(checkpoint: Checkpoint, ignore: list[str]) -> list[Unit]:
    """Return the checkpoint's parts in order, without the keys that match a pattern in `ignore`."""
    keys = [key for key in checkpoint.tensors if _belongs_to_a_layer(key, ignore)]
    if _has_alphabetical_keys(checkpoint):
        keys.sort(key=natural)
    shapes = {key: tuple(checkpoint.tensors[key].shape) for key in keys}
    if not any(key.rpartition(".")[2] == "weight" for key in keys):
        return _parts_by_position(shapes)

    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        path, _, attribute = key.rpartition(".")
        # A tensor with any other name than a kernel's or a batch norm's is a part by itself.
        modules[path if attribute in NORM_TENSORS else key][attribute] = key
    parts = [_module_part(checkpoint, path, own, shapes) for path, own in modules.items()]
    return _with_implicit_layers(checkpoint, parts)


def _belongs_to_a_layer(key: str, ignore: list[str]) -> bool:
    if is_bookkeeping(key) or _DECODING.fullmatch(key):
        return False
    return not any(fnmatchcase(key, pattern) for pattern in ignore)


def _has_alphabetical_keys(checkpoint: Checkpoint) -> bool:
    """Say whether the keys were sorted, so that they no longer show the order of declaration."""
    keys = list(checkpoint.spelling.values())
    return len(keys) > 1 and keys == sorted(keys)


def _module_part(
    checkpoint: Checkpoint, path: str, keys: dict[str, str], shapes: dict[str, TensorShape]
) -> Unit:
    """Return one module as a part. `keys` has the key of each of its tensors, by attribute."""
    has_statistics = {"running_mean", "running_var"} <= keys.keys()
    has_both_affine_or_neither = ("weight" in keys) == ("bias" in keys)
    has_kernel = "weight" in keys and len(shapes[keys["weight"]]) > 1
    if has_statistics and has_both_affine_or_neither:
        by_array = {NORM_TENSORS[attribute]: key for attribute, key in keys.items()}
    elif has_kernel and keys.keys() <= KERNEL_TENSORS.keys():
        by_array = {KERNEL_TENSORS[attribute]: key for attribute, key in keys.items()}
    elif len(keys) == 1:  # only a weighted shortcut stores a lone tensor
        (key,) = keys.values()
        by_array = {"mix": key}
    else:
        raise BadInput(
            f"{checkpoint.path}: expected a kernel or a whole batch norm in {path}, found only "
            f"{', '.join(keys)}. Save the model's state_dict(), which includes its buffers."
        )
    main_key = by_array.get("kernel") or next(iter(by_array.values()))
    return Unit(path, by_array, shapes[main_key])


def _with_implicit_layers(checkpoint: Checkpoint, parts: list[Unit]) -> list[Unit]:
    """Move YOLOv7's implicit layers into their heads. Any others stay, and will find no place."""
    by_name = {part.name: part for part in parts}
    implicit = {part: _implicit_keys(part, by_name) for part in parts}
    taken = [key for keys in implicit.values() for key in keys.values()]
    if taken and is_fused(parts):
        raise BadInput(
            f"{checkpoint.path}: its batch norms are fused, so {taken[0]} may already be folded "
            "into its head. Pass --model, or convert the checkpoint from before fuse(). If "
            'it is folded, a --mapping file can "ignore" it.'
        )
    return [replace(part, implicit=implicit[part]) for part in parts if part.name not in taken]


def _implicit_keys(part: Unit, by_name: dict[str, Unit]) -> dict[str, str]:
    """Return the keys of a head's im, which scales its output, and ia, which shifts its input."""
    head = HEAD.fullmatch(part.keys.get("kernel", ""))
    if not head or "bias" not in part.keys or part.shape[2:] != (1, 1):
        return {}
    prefix, number = head.groups()
    found = {}
    for name, shape in implicit_shapes(part.shape).items():
        key = implicit_key(prefix, name, number)
        if key in by_name and by_name[key].shape == shape:
            found[name] = key
    return found


def _parts_by_position(shapes: dict[str, TensorShape]) -> list[Unit]:
    """Group tensors whose keys say nothing, by PyTorch's order of a module's tensors.

    That order is a kernel, perhaps its bias, and then the four vectors of each batch norm.
    """
    norm_size = len(NORM_TENSORS)
    without_scalars = [key for key in shapes if shapes[key]]
    parts: list[Unit] = []
    for are_vectors, group in itertools.groupby(without_scalars, lambda key: len(shapes[key]) == 1):
        keys = list(group)
        if not are_vectors:
            parts += [Unit(key, {"kernel": key}, shapes[key]) for key in keys]
            continue
        if len(keys) % norm_size == 1 and parts:
            parts[-1].keys["bias"] = keys.pop(0)
        for start in range(0, len(keys), norm_size):
            own = keys[start : start + norm_size]
            names = NORM_TENSORS.values() if len(own) == norm_size else ["mix"]
            parts.append(Unit(own[0], dict(zip(names, own, strict=False)), shapes[own[0]]))
    return parts


def join_norms(parts: list[Unit]) -> list[Unit]:
    """Return the parts with each batch norm joined to its kernel. One without a kernel stays."""
    norm_of = _norms_by_neighbour(parts)
    if len(norm_of) < sum(part.normalised for part in parts):
        norm_of = _norms_by_name(parts)
    taken = set(norm_of.values())
    return [
        part.joined(norm_of[part]) if part in norm_of else part
        for part in parts
        if part not in taken
    ]


def _can_normalise(norm: Unit, kernel: Unit) -> bool:
    return norm.normalised and "kernel" in kernel.keys and kernel.shape[:1] == norm.shape


def _norms_by_neighbour(parts: list[Unit]) -> dict[Unit, Unit]:
    """Return the batch norm that directly follows each kernel, where one does."""
    neighbours = itertools.pairwise(parts)
    return {kernel: norm for kernel, norm in neighbours if _can_normalise(norm, kernel)}


def _norms_by_name(parts: list[Unit]) -> dict[Unit, Unit]:
    """Give each batch norm to the free kernel with the most similar name, a sibling if possible."""
    positions = {part: position for position, part in enumerate(parts)}
    children = defaultdict(list)
    for part in parts:
        children[_parent(part)].append(part)

    norm_of: dict[Unit, Unit] = {}

    def free_kernels(norm: Unit, among: list[Unit]) -> list[Unit]:
        return [part for part in among if _can_normalise(norm, part) and part not in norm_of]

    for norm in (part for part in parts if part.normalised):
        kernels = free_kernels(norm, children[_parent(norm)]) or free_kernels(norm, parts)
        if kernels:
            best = max(kernels, key=lambda kernel: _similarity(kernel, norm, positions))
            norm_of[best] = norm
    return norm_of


def _parent(part: Unit) -> str:
    return part.name.rpartition(".")[0]


def _similarity(kernel: Unit, norm: Unit, positions: dict[Unit, int]) -> tuple[int, ...]:
    """Return a sort key that is highest for the kernel that the norm most likely belongs to."""
    word_pairs = zip(re.split("[._]", kernel.name), re.split("[._]", norm.name), strict=False)
    shared_start = list(itertools.takewhile(lambda pair: pair[0] == pair[1], word_pairs))
    same_numbers = numbers(kernel.name) == numbers(norm.name)
    comes_first = positions[kernel] < positions[norm]
    distance = abs(positions[kernel] - positions[norm])
    return len(shared_start), same_numbers, comes_first, -distance
