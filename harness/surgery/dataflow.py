"""Run a module, also as in training, and find its first layers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from harness.errors import BadInput
from harness.formats.layer import Shape
from harness.reference.module import Darknet
from harness.surgery.families import is_torchvision_detector
from harness.tracing.recording.model import Model, batch_norms, whole_modules
from harness.tracing.recording.record import Op, Trace, trace

Size = tuple[int, int] | None  # width and height of an input that the model accepts
_USUAL_SIDES = (224, 256, 299, 416, 128, 64, 32, 28)  # from ImageNet's models down to MNIST's
_RGB_CHANNELS = 3
_MOST_CHANNEL_GUESSES = 4  # each costs a run of the model at every size
# Words in the names of operations that treat all channels alike.
_CHANNEL_BLIND_OPS = ("pad", "pool", "upsample", "clone", "_to_copy", "mul", "div", "add", "sub")


def trace_on_accepted_input(model: nn.Module, size: Size) -> Trace:
    """Trace the model at `size`, or else on the first usual input that it accepts."""
    counts = [part.in_channels for part in model.modules() if isinstance(part, nn.Conv2d)]
    likeliest_first = dict.fromkeys([*counts[:1], _RGB_CHANNELS, *sorted(counts)])
    channels = list(likeliest_first)[:_MOST_CHANNEL_GUESSES]
    usual = [*_stated_sizes(model), *((side, side) for side in _USUAL_SIDES)]
    sizes = [size] if size else list(dict.fromkeys(usual))
    errors = []
    for width, height in sizes:
        for count in channels:
            try:
                return trace(Model(model), (count, height, width))
            except BadInput as error:
                errors.append(error)
    if size:
        raise errors[0]
    raise BadInput(f"The model runs on no usual image size. Pass size=(width, height). {errors[0]}")


def _stated_sizes(model: nn.Module) -> Iterator[tuple[int, int]]:
    """Yield the width and height that a loaded cfg or timm's settings ask for."""
    for part in whole_modules(model):
        if isinstance(part, Darknet):
            yield part.net.shape[2], part.net.shape[1]
        settings = getattr(part, "pretrained_cfg", None)
        if isinstance(settings, dict) and settings.get("fixed_input_size"):
            _, height, width = settings["input_size"]
            yield width, height


def input_shape(traced: Trace) -> Shape:
    _, channels, height, width = traced.image.shape
    return channels, height, width


@contextmanager
def as_in_training(module: nn.Module) -> Iterator[None]:
    """Make a trace take the branches that only training takes, and learn nothing from it."""
    norms = set(batch_norms(module))  # they would refuse a batch of one
    branching = [part for part in module.modules() if list(part.children()) and part not in norms]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]

    def switch(*_: object) -> None:  # a trace sets eval mode first, and restores each mode after
        for part in branching:
            part.training = True

    with module.register_forward_pre_hook(switch):
        try:
            yield
        finally:
            with torch.inference_mode():
                for buffer, saved in buffers:
                    buffer.copy_(saved)


def trace_training(module: nn.Module, size: Size) -> Trace | None:
    """Trace the model as in training. Returns None if it then needs more than an image."""
    with as_in_training(module), suppress(BadInput):
        return trace_on_accepted_input(module, size)
    return None


def weight_key(traced: Trace, op: Op) -> str:
    """Return the key in the state dict of a convolution's or a linear layer's kernel."""
    weight = op.args["weight" if op.name == "convolution" else "mat2"]
    key = traced.keys.get(weight.data_ptr(), "") if isinstance(weight, Tensor) else ""
    if not f".{key}".endswith(".weight"):
        raise BadInput(
            f"{op.place()}: its kernel is computed, not stored. Remove the parametrisation."
        )
    return key


def first_convolutions(traced: Trace) -> list[Op]:
    """Return the convolutions that read the image. Refuses what needs its channels before them."""
    reached = {traced.image.op}
    found = []
    for op in traced.ops:
        if not any(value.op in reached for value in op.inputs):
            continue
        if op.name == "convolution" and op.args["groups"] == 1 and not op.args["transposed"]:
            found.append(op)
            continue
        per_channel = any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in op.args.values())
        is_channel_blind = any(word in op.name for word in _CHANNEL_BLIND_OPS)
        if per_channel or len(op.inputs) > 1 or not is_channel_blind:
            raise BadInput(
                f"{op.place()}: {op.name} treats the image's channels one by one before the first "
                "convolution. Move it out of the model first."
            )
        reached.add(op)
    return found


def layer_path(traced: Trace, op: Op) -> str:
    """The module that owns an operation's kernel."""
    return weight_key(traced, op).removesuffix("weight").removesuffix(".")


def first_layers(module: nn.Module, size: Size) -> list[str]:
    """The paths of the convolutions that read the image."""
    if is_torchvision_detector(module):  # it normalises and batches the images before that
        return [f"backbone.{path}" for path in first_layers(module.get_submodule("backbone"), size)]
    traced = trace_on_accepted_input(module, size)
    paths = [layer_path(traced, op) for op in first_convolutions(traced)]
    if not paths:
        raise BadInput("Expected a convolution that reads the image, found none. Edit the model.")
    return list(dict.fromkeys(paths))
