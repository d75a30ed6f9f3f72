"""Hold the stated input scaling against what the first batch norm remembers of the training."""

from collections.abc import Iterator

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.statistics import SIGNIFICANT
from harness.checkpoint.training_input import TrainingInput, training_inputs
from harness.facts import Basis, Fact
from harness.sources.records.recorded_scaling import recorded_scaling
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.input_response import EarlyLayers

SLACK = 0.01  # on a mean colour in 0..1: the kernels move on while the statistics are gathered
DEVIATION_SLACK = 1.15  # a factor, for the same reason
BLUISH = 0.02  # blue above red. Nine models trained on photographs have red ahead by 0.05 or more
PHOTOGRAPH = (0.47, 0.45, 0.41)  # the mean colour that those models remember
PHOTOGRAPH_FLOOR = 0.2  # and their usual floor for the deviation
ORDINARY = (0.15, 0.65)  # the brightness of ordinary images in 0..1
NARROW_STD = 1 / 3  # a --std below this spreads ordinary images well beyond 0..1
CLEAR_MISFIT = 1.0  # as `EarlyLayers.misfit` gives it

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_BYTE = (0.00392157,)
# What training code commonly does.
_IMAGENET = "ImageNet's mean and deviation"
_HABITS = {
    "plain 0..1": SourceRequest(),
    "0..255": SourceRequest(std=_BYTE),
    _IMAGENET: SourceRequest(mean=_IMAGENET_MEAN, std=(0.229, 0.224, 0.225)),
    "-1..1": SourceRequest(mean=(0.5,), std=(0.5,)),
    "0..255 less ImageNet's mean": SourceRequest(mean=_IMAGENET_MEAN, std=_BYTE),
    "-0.5..0.5": SourceRequest(mean=(0.5,)),
}


def weigh_input_range(
    source: Source, request: SourceRequest, lacking: Scaling, may_ask: bool = True
) -> None:
    """`lacking` is the part of the stated scaling that the layers do not hold yet.

    A lone .weights file takes no options, so without `may_ask` weak evidence is only noted.
    """
    if any(found.cause == Cause.NORMALISATION for found in source.differences):
        return  # the cfg lacks the model's own normalisation, so its layers tell nothing
    stated = Scaling.stated(request, source.net.shape[0])
    images = [_undone(seen, lacking) for seen in training_inputs(source.net, source.params)]
    objection = _objection(source, images, stated, may_ask) if images else None
    objection = _against_record(source, stated, images) or objection
    if objection and not request.trust_cfg:
        source.differences.append(objection)
        return
    doubt = "against the model's own evidence" if objection else ""
    if not objection and images and _is_bluish(images[0]):
        if may_ask and request.bgr is None and not request.trust_cfg:
            source.questions.append(_which_order(source, images[0]))
        doubt = "though the first batch norm suggests the other colour order"
    if not images and not (request.mean or request.std) and (sign := _other_signs(source, stated)):
        if may_ask and not request.trust_cfg:
            source.questions.append(f"{sign} If it was trained on plain 0..1, pass --std 1.")
        doubt = "though the first layers suggest another"
    _claim(source, request, bool(images), doubt)


def _against_record(
    source: Source, stated: Scaling, images: list[TrainingInput]
) -> Difference | None:
    record = recorded_scaling(source)
    if not record or np.allclose([record.mean, record.std], [stated.mean, stated.std], SLACK):
        return None
    is_outdated = max(record.std) < NARROW_STD and images and _looks_plain(images[0])
    if is_outdated and not stated.rescales:
        return None
    options = _options(SourceRequest(mean=record.mean, std=record.std))
    message = f"{source.net.layers[0].place()}: the model's `{record.attribute}` has other input."
    fix = f"Pass {options}. If you have since trained it on yours, pass --trust-cfg."
    return Difference(Cause.NORMALISATION, 0, message, fix)


def _other_signs(source: Source, plain: Scaling) -> str:
    """For a network whose first layer has no batch norm. Empty if nothing speaks against 0..1."""
    if _is_torchvisions(source):
        return (
            "The model is torchvision's, whose weights are trained on normalised images, and no "
            f"batch norm shows its input. Pass what the training code did: {_offer(_IMAGENET)}."
        )
    early = EarlyLayers(source)
    if sign := early.faint_response(plain):
        return f"{sign}, as in a model for 0..255. For that, pass --std {_BYTE[0]}."
    if (own := early.misfit(plain)) is None or own < CLEAR_MISFIT:
        return ""
    misfits = {name: early.misfit(scaling) or 0.0 for name, scaling in _habits(source.net.shape[0])}
    better = [name for name in sorted(misfits, key=misfits.__getitem__) if misfits[name] < own / 2]
    if not better:
        return ""
    return (
        f"{source.net.file}: the first batch norm fits photographs much better with other input "
        f"than 0..1. Pass what the training code did: {'; '.join(map(_offer, better))}."
    )


def _is_torchvisions(source: Source) -> bool:
    """Such as AlexNet, VGG or SqueezeNet, with three channels and no scaling of its own."""
    libraries = {type(module).__module__.partition(".")[0] for module in source.whole_modules}
    norms = [params for params in source.params.values() if params.normalised]
    scales_itself = not source.params[source.net.weighted[0].index].keys
    return "torchvision" in libraries and source.net.shape[0] == 3 and not (norms or scales_itself)


def _habits(channels: int) -> Iterator[tuple[str, Scaling]]:
    for name, habit in _HABITS.items():
        if max(len(habit.mean), len(habit.std)) in (0, 1, channels):
            yield name, Scaling.stated(habit, channels)


def _offer(name: str) -> str:
    return f"{_options(_HABITS[name]) or 'no option'} ({name})"


def _undone(seen: TrainingInput, scaling: Scaling) -> TrainingInput:
    return seen.mapped(scaling.std, scaling.mean)


def _is_possible(images: TrainingInput) -> bool:
    """Values in 0..1 with a mean of m deviate by at most sqrt(m · (1 − m))."""
    slack = SIGNIFICANT * images.error + SLACK
    if (images.colour + slack < 0).any() or (images.colour - slack > 1).any():
        return False
    mean = min(float((images.colour + slack).max()), 0.5)  # padding can darken a brighter one
    return bool(images.deviation <= DEVIATION_SLACK * np.sqrt(mean * (1 - mean)))


def _is_bluish(images: TrainingInput) -> bool:
    if len(images.colour) != 3:
        return False
    blue_less_red = np.array([-1, 0, 1])
    error = np.sqrt(abs(blue_less_red @ images.covariance @ blue_less_red))
    return bool(images.colour @ blue_less_red > max(BLUISH, SIGNIFICANT * error))


def _objection(
    source: Source, images: list[TrainingInput], stated: Scaling, takes_options: bool
) -> Difference | None:
    """`images` are the training images, if the stated scaling is right."""
    fed = images[0].mapped(1 / stated.std, -stated.mean / stated.std)
    found = (
        f"{source.net.layers[0].place()}: the first batch norm was trained on input with a mean of "
        f"{_numbers(fed.colour, 2)} and a deviation of at least {fed.deviation:.2g}"
    )
    if not any(map(_is_possible, images)):
        stated_as = "these --mean and --std" if stated.rescales else "darknet's 0..1"
        message = f"{found}, which no image gives with {stated_as}."
        how = "Pass" if takes_options else "Convert the checkpoint again, and pass"
        fix = f"{how} what the training code did to an image in 0..1. {_fitting_habits(fed)}"
    elif stated.std.max() < NARROW_STD and _looks_plain(fed):
        message = f"{found}. That is plain 0..1, and not what these --mean and --std give."
        fix = "Leave them out."
    else:
        return None
    fix += " If the statistics mislead, --trust-cfg overrides them."
    return Difference(Cause.NORMALISATION, 0, message, fix)


def _looks_plain(fed: TrainingInput) -> bool:
    slack = SIGNIFICANT * fed.error
    darkest, brightest = ORDINARY
    ordinary = (fed.colour - slack > darkest).all() and (fed.colour + slack < brightest).all()
    return bool(ordinary) and _is_possible(fed)


def _fitting_habits(fed: TrainingInput) -> str:
    """The common scalings under which the training images were possible, and not nearly blank."""
    fitting = []
    for name, scaling in _habits(len(fed.colour)):
        images = _undone(fed, scaling)
        if _is_possible(images) and images.deviation > SLACK:
            fitting.append((_unlike_photographs(images), _offer(name)))
    if not fitting:
        return "The options are --mean and --std."
    fitting.sort(key=lambda entry: entry[0])
    return f"These would fit: {'; '.join(text for _, text in fitting)}."


def _unlike_photographs(images: TrainingInput) -> float:
    colour = PHOTOGRAPH if len(images.colour) == len(PHOTOGRAPH) else np.mean(PHOTOGRAPH)
    return float(np.abs(images.colour - colour).max()) + abs(images.deviation - PHOTOGRAPH_FLOOR)


def _which_order(source: Source, images: TrainingInput) -> str:
    return (
        f"{source.net.layers[0].place()}: expected more red than blue in the training images, as "
        f"in photographs, but the first batch norm shows a mean of {_numbers(images.colour, 2)}. "
        "If the training code read BGR, as OpenCV does, pass --bgr. If its images really were "
        "bluish, pass --rgb."
    )


def _claim(source: Source, request: SourceRequest, has_evidence: bool, doubt: str) -> None:
    order = "BGR" if request.bgr else "RGB"
    value = f"{order} with {_options(request)}" if _options(request) else f"{order} in 0..1"
    given = request.mean or request.std or request.bgr is not None
    if doubt and request.trust_cfg:
        source.claim(Fact.INPUT_SCALING, Basis.GIVEN, f"{value}, by --trust-cfg, {doubt}")
        return
    support = "which fits the first batch norm" if has_evidence else "which no batch norm confirms"
    basis = Basis.GIVEN if given else Basis.GUESSED
    source.claim(Fact.INPUT_SCALING, basis, f"{value}, {doubt or support}")


def _options(request: SourceRequest) -> str:
    values = {"--mean": request.mean, "--std": request.std}
    return " ".join(f"{name} {_numbers(given, 6)}" for name, given in values.items() if given)


def _numbers(values: np.ndarray | tuple[float, ...], digits: int) -> str:
    return ",".join(f"{float(f'{value:.{digits}g}'):g}" for value in values)
