"""How the deployed fork brings an image to the network's size."""

from harness.facts import Basis, Claim, Fact
from harness.forks.fork import Fork
from harness.formats.network import Network
from harness.images import CROP, LETTERBOX, STRETCH


def fit_of(net: Network, fork: Fork) -> str:
    """A caller that has to do it is taken to follow the cfg."""
    if fork.crops_for_classifiers and not net.heads and net.output.shape[1:] == (1, 1):
        return CROP
    return LETTERBOX if fork.always_letterboxes or net.letter_box else STRETCH


def fit_claim(net: Network, deployed: Fork, others: list[Fork], given: str | None) -> Claim:
    """Both sides see the same pixels, so no run shows whether the model was trained on such."""
    fit = given or fit_of(net, deployed)
    if given:
        parts = [f"{fit}, from --fit"]
    elif deployed.leaves_fit_to_caller:
        parts = [fit]
    else:
        parts = [f"{fit}, as {deployed.title} does"]
    for fork in dict.fromkeys([deployed, *others]):
        own = fit_of(net, fork)
        if fork.leaves_fit_to_caller:
            parts.append(f"with {fork.title} your own code has to do that")
        elif (own, fit) == (STRETCH, LETTERBOX):
            parts.append(f"{fork.title} needs letter_box=1 in [net] for it")
        elif own != fit:
            parts.append(f"{fork.title} would {own}")
    is_stated = given or "letter_box" in net.section.values
    return Claim(Fact.FIT, Basis.GIVEN if is_stated else Basis.GUESSED, "; ".join(parts))
