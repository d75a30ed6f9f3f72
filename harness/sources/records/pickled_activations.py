"""Find the activation that a pickled model applies to a layer, where its structure tells."""

import re

from harness.sources.records.pickled import (
    Modules,
    children,
    class_name,
    following,
    parent,
    settings,
)

# Darknet's name for each class, which is written in lower case and without underscores.
_DARKNET_NAMES = {
    "relu": "relu",
    "relu6": "relu6",
    "silu": "swish",
    "swish": "swish",
    "memoryefficientswish": "swish",
    "mish": "mish",
    "memoryefficientmish": "mish",
    "mishcuda": "mish",
    "sigmoid": "logistic",
    "tanh": "tanh",
    "selu": "selu",
    "hardmish": "hard_mish",
    "hardswish": "hard swish",
    "hswish": "hard swish",
    "hardsigmoid": "hard sigmoid",
    "hsigmoid": "hard sigmoid",
}
_NOT_IN_DARKNET = (
    "PReLU",
    "RReLU",
    "CELU",
    "GLU",
    "Softplus",
    "Softsign",
    "LogSigmoid",
    "Threshold",
    "Hardshrink",
    "Softshrink",
    "Tanhshrink",
    "FReLU",
    "AconC",
    "MetaAconC",
)
_SLOPES = {0.1: "leaky", 0.01: "relie", 0.0: "relu", 1.0: "linear"}  # of a LeakyReLU
_BOUNDS = {(-1.0, 1.0): "hardtan", (0.0, 6.0): "relu6"}  # of a Hardtanh
_GATES = ("logistic", "hard sigmoid", "tanh")  # blocks keep these beside their main activation
_KERNELS = ("Conv2d", "Linear")
_MOST_UNIT_PARTS = 3  # a convolution, a batch norm and an activation
_HARMLESS_SWITCHES = {"training", "inplace"}
_ACTIVATION_ATTRIBUTE = re.compile(r"act|activation|activate|act_fn|relu|nonlinearity")


def activation_name(module: object) -> str | None:
    """Return a cfg's name for this activation, or words for it if darknet has no such one.

    Returns None for a module that is not known to be an activation.
    """
    name = class_name(module)
    numbers = {
        key: value for key, value in settings(module).items() if isinstance(value, int | float)
    }
    if name == "LeakyReLU" and "negative_slope" in numbers:
        slope = numbers["negative_slope"]
        return _SLOPES.get(round(slope, 6), f"leaky with slope {slope}")
    if name == "Hardtanh" and {"min_val", "max_val"} <= numbers.keys():
        low = numbers["min_val"]
        high = numbers["max_val"]
        return _BOUNDS.get((low, high), f"a clamp to {low}..{high}")
    if name == "ELU" and "alpha" in numbers:
        return "elu" if numbers["alpha"] == 1 else f"elu with alpha {numbers['alpha']}"
    if name == "GELU":  # darknet has only the approximation
        approximation = settings(module).get("approximate")
        is_approximate = isinstance(approximation, str) and approximation == "tanh"
        return "gelu" if is_approximate else "exact GELU"
    if name in _NOT_IN_DARKNET:
        return name
    return _DARKNET_NAMES.get(name.lower().replace("_", ""))


def certain_activation(modules: Modules, path: str) -> str | None:
    """Return the activation after this batch norm or convolution, or None if that is unsure."""
    inner = children(modules.get(path)).get("act")  # timm's batch norms hold their activation
    if name := activation_name(inner):
        return name
    for module in following(modules, path):  # only the first one counts
        return "linear" if class_name(module) in _KERNELS else activation_name(module)
    return _activation_of_unit(modules, path) if path else None


def _activation_of_unit(modules: Modules, path: str) -> str | None:
    """Return the activation of a block that holds only one convolution and what belongs to it."""
    block = modules.get(parent(path))
    parts = children(block)
    kinds = [class_name(part) for part in parts.values()]
    if len(parts) > _MOST_UNIT_PARTS or kinds[:1] != ["Conv2d"] or kinds.count("Conv2d") != 1:
        return None
    switched_off = {key for key, value in settings(block).items() if value is False}
    if switched_off - _HARMLESS_SWITCHES:  # one of them may turn the activation off
        return None
    *_, last = parts.values()
    if name := activation_name(last):
        return name
    for attribute, value in (parts | settings(block)).items():
        is_slot = isinstance(attribute, str) and _ACTIVATION_ATTRIBUTE.fullmatch(attribute)
        if is_slot and (value is None or class_name(value) == "Identity"):
            return "linear"
    return None


def possible_activations(modules: Modules, path: str) -> list[str]:
    """Return the activations of the enclosing block. If the layer has any, it is one of these.

    A block such as ResNet's shares one module among its layers, and applies it after a sum too.
    """
    block = modules.get(parent(path))
    if class_name(block) == "Sequential":  # its order is known, and was of no help
        return []
    parts = children(block)
    names = {key: activation_name(part) for key, part in parts.items()}
    if any(name is None and "act" in key for key, name in names.items()):
        return []  # it has an activation of a class that we do not know
    return [name for name in dict.fromkeys(names.values()) if name and name not in _GATES]


def is_gate(activation: str) -> bool:
    return activation in _GATES
