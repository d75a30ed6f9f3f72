"""Hold the stated input scaling against the one that the checkpoint or the model records."""

import numpy as np

from harness.causes import Cause, Difference
from harness.sources.records.recorded_scaling import RecordedScaling, is_about
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import offer_scalings, scaling_options
from harness.sources.statistics.input_own_scaling import changes_only_range, own_scaling
from harness.sources.statistics.input_response import CLEARLY, EarlyLayers

_DECIMALS = 8  # of an advised value; a division leaves noise beyond them


def against_record(
    source: Source,
    request: SourceRequest,
    record: RecordedScaling,
    lacking: Scaling,
    is_outdated: bool,
) -> Difference | None:
    """Return a difference if the options are not those that the record and the evidence call for.

    Fine-tuning leaves timm's record as it was, so the first batch norm can overrule that one.
    `lacking` is the part of the stated scaling that the layers do not hold yet. `is_outdated`
    says that other evidence already favours the stated scaling.
    """
    stated = Scaling.stated(request, source.net.shape[0])
    wanted, wants_bgr = _called_for(source, request, record)
    agrees = is_about(wanted, stated) and wants_bgr == bool(request.bgr)
    if record.is_setting and record.bgr is None and not record.rescales:
        agrees = changes_only_range(stated)  # a mean of 0 and a deviation of 1 suit either range
    if (agrees or is_outdated) and not record.is_of_pretraining:
        return None

    early = EarlyLayers.of_stated(source, stated, lacking)
    misfit = early.misfit(stated)
    recorded_misfit = early.misfit(wanted)
    rivals = early.rivals_of(wanted)
    best = min(misfit, *rivals.values())

    def overrules(other: float) -> bool:
        """Say whether this misfit is clearly below the record's, and none is clearly below it."""
        return CLEARLY * other < recorded_misfit and other <= CLEARLY * best

    if record.is_of_pretraining and overrules(misfit):
        return None
    better = offer_scalings(name for name, other in rivals.items() if overrules(other))
    found = f"{source.net.layers[0].place()}: {record.place}"
    if better and record.is_of_pretraining:
        message = (
            f"{found} describes its pretraining, and the first batch norm fits another scaling "
            "clearly better."
        )
        fix = (
            f"Pass what the training code did. These would fit: {better}. If the statistics "
            "mislead, --trust-cfg overrides them."
        )
    elif agrees or is_outdated:
        return None
    elif CLEARLY * best < recorded_misfit and wants_bgr == bool(request.bgr):
        message = f"{found} has other input, though the first batch norm speaks against it."
        fix = (
            f"Look up what the training code did. If it followed the record, pass "
            f"{_options(wanted, wants_bgr)}. Otherwise pass its values and --trust-cfg."
        )
    else:
        message = f"{found} has other input."
        fix = (
            f"Pass {_options(wanted, wants_bgr)}. If you have since trained it on yours, pass "
            "--trust-cfg."
        )
    return Difference(Cause.NORMALISATION, 0, message, fix)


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
