"""Put new tensors into a checkpoint that was read, and leave its other entries as they are."""

from torch import Tensor

from harness.checkpoint.load import Checkpoint, is_average, plain_key, tensors_by_path
from harness.console import listed


def fill_template(template: Checkpoint, state: dict[str, Tensor]) -> list[str]:
    """Change `template.top` in memory. `state` has the template's keys. Returns notes."""
    twins = _twins(template)
    for tensors in (template.tensors, *twins.values()):
        for key, new in state.items():
            # A pickled model holds these very objects, so they stay and their contents change.
            tensors[key].data = new.clone()
    filled = [template.entry, *twins]
    notes = []
    if twins:
        notes.append(f"The entries {listed(filled)} all hold the new weights.")
    holders = {entry.partition(".")[0] for entry in filled}
    kept = [key for key in template.top if key not in holders]
    if template.entry and kept:
        notes.append(f"Kept the template's other entries: {listed(kept)}.")
    return notes


def _twins(template: Checkpoint) -> dict[str, dict[str, Tensor]]:
    """The tensors of the model's moving average, or of the model that it is the average of.

    Training resumes from one and inference reads the other, so neither may keep the old weights.
    """
    everything = {plain_key(path): t for path, t in tensors_by_path(template.top).items()}
    first_key, first = next(iter(template.tensors.items()))
    twins = {}
    for path, tensor in everything.items():
        if tensor is first or not f".{path}".endswith(f".{first_key}"):
            continue
        prefix = path.removesuffix(first_key)
        found = {
            key: everything[prefix + key] for key in template.tensors if prefix + key in everything
        }
        is_alike = _shapes(found) == _shapes(template.tensors)
        if is_alike and (is_average(prefix) or is_average(template.entry)):
            twins[prefix.removesuffix(".")] = found
    return twins


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}
