"""Hold the stated input scaling against what the first batch norm remembers of the training.

Two estimates appear here. The *fed* input is what the model got, after its scaling. The *images*
are what that was before the scaling, so under the right scaling they are possible images in 0..1.
"""

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.misfit import SIGNIFICANT
from harness.checkpoint.training_input import TrainingInput, training_inputs
from harness.facts import Basis, Fact
from harness.formats.layer import COLOUR_CHANNELS
from harness.sources.records.recorded_scaling import recorded_scaling
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import (
    BYTE_STD,
    comma_separated,
    common_scalings,
    offer_scalings,
    scaling_options,
)
from harness.sources.statistics.input_record import RecordFinding, against_record
from harness.sources.statistics.input_signs import later_objection, sign_of_other_input

# The kernels move on while the statistics are gathered, so the estimates are a little off.
COLOUR_SLACK = 0.01  # on a mean colour in 0..1
DEVIATION_SLACK = 1.15  # a factor
BLANK_DEVIATION = 0.01  # a scaling under which the images vary less is not offered

# Nine models that were trained on photographs have red ahead of blue by 0.05 or more.
MAX_BLUE_LEAD = 0.02
PHOTOGRAPH_COLOUR = (0.47, 0.45, 0.41)  # the mean colour that those models remember
PHOTOGRAPH_MIN_DEVIATION = 0.2  # and their usual floor for the deviation
ORDINARY_BRIGHTNESS = (0.15, 0.65)  # the range of the mean, for ordinary images in 0..1
NARROW_STD = 1 / 3  # a --std below this spreads ordinary images well beyond 0..1

_SHOWN_DIGITS = 2  # of an estimate


def examine_input_range(
    source: Source, request: SourceRequest, lacking: Scaling, may_ask: bool = True
) -> None:
    """Claim the input scaling, or record the evidence against it as a difference or a question.

    `lacking` is the part of the stated scaling that the layers do not hold yet. A lone .weights
    file takes no options, so without `may_ask` weak evidence is only noted.
    """
    if any(found.cause == Cause.NORMALISATION for found in source.differences):
        return  # the cfg lacks the model's own normalisation, so its layers tell nothing
    stated = Scaling.stated(request, source.net.shape[0])
    fed_inputs = training_inputs(source.net, source.unfused_params)
    estimates = [_before(lacking, fed) for fed in fed_inputs]
    record = recorded_scaling(source)
    finding = RecordFinding()
    if record:
        looks_plain = _looks_plain(record.scaling, stated, estimates)
        finding = against_record(source, request, record, lacking, looks_plain)
    objection = finding.objection or _against_statistics(
        source, stated, estimates, may_ask, finding.is_vouched_for
    )
    if stated.rescales and not (objection or estimates):
        objection = later_objection(source, stated, lacking)
    if objection and not request.trust_cfg:
        source.differences.append(objection)
        return

    doubt = "against the model's own evidence" if objection else finding.doubt
    if not doubt and _looks_plain(stated, stated, estimates):
        doubt = "though the first batch norm suggests plain 0..1"
    question = None
    setting = record if record and record.is_setting else None
    states_scaling = request.mean or request.std
    if estimates and not objection and _is_bluish(estimates[0]):
        doubt = "though the first batch norm suggests the other colour order"
        if request.bgr is None and not (record and record.bgr is not None):
            question = _colour_order_question(source, estimates[0])
    elif not (estimates or states_scaling) and (sign := sign_of_other_input(source, stated)):
        doubt = "though the first layers suggest another"
        question = f"{sign} If it was trained on plain 0..1, pass --std 1."
    if question and may_ask and not request.trust_cfg:
        source.questions.append(question)
    support = "which fits the first batch norm" if estimates else "which no batch norm confirms"
    if setting:
        support = f"which agrees with {setting.place}"
    _claim(source, request, support, doubt)


def _before(scaling: Scaling, fed: TrainingInput) -> TrainingInput:
    """Return the images that this scaling would turn into the fed input."""
    return fed.scaled(scaling.std, scaling.mean)


def _fed(stated: Scaling, images: TrainingInput) -> TrainingInput:
    """Return what this scaling makes of the images."""
    return images.scaled(1 / stated.std, -stated.mean / stated.std)


def _looks_plain(scaling: Scaling, stated: Scaling, estimates: list[TrainingInput]) -> bool:
    """Say whether `scaling` is narrow, though the model seems to have been fed plain 0..1.

    Bright images with little contrast give the same statistics under the narrow scaling.
    """
    if not estimates or scaling.std.max() >= NARROW_STD:
        return False
    return _looks_unscaled(_fed(stated, estimates[0]))


def _against_statistics(
    source: Source,
    stated: Scaling,
    estimates: list[TrainingInput],
    takes_options: bool,
    is_vouched_for: bool,
) -> Difference | None:
    """Return a difference if the images are impossible, or if the model was fed unscaled ones.

    The latter is only a sign, which does not count if the stated scaling `is_vouched_for`.
    """
    if not estimates:
        return None
    fed = _fed(stated, estimates[0])
    found = (
        f"{source.net.layers[0].place()}: the first batch norm was trained on input with a mean of "
        f"{comma_separated(fed.colour, _SHOWN_DIGITS)} and a deviation of at least "
        f"{fed.min_deviation:.2g}"
    )
    if not any(map(_is_possible, estimates)):
        stated_as = "these --mean and --std" if stated.rescales else "darknet's 0..1"
        message = f"{found}, which no image gives with {stated_as}."
        how = "Pass" if takes_options else "Convert the checkpoint again, and pass"
        fix = f"{how} what the training code did to an image in 0..1. {_offer_possible(fed)}"
    elif _looks_plain(stated, stated, estimates) and not is_vouched_for:
        message = f"{found}. That is plain 0..1, and not what these --mean and --std give."
        fix = "Leave them out."
    elif np.allclose(stated.std, BYTE_STD) and estimates[0].min_deviation < BLANK_DEVIATION:
        message = f"{found}. In 0..255, such images would be blank."
        fix = f"Pass what the training code did to an image in 0..1. {_offer_possible(fed)}"
    else:
        return None
    fix += " If the statistics mislead, --trust-cfg overrides them."
    return Difference(Cause.NORMALISATION, 0, message, fix)


def _is_possible(images: TrainingInput) -> bool:
    """Say whether values in 0..1 can have this mean and deviation.

    With a mean of m they deviate by at most sqrt(m · (1 − m)), which is largest at m = 0.5.
    """
    slack = SIGNIFICANT * images.standard_error + COLOUR_SLACK
    if (images.colour + slack < 0).any() or (images.colour - slack > 1).any():
        return False
    mean = min(float((images.colour + slack).max()), 0.5)  # padding can darken a brighter image
    return bool(images.min_deviation <= DEVIATION_SLACK * np.sqrt(mean * (1 - mean)))


def _looks_unscaled(estimate: TrainingInput) -> bool:
    """Say whether this is clearly what ordinary images in 0..1 give."""
    slack = SIGNIFICANT * estimate.standard_error
    darkest, brightest = ORDINARY_BRIGHTNESS
    is_ordinary = (estimate.colour - slack > darkest) & (estimate.colour + slack < brightest)
    return bool(is_ordinary.all()) and _is_possible(estimate)


def _offer_possible(fed: TrainingInput) -> str:
    """Offer the common scalings that could give the fed input, the likeliest first."""
    distances = {}
    for name, scaling in common_scalings(len(fed.colour)).items():
        images = _before(scaling, fed)
        if _is_possible(images) and images.min_deviation > BLANK_DEVIATION:
            distances[name] = _distance_from_photographs(images)
    if not distances:
        return "The options are --mean and --std."
    return f"These would fit: {offer_scalings(sorted(distances, key=distances.__getitem__))}."


def _distance_from_photographs(images: TrainingInput) -> float:
    is_rgb = len(images.colour) == len(PHOTOGRAPH_COLOUR)
    usual_colour = PHOTOGRAPH_COLOUR if is_rgb else np.mean(PHOTOGRAPH_COLOUR)
    colour_gap = float(np.abs(images.colour - usual_colour).max())
    return colour_gap + abs(images.min_deviation - PHOTOGRAPH_MIN_DEVIATION)


def _is_bluish(images: TrainingInput) -> bool:
    """Say whether the mean colour has clearly more blue than red, which is a sign of BGR."""
    if len(images.colour) not in (COLOUR_CHANNELS, COLOUR_CHANNELS + 1):  # as OpenCV reads them
        return False
    blue_less_red = np.array([-1, 0, 1, 0])[: len(images.colour)]
    standard_error = np.sqrt(abs(blue_less_red @ images.covariance @ blue_less_red))
    return bool(images.colour @ blue_less_red > max(MAX_BLUE_LEAD, SIGNIFICANT * standard_error))


def _colour_order_question(source: Source, images: TrainingInput) -> str:
    colour = comma_separated(images.colour, _SHOWN_DIGITS)
    return (
        f"{source.net.layers[0].place()}: expected more red than blue in the training images, as "
        f"in photographs, but the first batch norm shows a mean of {colour}. "
        "If the training code read BGR, as OpenCV does, pass --bgr. If its images really were "
        "bluish, pass --rgb."
    )


def _claim(source: Source, request: SourceRequest, support: str, doubt: str | None) -> None:
    order = "BGR" if request.bgr else "RGB"
    options = scaling_options(request)
    value = f"{order} with {options}" if options else f"{order} in 0..1"
    if doubt and request.trust_cfg:
        source.claim(Fact.INPUT_SCALING, Basis.GIVEN, f"{value}, by --trust-cfg, {doubt}")
        return
    is_given = options or request.bgr is not None
    basis = Basis.GIVEN if is_given else Basis.GUESSED
    source.claim(Fact.INPUT_SCALING, basis, f"{value}, {doubt or support}")
