"""What a verdict rests on. Where both sides share a fact, their agreement does not prove it."""

from collections.abc import Iterable
from dataclasses import dataclass

from harness.causes import Described


class Fact(Described):
    """Something about a model that has to be right for the written files to be right."""

    ORDER = "order", "Which tensors belong to which layer."
    WIRING = "wiring", "Which layers each layer reads, and in what order."
    GEOMETRY = "geometry", "Each layer's stride and padding, and each pool's size."
    ACTIVATIONS = "activations", "Each layer's activation."
    EPSILON = "epsilon", "What the batch norms add to their variances."
    INPUT_SCALING = "input-scaling", "The range and the channel order of the input."
    ANCHORS = "anchors", "The anchors' sizes."
    MASKS = "masks", "Which anchors each head uses."
    DECODING = "box-decoding", "The order of a head's channels, and the formulas for its boxes."
    SCORES = "class-scores", "Whether a classifier's scores are a softmax over its classes."
    NAMES = "class-names", "The label of each class."
    FIT = "fit", "Whether an image is letterboxed or stretched."


class Basis(Described):
    """How a run came to know a fact. Any basis but `proven` makes the fact an assumption."""

    PROVEN = "proven", "The run compared it with your model's own code."
    LABELS = "labels", "On your labelled images it scores clearly better than its alternatives."
    READ = "read", "It was read from the model or the checkpoint."
    GIVEN = "given", "You stated it, in a cfg, a file or an option."
    GUESSED = "guessed", "It is what nearly all models do, and no evidence speaks against it."


@dataclass(frozen=True)
class Claim:
    """What a run took one fact to be, and why.

    Attributes:
        fact: What the claim is about.
        basis: How the run came to know it.
        detail: The value and where it came from, such as "1e-05, PyTorch's default".
    """

    fact: Fact
    basis: Basis
    detail: str


def assumed(claims: Iterable[Claim]) -> list[Claim]:
    return [claim for claim in claims if claim.basis != Basis.PROVEN]


def claim_lines(claims: Iterable[Claim]) -> list[str]:
    """Such as "anchors, masks (given): as the cfg says"."""
    groups: dict[tuple[Basis, str], list[Fact]] = {}
    for claim in claims:
        groups.setdefault((claim.basis, claim.detail), []).append(claim.fact)
    return [f"{', '.join(facts)} ({basis}): {detail}" for (basis, detail), facts in groups.items()]
