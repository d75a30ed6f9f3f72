"""The input scalings that training code commonly uses, and the options that state them."""

from collections.abc import Iterable

from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling

BYTE_STD = 0.00392157  # 1 / 255, as the user would type it
PLAIN = "plain 0..1"
IMAGENET = "ImageNet's mean and deviation"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_COMMON = {
    PLAIN: SourceRequest(),
    "0..255": SourceRequest(std=(BYTE_STD,)),
    IMAGENET: SourceRequest(mean=IMAGENET_MEAN, std=IMAGENET_STD),
    "-1..1": SourceRequest(mean=(0.5,), std=(0.5,)),
    "0..255 less ImageNet's mean": SourceRequest(mean=IMAGENET_MEAN, std=(BYTE_STD,)),
    "-0.5..0.5": SourceRequest(mean=(0.5,)),
}
_OPTION_DIGITS = 6  # as many as BYTE_STD has


def common_scalings(channels: int) -> dict[str, Scaling]:
    """Return those that an input with so many channels can have, by name."""
    return {
        name: Scaling.stated(request, channels)
        for name, request in _COMMON.items()
        if max(len(request.mean), len(request.std)) in (0, 1, channels)
    }


def offer_scalings(names: Iterable[str], plain: str = "no option") -> str:
    """Return the options for each of these common scalings, followed by its name."""
    return "; ".join(f"{scaling_options(_COMMON[name]) or plain} ({name})" for name in names)


def scaling_options(request: SourceRequest) -> str:
    """Return the request's --mean and --std as on a command line. Empty if it has neither."""
    options = []
    if request.mean:
        options.append(f"--mean {comma_separated(request.mean, _OPTION_DIGITS)}")
    if request.std:
        options.append(f"--std {comma_separated(request.std, _OPTION_DIGITS)}")
    return " ".join(options)


def comma_separated(values: Iterable[float], digits: int) -> str:
    """Return the values with so many significant digits. 123 becomes 120, and not 1.2e+02."""
    rounded = [float(f"{value:.{digits}g}") for value in values]
    return ",".join(f"{value:g}" for value in rounded)
