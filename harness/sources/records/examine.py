"""Compare the cfg with what the checkpoint records, and with its code base's habits."""

from dataclasses import replace

from harness.causes import Cause, Difference
from harness.console import listed
from harness.facts import Basis, Fact
from harness.sources.records.code_bases import CONVERTED, CodeBase, joined_names, recognise
from harness.sources.records.head_habits import head_habits, yolo_heads
from harness.sources.records.layer_habits import feeds_head, layer_habits
from harness.sources.records.lone_class import repair_lone_class
from harness.sources.records.pickled import Modules
from harness.sources.records.pickled_layers import confirmed_activations, layer_differences
from harness.sources.records.pickled_model import model_differences
from harness.sources.records.recorded_anchors import anchor_differences
from harness.sources.records.recorded_heads import head_differences
from harness.sources.request import SourceRequest
from harness.sources.source import Source

_OVERRIDE = "If you know better, --trust-cfg overrides this."

_Place = tuple[Cause, int | None]  # what differs, and at which layer


def examine_records(source: Source, request: SourceRequest) -> None:
    """Add to the source the differences, questions and claims that its records lead to.

    A difference is certain if it is recorded, or holds for every code base that has these keys.
    If it holds only for some, it is disputed, and the user is asked.
    """
    bases = recognise(source)
    modules = source.checkpoint.modules if source.checkpoint else {}
    confirmed = confirmed_activations(source, modules)
    certain, disputed = _habit_differences(source, bases, confirmed)
    certain += _recorded_differences(source, bases, modules)

    doubts = {found.cause for found in certain + disputed}
    if Cause.ACTIVATION not in doubts:
        _claim_activations(source, confirmed)
    if Cause.BOX_DECODING not in doubts:
        _claim_decoding(source, bases)
    repair_lone_class(source, bases, request)
    if bases and all(base.letterboxes for base in bases):
        source.letterboxed = joined_names(bases)

    if request.trust_cfg:
        source.notes += _override_notes(certain + disputed)
    elif certain:
        source.differences += _offering_override(certain)
    elif disputed:
        source.questions.append(_which_code_base(disputed))


def _recorded_differences(
    source: Source, bases: list[CodeBase], modules: Modules
) -> list[Difference]:
    """Return where the checkpoint's anchors, head settings or pickled modules differ."""
    in_cells = bool(bases) and all(base.anchors_in_cells for base in bases)
    differences = anchor_differences(source, in_cells) + head_differences(source)
    if modules and source.binding:
        differences += model_differences(source, modules)
    elif modules:
        differences += layer_differences(source, modules)
    return differences


def _habit_differences(
    source: Source, bases: list[CodeBase], confirmed: set[int]
) -> tuple[list[Difference], list[Difference]]:
    """Return where all these code bases depart from the cfg, and where only some do."""
    by_base = [_by_place(_departures(source, base, str(base), confirmed)) for base in bases]
    first_found: dict[_Place, list[Difference]] = {}
    for of_one_base in by_base:
        for place, differences in of_one_base.items():
            first_found.setdefault(place, differences)
    shared = {place for place in first_found if all(place in each for each in by_base)}

    certain = []
    if shared:  # with the values of the likeliest code base, and the names of all
        likeliest = _departures(source, bases[0], joined_names(bases), confirmed)
        certain = [found for found in likeliest if (found.cause, found.layer) in shared]
    disputed = []
    for place, differences in first_found.items():
        if place not in shared:
            disputed += [found for found in differences if not _is_stated(source, found)]
    return certain, disputed


def _departures(source: Source, base: CodeBase, who: str, confirmed: set[int]) -> list[Difference]:
    """Return where one code base departs from the cfg, in what the user's module does not show."""
    differences: list[Difference] = []
    if not source.binding:
        differences += layer_habits(source, base, who)
    if not source.has_own_boxes:
        differences += head_habits(source, base, who)
    # A pickled activation shows that this copy of the code base knows more of them.
    return [
        found
        for found in differences
        if found.cause != Cause.ACTIVATION or found.layer not in confirmed
    ]


def _by_place(differences: list[Difference]) -> dict[_Place, list[Difference]]:
    groups: dict[_Place, list[Difference]] = {}
    for found in differences:
        groups.setdefault((found.cause, found.layer), []).append(found)
    return groups


def _by_cause(differences: list[Difference]) -> dict[Cause, list[Difference]]:
    groups: dict[Cause, list[Difference]] = {}
    for found in differences:
        groups.setdefault(found.cause, []).append(found)
    return groups


def _is_stated(source: Source, difference: Difference) -> bool:
    """Whether the user has already answered this, by passing --decode to `export`."""
    claim = source.claims.get(Fact.DECODING)
    is_given = source.drafted and claim is not None and claim.basis == Basis.GIVEN
    return is_given and difference.cause == Cause.BOX_DECODING


def _claim_activations(source: Source, confirmed: set[int]) -> None:
    """Claim the activations as read, if the pickled model confirms every one that matters."""
    net = source.net
    # A pickle shows no activation of a shortcut, and needs to show none before a head.
    to_confirm = set()
    for layer in net.layers:
        is_activated = layer.options.get("activation", "linear") != "linear"
        if (is_activated or layer.arrays) and not feeds_head(net, layer):
            to_confirm.add(layer.index)
    if to_confirm and to_confirm <= confirmed:
        source.claim(Fact.ACTIVATIONS, Basis.READ, "as in the pickled model")


def _claim_decoding(source: Source, bases: list[CodeBase]) -> None:
    """Claim the decoding as read, if all these code bases have the same one in their code."""
    if bases == [CONVERTED] or source.has_own_boxes or not yolo_heads(source.net):
        return
    decodings = {(base.v5, base.scale) for base in bases}
    if len(decodings) == 1 and bases[0].scale is not None:
        source.claim(Fact.DECODING, Basis.READ, f"as in {joined_names(bases)}")


def _offering_override(differences: list[Difference]) -> list[Difference]:
    """Give all differences of one cause the same fix, which lists every line to change."""
    fixes = {cause: _merged_fixes(alike) for cause, alike in _by_cause(differences).items()}
    return [replace(found, fix=f"{fixes[found.cause]} {_OVERRIDE}") for found in differences]


def _merged_fixes(differences: list[Difference]) -> str:
    """Join the distinct fixes. Those that differ only in their line become one sentence."""
    lines_by_change: dict[str, list[str]] = {}
    for fix in dict.fromkeys(found.fix for found in differences):
        change, _, line = fix.removesuffix(".").rpartition(" at line ")
        names_one_line = line.isdigit() and change and " at line " not in change
        if names_one_line:
            lines_by_change.setdefault(change, []).append(line)
        else:
            lines_by_change[fix] = []
    sentences = []
    for change, lines in lines_by_change.items():
        word = "lines" if len(lines) > 1 else "line"
        sentences.append(f"{change} at {word} {', '.join(lines)}." if lines else change)
    return " ".join(sentences)


def _override_notes(differences: list[Difference]) -> list[str]:
    """Return one note for each cause that --trust-cfg overrode."""
    notes = []
    for first, *rest in _by_cause(differences).values():
        note = f"--trust-cfg overrode this: {first.message}"
        if others := sorted({found.layer for found in rest if found.layer is not None}):
            note += f" The same goes for layers {listed(others)}."
        notes.append(note)
    return notes


def _which_code_base(disputed: list[Difference]) -> str:
    """Word the question for a user whose keys leave open which code base trained the model."""
    sentences = ["The keys fit several code bases or versions, which disagree about this cfg."]
    for alike in _by_cause(disputed).values():
        sentences.append(f"{alike[0].message} If that one trained it: {_merged_fixes(alike)}")
    sentences.append("Then, or if another one did, confirm the result with --trust-cfg.")
    return " ".join(sentences)
