"""What the user said about PyTorch's side."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import BadInput, inapplicable
from harness.files import StrPath

if TYPE_CHECKING:  # it needs torch, which a .weights file can do without
    from harness.tracing.recording.model import ModelSource


@dataclass(frozen=True)
class SourceRequest:
    checkpoint: StrPath | None = None
    model: "ModelSource | None" = None
    code: StrPath | None = None  # the folder that a pickled model's classes are in
    entry: str | None = None  # which of the checkpoint's models to take, such as "ema"
    mapping: StrPath | None = None
    bn_eps: float | None = None
    trust_cfg: bool = False
    mean: tuple[float, ...] = ()  # in the order of darknet's channels: red, green, blue
    std: tuple[float, ...] = ()
    is_scaling_recorded: bool = False  # `mean` and `std` are the model's record, and not typed
    bgr: bool | None = None  # None where the user did not say
    images: tuple[Path, ...] = ()  # the user's own, if any
    may_add_layers: bool = False  # we write the weights, so we can write another cfg for them
    is_template: bool = False  # the checkpoint is only there for its keys

    def __post_init__(self) -> None:
        if self.bn_eps is not None and not 0 < self.bn_eps < 1:
            raise BadInput(
                f"Expected --bn-eps above 0 and below 1, such as 1e-5, found {self.bn_eps}."
            )
        if self.entry is not None and not self.checkpoint:
            inapplicable("there is no checkpoint to choose a model from", entry=self.entry)
        if self.model is not None:
            inapplicable("--model already builds the model", code=self.code)
        if not self.checkpoint:
            inapplicable("there is no checkpoint to rebuild a model from", code=self.code)

    @property
    def names_a_module(self) -> bool:
        return self.model is not None or self.code is not None

    @property
    def has_typed_scaling(self) -> bool:
        return bool(self.mean or self.std) and not self.is_scaling_recorded

    def refuse_options(self, reason: str) -> None:
        """Refuse the options that describe a checkpoint or a model, in a run that has neither."""
        inapplicable(
            reason,
            mapping=self.mapping,
            bn_eps=self.bn_eps,
            mean=self.mean,
            std=self.std,
            bgr=self.bgr or None,
        )
