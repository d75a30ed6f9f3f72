"""Work out which classes `adapt` keeps and adds, and what they are called."""

from dataclasses import dataclass

from harness.console import listed
from harness.errors import BadInput
from harness.formats.network import Network
from harness.pipeline.adapting.request import AdaptRequest
from harness.surgery import rules, softmax_heads

_ADDED = -1  # the old number of a class that is new, as `rules.plan_classes` gives it


@dataclass(frozen=True)
class NewClasses:
    old_numbers: list[int]  # for each new class
    names: list[str]
    notes: list[str]


def new_classes(net: Network, old_names: list[str], request: AdaptRequest) -> NewClasses:
    """Return the classes that the request keeps and adds, in their new order."""
    kept = None
    if request.keep_classes is not None:
        kept = [_class_number(item, old_names) for item in request.keep_classes]
    count = request.classes
    if count is None and request.new_names:
        kept_count = net.classes if kept is None else len(kept)
        count = kept_count + len(request.new_names)
    old_numbers = rules.plan_classes(net.classes, count, kept, bool(net.heads))
    added = old_numbers.count(_ADDED)
    if request.new_names and len(request.new_names) != added:
        raise BadInput(f"Expected {added} new names, found {len(request.new_names)}.")
    names = rules.plan_names(old_numbers, old_names, request.new_names)

    notes = []
    if any(name.isdecimal() for name in names):
        notes.append(f"Numbers count classes from 0. The new ones are named {listed(names)}.")
    notes.append(f"Kept {len(old_numbers) - added} classes, and added {added}.")
    notes += _softmax_notes(net, old_numbers, request.will_be_trained)
    return NewClasses(old_numbers, names, notes)


def is_class_number(item: int | str) -> bool:
    """Whether the user chose this class by its number, and not by its name."""
    return not isinstance(item, str) or item.strip().isdecimal()


def _class_number(item: int | str, names: list[str]) -> int:
    """Return the number of a class that is given by its number, or by its name in any case."""
    if is_class_number(item):
        return int(item)
    wanted = str(item).strip().casefold()
    found = [number for number, name in enumerate(names) if name.casefold() == wanted]
    if len(found) != 1:
        raise BadInput(
            f"Expected one class named {item!r}, found {len(found)}. Pass --names, or its number."
        )
    return found[0]


def _softmax_notes(net: Network, old_numbers: list[int], will_be_trained: bool) -> list[str]:
    """Warn of dropping classes from a softmax, or refuse it if no training is to follow."""
    if not softmax_heads.drops_from_softmax(net, net.classes, old_numbers):
        return []
    if not (will_be_trained or softmax_heads.adds_classes(old_numbers)):
        otherwise = "Or pass --for-training, and train the result before you use it."
        raise softmax_heads.refusal(net, otherwise)
    return [softmax_heads.TRAIN_FIRST]
