"""The implicit layers of YOLOR and YOLOv7: their keys, their shapes, and how they are folded away.

Each is one learnt number for each channel. One is added to the input of a head's 1×1 convolution,
and the other multiplies its output, so the head computes im · (W · (x + ia) + b). That is again
a 1×1 convolution, so a cfg needs no layer for them.
"""

from collections.abc import Mapping

import numpy as np

from harness.formats.params import Arrays, per_filter

ADDEND = "ia"
FACTOR = "im"
_TENSOR = "implicit"  # the name of such a layer's only parameter
# A regular expression for the keys of the first head's two layers, below the detecting module.
FIRST_HEAD_KEYS = rf"(?:{ADDEND}|{FACTOR})\.0\.{_TENSOR}"


def implicit_key(prefix: str, name: str, head_number: str) -> str:
    """Return a key such as `model.105.ia.0.implicit`. `name` is ADDEND or FACTOR."""
    return f"{prefix}{name}.{head_number}.{_TENSOR}"


def is_implicit_key(key: str) -> bool:
    return key.endswith(f".{_TENSOR}")


def implicit_shapes(kernel_shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each implicit layer that belongs to a 1×1 kernel, by its name."""
    filters, channels = kernel_shape[:2]
    return {FACTOR: (1, filters, 1, 1), ADDEND: (1, channels, 1, 1)}


def neutral_value(key: str) -> float:
    """Return the value at which the implicit layer under `key` changes nothing."""
    return 1.0 if f".{FACTOR}." in f".{key}" else 0.0


def with_implicit_folded(arrays: Arrays, implicit: Mapping[str, np.ndarray]) -> Arrays:
    """Return a head's kernel and bias with its implicit layers, given by name, folded in."""
    folded = dict(arrays)
    if ADDEND in implicit:
        matrix = folded["kernel"].reshape(len(folded["kernel"]), -1)
        folded["bias"] = folded["bias"] + matrix @ implicit[ADDEND].ravel()
    if FACTOR in implicit:
        factor = implicit[FACTOR].ravel()
        folded["bias"] = folded["bias"] * factor
        folded["kernel"] = folded["kernel"] * per_filter(factor, folded["kernel"])
    return folded
