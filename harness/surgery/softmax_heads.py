"""A softmax hands a dropped class's score to the kept ones, and only training can undo that."""

from harness.errors import BadInput
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.surgery import rules

_HARM = (
    "the class scores are a softmax, so objects of the dropped classes would be reported as kept "
    "ones, with high scores"
)
TRAIN_FIRST = f"Train this before you use it: {_HARM}."


def softmax_heads(net: Network) -> list[Layer]:
    return [head for head in net.heads if head.options.get("softmax")]


def drops_from_softmax(net: Network, old: int, plan: list[int]) -> bool:
    """Whether a head has a softmax, and the plan leaves out any of its `old` classes."""
    return bool(softmax_heads(net)) and not set(range(old)) <= set(plan)


def adds_classes(plan: list[int]) -> bool:
    """Whether it has new classes. They are of no use without training, so that will follow."""
    return rules.NEW in plan


def refusal(net: Network, otherwise: str) -> BadInput:
    """Return the error for a result that would be used untrained."""
    return BadInput(
        f"{softmax_heads(net)[0].place('softmax')}: {_HARM}. Deploy the model with all its "
        f"classes, and ignore the boxes that you do not need. {otherwise}"
    )
