"""Question the input scaling of a network whose first layer has no batch norm to remember it."""

from harness.causes import Cause, Difference
from harness.formats.layer import COLOUR_CHANNELS
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.common_scalings import BYTE_STD, IMAGENET, offer_scalings
from harness.sources.statistics.input_response import EarlyLayers

CLEAR_MISFIT = 1.0  # a later batch norm has to misfit by this much, as `EarlyLayers` measures it
BETTER_SHARE = 0.5  # and another scaling may leave at most this share of that


def sign_of_other_input(source: Source, plain: Scaling) -> str | None:
    """Describe what speaks against plain 0..1, where the user has stated no scaling."""
    if _is_torchvision_without_norms(source):
        return (
            "The model is torchvision's, whose weights are trained on normalised images, and no "
            "batch norm shows its input. Pass what the training code did: "
            f"{offer_scalings([IMAGENET])}."
        )
    return _sign_in_early_layers(source, EarlyLayers(source, built_in=plain), plain, "0..1")


def later_objection(source: Source, stated: Scaling, lacking: Scaling) -> Difference | None:
    """Return a difference if the early layers speak against the user's --mean and --std."""
    early = EarlyLayers.of_stated(source, stated, lacking)
    sign = _sign_in_early_layers(source, early, stated, "these --mean and --std give")
    if not sign:
        return None
    fix = "If the layers mislead, --trust-cfg overrides them."
    return Difference(Cause.NORMALISATION, 0, sign, fix)


def _sign_in_early_layers(
    source: Source, early: EarlyLayers, scaling: Scaling, described: str
) -> str | None:
    """Describe what speaks against `scaling`, which messages call `described`."""
    if sign := early.faint_response(scaling):
        return f"{sign}, as in a model for 0..255. For that, pass --std {BYTE_STD}."
    misfit = early.misfit(scaling)
    if misfit < CLEAR_MISFIT:
        return None
    rivals = early.rivals_of(scaling)
    better = [name for name, other in rivals.items() if other < BETTER_SHARE * misfit]
    if not better:
        return None
    return (
        f"{source.net.file}: the first batch norm fits photographs much better with other "
        f"input than {described}. Pass what the training code did: {offer_scalings(better)}."
    )


def _is_torchvision_without_norms(source: Source) -> bool:
    """Say whether it is a model such as AlexNet or VGG, for RGB and with no scaling of its own."""
    libraries = {type(module).__module__.partition(".")[0] for module in source.whole_modules}
    has_norms = any(params.normalised for params in source.params.values())
    # A first layer without keys is one that we made from the model's own arithmetic.
    scales_itself = not source.params[source.net.weighted[0].index].keys
    is_rgb = source.net.shape[0] == COLOUR_CHANNELS
    return "torchvision" in libraries and is_rgb and not has_norms and not scales_itself
