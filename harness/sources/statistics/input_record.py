"""Hold the stated input scaling against the one that the checkpoint or the model records."""

from dataclasses import dataclass

import numpy as np

from harness.causes import Cause, Difference
from harness.sources.records.recorded_scaling import RecordedScaling, is_about
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import PLAIN, offer_scalings, scaling_options
from harness.sources.statistics.input_own_scaling import changes_only_range, own_scaling
from harness.sources.statistics.input_response import CLEARLY, EarlyLayers

_DECIMALS = 8  # of an advised value; a division leaves noise beyond them


@dataclass(frozen=True)
class RecordFinding:
    objection: Difference | None = None
    is_vouched_for: bool = False  # the user typed what the record says, which outweighs weak signs
    doubt: str | None = None  # such a sign, for the claim


def against_record(
    source: Source,
    request: SourceRequest,
    record: RecordedScaling,
    lacking: Scaling,
    looks_plain: bool,
) -> RecordFinding:
    """Object if the options are not those that the record and the evidence call for.

    Fine-tuning leaves timm's record as it was, but unusual images mislead the first batch norm. So
    where the two disagree, only typed options decide, and no advice is unconditional.
    `lacking` is the part of the stated scaling that the layers do not hold yet. `looks_plain` says
    that the first batch norm suggests plain 0..1, and the record does not.
    """
    stated = Scaling.stated(request, source.net.shape[0])
    wanted, wants_bgr = _called_for(source, request, record)
    agrees = is_about(wanted, stated) and wants_bgr == bool(request.bgr)
    if record.is_setting and record.bgr is None and not record.rescales:
        agrees = changes_only_range(stated)  # a mean of 0 and a deviation of 1 suit either range
    is_vouched_for = agrees and request.has_typed_scaling
    is_outdated = looks_plain and not (record.is_setting or stated.rescales)
    if (agrees or is_outdated) and not record.is_of_pretraining:
        return RecordFinding(is_vouched_for=is_vouched_for)

    early = EarlyLayers.of_stated(source, stated, lacking, request.images)
    misfit = early.misfit(stated)
    recorded_misfit = early.misfit(wanted)
    rivals = early.rivals_of(wanted)
    best = min(misfit, *rivals.values())

    def overrules(other: float) -> bool:
        """Say whether this misfit is clearly below the record's, and none is clearly below it."""
        return CLEARLY * other < recorded_misfit and other <= CLEARLY * best

    better = [name for name, other in rivals.items() if overrules(other)]
    if is_vouched_for:
        doubt = f"though the first batch norm fits {better[0]} better" if better else None
        return RecordFinding(is_vouched_for=True, doubt=doubt)
    fits_better = overrules(misfit) or (is_outdated and not better)
    if record.is_of_pretraining and request.has_typed_scaling and fits_better:
        return RecordFinding()

    found = f"{source.net.layers[0].place()}: {record.place}"
    options = _options(wanted, wants_bgr)
    if record.is_of_pretraining and (better or (is_outdated and not agrees)):
        sign = "fits another scaling clearly better" if better else f"suggests {PLAIN}"
        message = f"{found} describes its pretraining, and the first batch norm {sign}."
        fix = (
            "Pass what the training code did. These would fit: "
            f"{offer_scalings(better or [PLAIN], plain='--std 1')}. If it kept the recorded "
            f"scaling, pass {options}, since bright or faint images mislead the statistics. For "
            "any other scaling, add --trust-cfg."
        )
    elif agrees:
        return RecordFinding()
    elif looks_plain or (CLEARLY * best < recorded_misfit and wants_bgr == bool(request.bgr)):
        message = f"{found} has other input, though the first batch norm speaks against it."
        fix = (
            f"Look up what the training code did. If it followed the record, pass {options}. "
            "Otherwise pass its values and --trust-cfg."
        )
    else:
        message = f"{found} has other input."
        fix = f"Pass {options}. If you have since trained it on yours, pass --trust-cfg."
    return RecordFinding(Difference(Cause.NORMALISATION, 0, message, fix))


def _called_for(
    source: Source, request: SourceRequest, record: RecordedScaling
) -> tuple[Scaling, bool]:
    """Return the scaling and the --bgr that feed the network as recorded.

    They leave out what the module does itself.
    """
    module = source.binding.model.module if source.binding else None
    own = own_scaling(module, source.net.shape)
    wanted = record.scaling
    rest = wanted.before(own.scaling)
    if own.includes(wanted) or is_about(rest, Scaling.stated(request, source.net.shape[0])):
        wanted = rest
    is_fed_bgr = bool(request.bgr) != own.flips if record.bgr is None else record.bgr
    if is_fed_bgr and record.is_setting:  # the options are red first
        wanted = Scaling(wanted.mean[::-1], wanted.std[::-1])
    return wanted, is_fed_bgr != own.flips


def _options(scaling: Scaling, bgr: bool) -> str:
    """Return the options that state this input."""
    if changes_only_range(scaling):
        request = SourceRequest(std=(float(np.round(scaling.std[0], _DECIMALS)),))
    else:
        request = SourceRequest(mean=tuple(scaling.mean), std=tuple(scaling.std))
    options = scaling_options(request)
    if not request.mean:
        options += " and no --mean"
    return f"--bgr {options}" if bgr else options
