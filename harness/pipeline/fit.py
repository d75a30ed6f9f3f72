"""How the deployed fork brings an image to the network's size."""

from harness.facts import Basis, Claim, Fact
from harness.forks.fork import Fork
from harness.images import CROP, LETTERBOX, STRETCH
from harness.sources.source import Source


def fit_of(source: Source, fork: Fork) -> str:
    """Return the fit that images get in `fork`.

    Where the fork leaves that to its caller, the caller is taken to follow the cfg, or else the
    training code.
    """
    net = source.net
    if fork.crops_for_classifiers and not net.heads and net.output.shape[1:] == (1, 1):
        return CROP
    if fork.leaves_fit_to_caller and source.letterboxed and not source.net.states_fit:
        return LETTERBOX
    return LETTERBOX if fork.always_letterboxes or net.letter_box else STRETCH


def fit_claim(source: Source, deployed: Fork, others: list[Fork], given: str | None) -> Claim:
    """Say what the fit rests on, and which forks would fit otherwise.

    Both sides see the same pixels, so no run shows whether the model was trained on such.
    """
    fit = given or fit_of(source, deployed)
    basis, origin = _basis_and_origin(source, deployed, fit, is_given=bool(given))
    parts = [f"{fit}, {origin}"]
    for fork in dict.fromkeys([deployed, *others]):
        own = fit_of(source, fork)
        if fork.leaves_fit_to_caller:
            parts.append(f"with {fork.title} your own code has to do that")
        elif (own, fit) == (STRETCH, LETTERBOX):
            parts.append(f"{fork.title} needs letter_box=1 in [net] for it")
        elif own != fit:
            parts.append(f"{fork.title} would {own}")
    return Claim(Fact.FIT, basis, "; ".join(parts))


def _basis_and_origin(
    source: Source, deployed: Fork, fit: str, is_given: bool
) -> tuple[Basis, str]:
    """Return what the fit rests on, and where it came from in words."""
    if is_given:
        return Basis.GIVEN, "from --fit"
    if source.letterboxed and fit == LETTERBOX:
        return Basis.READ, f"as in {source.letterboxed}"
    if source.net.states_fit and not deployed.always_letterboxes:
        return Basis.GIVEN, "as the cfg says"
    if deployed.leaves_fit_to_caller:
        return Basis.GUESSED, "as is usual"
    return Basis.GUESSED, f"as {deployed.title} does"
