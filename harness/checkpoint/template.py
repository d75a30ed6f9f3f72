"""Put new tensors into a checkpoint that was read, and new class names if it needs them."""

from typing import Any

from torch import Tensor

from harness.checkpoint.load import (
    NAME_KEYS,
    Checkpoint,
    in_form_of,
    is_moving_average,
    modules_by_path,
    name_list,
    plain_key,
    tensors_by_path,
)
from harness.checkpoint.settings import training_settings
from harness.checkpoint.unpickle import attributes
from harness.console import listed


def fill_template(template: Checkpoint, state: dict[str, Tensor]) -> list[str]:
    """Change `template.top` in memory, and return notes. `state` has the template's keys."""
    copies = _other_copies(template)
    for tensors in (template.tensors, *copies.values()):
        for key, new in state.items():
            # A pickled model holds these very objects, so they stay and their contents change.
            tensors[key].data = new.clone()

    filled = [template.entry, *copies]
    notes = []
    if copies:
        notes.append(f"The entries {listed(filled)} all hold the new weights.")
    filled_at_the_top = {entry.partition(".")[0] for entry in filled}
    kept = [key for key in template.top if key not in filled_at_the_top]
    if template.entry and kept:
        notes.append(f"Kept the template's other entries: {listed(kept)}.")
    return notes


def rename_classes(template: Checkpoint, names: list[str]) -> None:
    """Replace in `template.top` every record of the model's class names, each in its own form."""
    old = template.names
    for holder in _name_holders(template):
        for key, value in list(dict.items(holder)):
            found = name_list(value)
            is_record = found == old or (key in NAME_KEYS and len(found) == len(names))
            if found and is_record:
                holder[key] = in_form_of(value, names)


def _name_holders(template: Checkpoint) -> list[dict[Any, Any]]:
    """Return the dictionaries that describe the training, or a model that gets the new weights."""
    entries = [template.entry, *_other_copies(template)]
    holders = training_settings(template.settings)
    for path, module in modules_by_path(template.top).items():
        if any(f"{plain_key(path)}.".startswith(f"{plain_key(entry)}.") for entry in entries):
            state = attributes(module)
            holders += [state, *map(attributes, state.values())]  # such as YOLOv5's `yaml`
    # An EasyDict has each item as an attribute too.
    return holders + [vars(holder) for holder in holders if hasattr(holder, "__dict__")]


def _other_copies(template: Checkpoint) -> dict[str, dict[str, Tensor]]:
    """Return, by entry, the tensors of the model's moving average, or of the model it averages.

    Training resumes from one and inference reads the other, so neither may keep the old weights.
    """
    everything = {plain_key(path): tensor for path, tensor in tensors_by_path(template.top).items()}
    first_key, first_tensor = next(iter(template.tensors.items()))
    copies = {}
    for path, tensor in everything.items():
        # A copy shows itself by another tensor whose path ends in the model's first key.
        if tensor is first_tensor or not f".{path}".endswith(f".{first_key}"):
            continue
        prefix = path.removesuffix(first_key)
        found = {
            key: everything[prefix + key] for key in template.tensors if prefix + key in everything
        }
        is_alike = _shapes(found) == _shapes(template.tensors)
        if is_alike and (is_moving_average(prefix) or is_moving_average(template.entry)):
            copies[prefix.removesuffix(".")] = found
    return copies


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}
