"""Load what fits from a checkpoint into a module, and account for everything."""

from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from harness.checkpoint.load import is_bookkeeping, load_checkpoint
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import dims
from harness.surgery import rules
from harness.surgery.dataflow import Size, first_layers
from harness.surgery.editing import to_array
from harness.tracing.recording.model import stored_for, unwrapped

Dims = tuple[int, ...]


@dataclass
class LoadReport:
    """By key. A pair is the checkpoint's shape and then the model's, if it has the key."""

    loaded: dict[str, Dims] = field(default_factory=dict)
    adapted: dict[str, tuple[Dims, Dims]] = field(default_factory=dict)
    skipped: dict[str, tuple[Dims, Dims | None]] = field(default_factory=dict)
    missing: dict[str, Dims] = field(default_factory=dict)  # not in the checkpoint at all

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} tensors"]
        lines += [f"adapted {key}: {dims(a)} to {dims(b)}" for key, (a, b) in self.adapted.items()]
        for key, (a, b) in self.skipped.items():
            lines.append(
                f"skipped {key}: {dims(a)}, "
                + ("not in the model" if b is None else f"the model has {dims(b)}")
            )
        return "\n".join(lines + [f"missing {key}: {dims(a)}" for key, a in self.missing.items()])


def load_matching(
    model: nn.Module,
    checkpoint: StrPath,
    *,
    entry: str | None = None,
    fill: str = "zeros",
    seed: int = 0,
    size: Size = None,
) -> LoadReport:
    """First convolutions with other input channels are adapted. What is skipped stays as it was."""
    module = unwrapped(model)
    own, found = module.state_dict(), stored_for(module, load_checkpoint(checkpoint, entry))
    report, state = LoadReport(), {}
    firsts: list[str] = []
    if any(
        t.ndim == 4 and key in own and own[key].shape[1:2] != t.shape[1:2]
        for key, t in found.items()
    ):
        with suppress(BadInput):  # then they are reported as skipped
            firsts = [f"{path}.weight".lstrip(".") for path in first_layers(module, size)]
    for key, tensor in found.items():
        have, want = tuple(tensor.shape), tuple(own[key].shape) if key in own else None
        if have == want:
            state[key], report.loaded[key] = tensor, have
        elif want and key in firsts and (have[:1], have[2:]) == (want[:1], want[2:]):
            state[key] = torch.from_numpy(
                rules.refit_kernel(to_array(tensor), want[1], fill, None, seed)
            )
            report.adapted[key] = have, want
        elif not is_bookkeeping(key):
            report.skipped[key] = have, want
    report.missing = {
        k: tuple(t.shape) for k, t in own.items() if k not in found and not is_bookkeeping(k)
    }
    if all(map(is_bookkeeping, state)):
        raise BadInput(
            f"{checkpoint}: no tensor fits the model. It has {listed([*found], 3)}, and the model "
            f"{listed([*own], 3)}. Check the file, or choose another entry."
        )
    module.load_state_dict(state, strict=False)
    return report
