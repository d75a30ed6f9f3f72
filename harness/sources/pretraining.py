"""Decide whether timm's record of the input scaling still describes a model.

`pretrained_cfg` says how the model was pretrained. Fine-tuning with another Normalize leaves it as
it was, so it is applied unasked to a model with new classes only if a batch norm confirms it.
"""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import BadInput
from harness.sources.records.recorded_scaling import RecordedScaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import offer_scalings
from harness.sources.statistics.input_response import CLEARLY, EarlyLayers

# Misfits are those of `EarlyLayers.misfit`. They were measured at 64, 96 and 224 pixels, on timm's
# resnet18.a1_in1k and resnet50.a1_in1k and on two fine-tuned copies of the former.
_GOOD_MISFIT = 0.5  # the right scaling left 0.18 to 0.36, and wrong ones at least 0.61


def require_current_record(
    source: Source, record: RecordedScaling, file: str, images: Sequence[Path]
) -> None:
    """Ask for --mean and --std if the model may have been trained with others since.

    `source` was read with the recorded scaling, so its layers apply that.
    """
    if not record.is_of_pretraining or not _has_other_classes(source, record):
        return
    early = EarlyLayers(source, built_in=record.scaling, images=images)
    misfit = early.misfit(record.scaling)
    rivals = early.rivals_of(record.scaling)
    close = [name for name, other in rivals.items() if other <= CLEARLY * misfit]
    if misfit < _GOOD_MISFIT and not close:
        return
    others = offer_scalings(close) or "its own --mean and --std"
    raise BadInput(
        f"{file}: {record} describe its pretraining, but the model no longer has those "
        f"{record.classes} classes, and no batch norm confirms that it kept the scaling. If your "
        f"training code used them too, pass {record.options}. Otherwise pass --trust-cfg and what "
        f"it did: {others}."
    )


def _has_other_classes(source: Source, record: RecordedScaling) -> bool:
    """The outputs tell, since assigning a new classifier leaves `num_classes` as it was."""
    counts = [layer.shape[0] for layer in source.net.outputs]
    return bool(record.classes) and record.classes not in counts
