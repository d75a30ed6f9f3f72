"""Put new tensors into a checkpoint that was read, and leave its other entries as they are."""

from torch import Tensor

from harness.checkpoint.load import Checkpoint, is_moving_average, plain_key, tensors_by_path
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
