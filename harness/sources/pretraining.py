"""Decide whether timm's record of the input scaling still describes a model.

`pretrained_cfg` says how the model was pretrained. Fine-tuning with another Normalize leaves it as
it was, so it is compared with what the first batch norm remembers.
"""

import numpy as np

from harness.errors import BadInput
from harness.sources.records.recorded_scaling import PRETRAINING_RECORD, RecordedScaling
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import offer_scalings
from harness.sources.statistics.input_response import EarlyLayers

# Misfits are those of `EarlyLayers.misfit`. They were measured at 64, 96 and 224 pixels, on timm's
# resnet18.a1_in1k and resnet50.a1_in1k and on two fine-tuned copies of the former.
_GOOD_MISFIT = 0.5  # the right scaling left 0.18 to 0.36, and wrong ones at least 0.61
_CLEARLY = 1.5  # the best wrong scaling left at least 1.9 times as much as the right one


def require_current_record(source: Source, record: RecordedScaling, file: str) -> None:
    """Ask for --mean and --std if the model may have been trained with others since.

    `source` was read with the recorded scaling, so its layers apply that.
    """
    if record.attribute != PRETRAINING_RECORD:
        return
    recorded = Scaling(np.array(record.mean), np.array(record.std))
    early = EarlyLayers(source, built_in=recorded)
    misfit = early.misfit(recorded)
    rivals = early.rivals_of(recorded)
    better = [name for name, other in rivals.items() if _CLEARLY * other < misfit]
    if better:
        reason = "the first batch norm fits another scaling clearly better"
        raise BadInput(_question(file, record, reason, better))

    close = [name for name, other in rivals.items() if other <= _CLEARLY * misfit]
    is_confirmed = misfit < _GOOD_MISFIT and not close
    if _has_other_classes(source, record) and not is_confirmed:
        reason = (
            f"the model no longer has those {record.classes} classes, and no batch norm confirms "
            "that it kept the scaling"
        )
        raise BadInput(_question(file, record, reason, close))


def _has_other_classes(source: Source, record: RecordedScaling) -> bool:
    """The outputs tell, since assigning a new classifier leaves `num_classes` as it was."""
    counts = [layer.shape[0] for layer in source.net.outputs]
    return bool(record.classes) and record.classes not in counts


def _question(file: str, record: RecordedScaling, reason: str, rivals: list[str]) -> str:
    others = offer_scalings(rivals) or "its own --mean and --std"
    return (
        f"{file}: {record} describe its pretraining, but {reason}. If your training code used "
        f"them too, pass {record.options}. Otherwise pass --trust-cfg and what it did: {others}."
    )
