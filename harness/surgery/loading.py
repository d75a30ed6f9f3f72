"""Load what fits from a checkpoint into a module, and account for everything."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from harness.checkpoint.load import is_bookkeeping, load_checkpoint
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import KERNEL_AXES, dims
from harness.surgery import rules
from harness.surgery.dataflow import Size, first_layers
from harness.surgery.editing import to_array
from harness.tracing.recording.model import stored_for, unwrapped

Dims = tuple[int, ...]


@dataclass
class LoadReport:
    """What became of each tensor, by key.

    A pair holds the checkpoint's shape and then the model's, which is None if it lacks the key.
    """

    loaded: dict[str, Dims] = field(default_factory=dict)
    adapted: dict[str, tuple[Dims, Dims]] = field(default_factory=dict)
    skipped: dict[str, tuple[Dims, Dims | None]] = field(default_factory=dict)
    missing: dict[str, Dims] = field(default_factory=dict)  # not in the checkpoint at all

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} tensors"]
        for key, (old, new) in self.adapted.items():
            lines.append(f"adapted {key}: {dims(old)} to {dims(new)}")
        for key, (stored, wanted) in self.skipped.items():
            reason = "not in the model" if wanted is None else f"the model has {dims(wanted)}"
            lines.append(f"skipped {key}: {dims(stored)}, {reason}")
        for key, shape in self.missing.items():
            lines.append(f"missing {key}: {dims(shape)}")
        return "\n".join(lines)


def load_matching(
    model: nn.Module,
    checkpoint: StrPath,
    *,
    entry: str | None = None,
    fill: str = "zeros",
    seed: int = 0,
    size: Size = None,
) -> LoadReport:
    """Load each tensor of the checkpoint whose key and shape match the model's.

    First convolutions with other input channels are adapted. What is skipped stays as it was.

    Args:
        model: The module to load into.
        checkpoint: The file to load from.
        entry: Which entry of the checkpoint holds the tensors, if it has several.
        fill: The kernels for new input channels, as for `set_input_channels`.
        seed: For `fill="normal"`.
        size: The width and height of an input, for a model that accepts no usual one.
    """
    module = unwrapped(model)
    own = module.state_dict()
    stored = stored_for(module, load_checkpoint(checkpoint, entry))
    first_kernels = _first_kernel_keys(module, size) if _channels_differ(stored, own) else []
    report = LoadReport()
    state = {}
    for key, tensor in stored.items():
        shape = tuple(tensor.shape)
        wanted = tuple(own[key].shape) if key in own else None
        if shape == wanted:
            state[key] = tensor
            report.loaded[key] = shape
        elif wanted and key in first_kernels and _same_but_for_channels(shape, wanted):
            kernel = rules.adapt_kernel(to_array(tensor), wanted[1], fill, None, seed)
            state[key] = torch.from_numpy(kernel)
            report.adapted[key] = (shape, wanted)
        elif not is_bookkeeping(key):
            report.skipped[key] = (shape, wanted)
    for key, tensor in own.items():
        if key not in stored and not is_bookkeeping(key):
            report.missing[key] = tuple(tensor.shape)
    if all(map(is_bookkeeping, state)):
        raise BadInput(
            f"{checkpoint}: no tensor fits the model. It has {listed([*stored], 3)}, and the model "
            f"{listed([*own], 3)}. Check the file, or choose another entry."
        )
    module.load_state_dict(state, strict=False)
    return report


def _channels_differ(stored: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    """Whether any convolution's kernel is stored for another number of input channels."""
    return any(
        tensor.ndim == KERNEL_AXES and key in own and own[key].shape[1:2] != tensor.shape[1:2]
        for key, tensor in stored.items()
    )


def _first_kernel_keys(module: nn.Module, size: Size) -> list[str]:
    """Return the keys of the kernels that read the image. This runs the model."""
    try:
        return [f"{path}.weight".lstrip(".") for path in first_layers(module, size)]
    except BadInput:
        return []  # they are then reported as skipped


def _same_but_for_channels(first: Dims, second: Dims) -> bool:
    return first[:1] == second[:1] and first[2:] == second[2:]
