"""Find the input shape of a model that is exported, where the user does not state it."""

import math
from collections.abc import Iterator

import torch
from torch import nn

from harness.checkpoint.load import Checkpoint, plain_key
from harness.checkpoint.unpickle import attributes, small_array
from harness.errors import BadInput
from harness.formats.layer import COLOUR_CHANNELS, Shape, dims
from harness.sources.records.code_bases import fitting, joined_names
from harness.tracing.recording.model import Model, whole_modules

MAX_INPUT = 1 << 26  # values
_FOCUS_PIXELS = 4  # YOLOv5's first versions stack this many pixels before their first convolution
_MOST_IMAGE_CHANNELS = 4  # as in RGBA. More are taken for pixels that the model has stacked
_MOST_STRIDES = 8  # one for each head. A longer `stride` is something else
_MOST_DIMENSIONS = 3  # of a recorded size: channels, height and width

Size = tuple[int, int]  # width and height


def input_shape(
    module: nn.Module, checkpoint: Checkpoint | None, size: Size | None, channels: int | None
) -> tuple[Shape, list[str]]:
    """Return the shape, and a note on each value that the user did not give."""
    notes = []
    if size is None:
        size, origin = _default_size(module, checkpoint)
        notes.append(f"The input is {size[0]}x{size[1]}, {origin}. --size chooses another.")
    if channels is None:
        channels = _default_channels(module, size)
        if channels != COLOUR_CHANNELS:
            notes.append(f"The input's channels are {channels}, as the first convolution shows.")
    return _checked_shape(channels, size), notes


def _checked_shape(channels: int, size: Size) -> Shape:
    shape = int(channels), int(size[1]), int(size[0])
    if min(shape) < 1 or math.prod(shape) > MAX_INPUT:
        raise BadInput(
            f"Expected an input of 1 to {MAX_INPUT:,} values, found {dims(shape)}. Pass another "
            "--size or --channels."
        )
    return shape


def _default_size(module: nn.Module, checkpoint: Checkpoint | None) -> tuple[Size, str]:
    """Return the recorded size, or else the code base's usual one, and where it came from."""
    for record, size in _recorded_sizes(module, checkpoint):
        if size:
            return size, f"from {record}"
    keys = [plain_key(key) for key in module.state_dict()]
    bases = fitting(keys, checkpoint.top if checkpoint else {})
    usual_sides = {base.usual_size for base in bases}
    side = usual_sides.pop() if len(usual_sides) == 1 else 0
    if side:
        return (side, side), f"the default of {joined_names(bases)}, since no size is recorded"
    where = checkpoint.path if checkpoint else "The model"
    raise BadInput(
        f"{where} does not record the size of its input. Pass the width and height that it was "
        "trained at, such as --size 224x224."
    )


def _recorded_sizes(
    module: nn.Module, checkpoint: Checkpoint | None
) -> Iterator[tuple[str, Size | None]]:
    """Yield each place that may record a size, with what it holds, the most trusted first."""
    top = checkpoint.top if checkpoint else {}
    for entry in ("train_args", "opt"):  # ultralytics' and YOLOv5's
        size = _size(attributes(top.get(entry)).get("imgsz"))
        yield f"the checkpoint's {entry}", size and _in_whole_cells(size, module)
    for part in whole_modules(module):
        pretraining = attributes(vars(part).get("pretrained_cfg"))
        yield "the model's pretrained_cfg", _size(pretraining.get("input_size"))


def _size(record: object) -> Size | None:
    """Read a size from one side, or from a shape that ends in height and width."""
    sides = small_array(record, _MOST_DIMENSIONS)
    if sides is None or not ((sides >= 1) & (sides <= MAX_INPUT)).all():
        return None
    height_and_width = sides.ravel()[-2:]
    return int(height_and_width[-1]), int(height_and_width[0])


def _in_whole_cells(size: Size, module: nn.Module) -> Size:
    """Round up to the coarsest stride, as training does with the `imgsz` that it records."""
    strides = small_array(vars(module).get("stride"), _MOST_STRIDES)
    if strides is None or not 1 <= strides.max() <= MAX_INPUT:
        return size
    cell = int(strides.max())
    return math.ceil(size[0] / cell) * cell, math.ceil(size[1] / cell) * cell


def _default_channels(module: nn.Module, size: Size) -> int:
    """Find the number of channels that the model runs on.

    The convolution that is declared first need not get the image as it is, so it only suggests what
    to try.
    """
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    if first is None or first.in_channels == COLOUR_CHANNELS:
        return COLOUR_CHANNELS
    for channels in (COLOUR_CHANNELS, first.in_channels, first.in_channels // _FOCUS_PIXELS):
        if _runs(module, channels, size):
            return channels
    # None of them runs. Tracing will explain why, on the likeliest.
    return first.in_channels if first.in_channels <= _MOST_IMAGE_CHANNELS else COLOUR_CHANNELS


def _runs(module: nn.Module, channels: int, size: Size) -> bool:
    try:
        Model(module)(torch.zeros(1, *_checked_shape(channels, size)))
    except Exception:  # the model's own, of any kind
        return False
    return True
