"""Everything that `adapt` was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.files import StrPath
from harness.forks.fork import Fork
from harness.sources.request import SourceRequest


@dataclass(frozen=True)
class AdaptRequest:
    """The arguments of `harness.adapt`, which documents them."""

    source: SourceRequest  # here its checkpoint may be a .weights file too
    cfg: StrPath
    output: StrPath
    channels: int | None
    fill: str
    channel_order: list[int] | None
    keep_classes: Sequence[int | str] | None
    classes: int | None
    names: StrPath | None
    new_names: Sequence[str]
    layers: list[int] | None
    cutoff: int | None
    into: StrPath | None
    rest: SourceRequest | None
    target: Fork | None
    for_training: bool  # darknet must be able to train the files, which is the default
    will_be_trained: bool  # the user asked for that, so the files need not work as they are
    seed: int

    @property
    def changes_channels(self) -> bool:
        return self.channels is not None or self.channel_order is not None

    @property
    def changes_classes(self) -> bool:
        return self.keep_classes is not None or self.classes is not None or bool(self.new_names)

    @property
    def refers_to_indices(self) -> bool:
        """Whether an option counts on the cfg's layer numbers, so that no layer may be added."""
        return self.layers is not None or self.cutoff is not None or bool(self.into or self.rest)

    @property
    def is_partial(self) -> bool:
        """Whether the file ends at the cutoff, as one from `darknet partial` does."""
        is_readable = not self.target or self.target.reads_partial_weights
        return self.cutoff is not None and is_readable and not self.rest

    @property
    def inputs(self) -> list[StrPath | None]:
        """The files that it names."""
        rest = self.rest.checkpoint if self.rest else None
        return [self.source.checkpoint, self.cfg, self.into, rest, self.source.mapping]
