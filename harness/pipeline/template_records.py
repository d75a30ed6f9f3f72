"""On the way back, keep a template's class names and anchors from misdescribing the new weights."""

from harness.checkpoint.template import rename_classes
from harness.errors import BadInput, inapplicable
from harness.facts import Basis
from harness.files import StrPath
from harness.formats.names import Names, find_names, plain_name
from harness.sources.records.anchor_readings import confirmed_heads, possible_units, rows_by_head
from harness.sources.records.anchor_records import anchor_records
from harness.sources.records.head_habits import yolo_heads
from harness.sources.source import Source


def names_of_weights(source: Source, given: StrPath | None, trust_cfg: bool) -> Names | None:
    """Return the names from a file that is stated to go with the weights, or None.

    A stray file does not overrule the model. If it contradicts the model, the user is asked.
    """
    if not source.names:
        inapplicable("the model or template has no class names to replace", names=given)
        return None
    names = find_names(source.net, given, source.names)
    if names.file and names.claim.basis == Basis.GIVEN:
        return names
    if names.conflict and not trust_cfg:
        raise BadInput(
            f"{names.conflict.message} To name the classes of the weights, pass --names "
            f"{names.file or 'FILE'}. To keep the model's names, pass --trust-cfg."
        )
    return None


def follow_names(source: Source, names: Names, keeps_entries: bool) -> list[str]:
    """Put a names file's names into the template, or say that they have to go into the code.

    `keeps_entries` says that the new file has the template's entries, and not only its tensors.
    """
    template = source.checkpoint
    change = _first_change(source.names, names.labels)
    if template and template.names and keeps_entries:
        rename_classes(template, names.labels)
        note = f"The class names are now those of {names.file}."
    else:
        note = f"The checkpoint holds no class names, so give your code those of {names.file}."
    return [f"{note} {change}"] if change else []


def _first_change(old: list[str], new: list[str]) -> str:
    """Word the first difference between two lists of names, or return ""."""
    if len(old) != len(new):
        return f"It has {len(new)}, and the model had {len(old)}."
    for number, (before, after) in enumerate(zip(old, new, strict=True)):
        if plain_name(before) != plain_name(after):
            return f"Class {number} is {after!r}, which the model called {before!r}."
    return ""


def require_cfgs_anchors(source: Source) -> None:
    """Refuse a template whose model holds other anchors for a head, even with --trust-cfg.

    They would be written with the weights, and loading the file would put them in the user's model.
    """
    heads = yolo_heads(source.net)
    if not heads or not source.checkpoint:
        return
    for record in anchor_records(source, source.checkpoint):
        rows = rows_by_head(source, record) if record.owner else {}
        units = possible_units(source, record, in_cells=False)
        if not rows or any(confirmed_heads(heads, record, rows, unit) for unit in units):
            continue
        head = source.net.layers[min(rows)]
        raise BadInput(
            f"{head.place('anchors')}: the weights were made for the cfg's anchors, and the "
            f"template's {record.key} holds others, which would misplace the boxes. Give your "
            "model the cfg's anchors, and save that as the template."
        )
