"""Find a backbone's *slots*: the places where a classifier used to be, and a new one can go."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from harness.surgery import last_layers
from harness.surgery.dataflow import input_shape
from harness.surgery.heads import width_of
from harness.surgery.metadata import is_timm
from harness.tracing.recording.model import Model, whole_modules
from harness.tracing.recording.record import Trace, trace

# On the identity that takes a classifier's place: the shape of one cell of that layer's input.
# It is a plain attribute, so that the model can be unpickled without this package.
_DROPPED = "dropped_classifier_inputs"

Features = tuple[int, ...]  # the shape of one image's features


def identity_for(layer: Any) -> nn.Identity:
    """Return an identity to replace a classifier, which remembers that layer's input width."""
    identity = nn.Identity().train(layer.training)
    is_linear = layer.weight.ndim == 2
    features = (layer.in_features,) if is_linear else (layer.in_channels, 1, 1)
    setattr(identity, _DROPPED, features)
    return identity


def dropped_slots(module: nn.Module, traced: Trace) -> dict[str, Features]:
    """Return the slots that `drop_classifier` left, unless another head now follows them."""
    parts = dict(module.named_modules())
    slots = {path: vars(part)[_DROPPED] for path, part in parts.items() if _DROPPED in vars(part)}
    if not slots:
        return {}
    layers = [path for path, _ in _calls(module, traced) if path in slots or width_of(parts[path])]
    return slots if layers and layers[-1] in slots else {}


def empty_slot(module: nn.Module, traced: Trace) -> dict[str, Features]:
    """Return the identity that pooled features pass last, as after `model.fc = nn.Identity()`."""
    if len(traced.outputs) != 1 or not last_layers.is_pooled(traced.outputs[0]):
        return {}
    calls = _calls(module, traced)
    _, returned = calls[-1]
    paths = [path for path, _ in calls]
    for path, output in reversed(calls):
        part = module.get_submodule(path)
        is_empty = isinstance(part, nn.Identity) or (type(part) is nn.Sequential and not len(part))
        if is_empty and output is returned and paths.count(path) == 1:
            return {path: traced.outputs[0].shape[1:]}
    return {}


def _calls(module: nn.Module, traced: Trace) -> list[tuple[str, object]]:
    """Run the model, and return each module's path and output in the order in which they finish."""
    calls: list[tuple[str, object]] = []

    def record_call(path: str, part: nn.Module, inputs: object, output: object) -> None:
        calls.append((path, output))

    with ExitStack() as hooks:
        for path, part in module.named_modules():
            hooks.enter_context(part.register_forward_hook(partial(record_call, path)))
        trace(Model(module), input_shape(traced))
    return calls


def timm_model(module: nn.Module) -> Any:
    """The timm model that `module` is or wraps, or None."""
    return next(filter(is_timm, whole_modules(module)), None)


def is_headless_timm(module: nn.Module) -> bool:
    """Whether it is a timm model whose own `get_classifier` gives nothing with parameters."""
    own = timm_model(module)
    if own is None:
        return False
    stated = own.get_classifier()
    classifiers = stated if isinstance(stated, tuple) else (stated,)
    return all(isinstance(part, nn.Module) and not list(part.parameters()) for part in classifiers)
