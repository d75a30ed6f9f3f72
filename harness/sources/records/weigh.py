"""Hold the cfg against what the checkpoint records, and against its code base's habits."""

from dataclasses import replace

from harness.causes import Cause, Difference
from harness.console import listed
from harness.facts import Basis, Fact
from harness.sources.records.code_bases import CONVERTED, CodeBase, names, recognise
from harness.sources.records.head_habits import head_habits, yolo_heads
from harness.sources.records.layer_habits import feeds_head, layer_habits
from harness.sources.records.lone_class import settle_lone_class
from harness.sources.records.pickled_layers import confirmed_activations, layer_differences
from harness.sources.records.pickled_model import model_differences
from harness.sources.records.recorded_anchors import anchor_differences
from harness.sources.records.recorded_heads import head_differences
from harness.sources.request import SourceRequest
from harness.sources.source import Source

_OVERRIDE = "If you know better, --trust-cfg overrides this."


def weigh_records(source: Source, request: SourceRequest) -> None:
    bases = recognise(source)
    modules = source.checkpoint.modules if source.checkpoint else {}
    confirmed = confirmed_activations(source, modules)
    certain, disputed = _habits(source, bases, confirmed)
    in_cells = bool(bases) and all(base.anchors_in_cells for base in bases)
    certain += anchor_differences(source, in_cells)
    certain += head_differences(source)
    if modules:
        certain += (model_differences if source.binding else layer_differences)(source, modules)
    _claim(source, bases, confirmed, {found.cause for found in certain + disputed})
    settle_lone_class(source, bases, request)
    if bases and all(base.letterboxes for base in bases):
        source.letterboxed = names(bases)

    if request.trust_cfg:
        source.notes += _overridden(certain + disputed)
    elif certain:
        source.differences += _offering_override(certain)
    elif disputed:
        source.questions.append(_cannot_tell(disputed))


def _habits(
    source: Source, bases: list[CodeBase], confirmed: set[int]
) -> tuple[list[Difference], list[Difference]]:
    """Where every candidate departs from the cfg, and where only some do."""

    def departures(base: CodeBase, who: str) -> list[Difference]:
        found: list[Difference] = []
        if not source.binding:  # a module's graph shows its layers
            found += layer_habits(source, base, who)
        if not (source.binding and source.binding.decoder):
            found += head_habits(source, base, who)
        # A pickled activation shows that this copy of the code base knows more of them.
        return [d for d in found if d.cause != Cause.ACTIVATION or d.layer not in confirmed]

    by_place: dict[tuple[Cause, int | None], list[list[Difference]]] = {}
    for base in bases:
        own: dict[tuple[Cause, int | None], list[Difference]] = {}
        for found in departures(base, str(base)):
            own.setdefault((found.cause, found.layer), []).append(found)
        for place, differences in own.items():
            by_place.setdefault(place, []).append(differences)
    shared = {place for place, holders in by_place.items() if len(holders) == len(bases)}
    likeliest = departures(bases[0], names(bases)) if shared else []
    certain = [found for found in likeliest if (found.cause, found.layer) in shared]
    disputed = [
        found for place, holders in by_place.items() if place not in shared for found in holders[0]
    ]
    return certain, [found for found in disputed if not _is_stated(source, found)]


def _is_stated(source: Source, difference: Difference) -> bool:
    """In `export`, --decode is the user's own word on what the keys leave open."""
    claim = source.claims.get(Fact.DECODING)
    is_given = source.drafted and claim is not None and claim.basis == Basis.GIVEN
    return is_given and difference.cause == Cause.BOX_DECODING


def _claim(source: Source, bases: list[CodeBase], confirmed: set[int], doubts: set[Cause]) -> None:
    net = source.net
    # A pickle shows no activation of a shortcut, and needs to show none before a head.
    activated = {
        layer.index
        for layer in net.layers
        if layer.options.get("activation", "linear") != "linear" or layer.arrays
        if not feeds_head(net, layer)
    }
    if activated and activated <= confirmed and Cause.ACTIVATION not in doubts:
        source.claim(Fact.ACTIVATIONS, Basis.READ, "as in the pickled model")
    is_known = bases and bases != [CONVERTED] and Cause.BOX_DECODING not in doubts
    is_fixed = len({(base.v5, base.scale) for base in bases}) == 1 and bases[0].scale is not None
    is_measured = source.binding and source.binding.decoder
    if is_known and is_fixed and yolo_heads(net) and not is_measured:
        source.claim(Fact.DECODING, Basis.READ, f"as in {names(bases)}")


def _offering_override(differences: list[Difference]) -> list[Difference]:
    """Give all differences of one cause the same fix, which lists every line to change."""
    fixes = {found.cause: _fixes(differences, found.cause) for found in differences}
    return [replace(found, fix=f"{fixes[found.cause]} {_OVERRIDE}") for found in differences]


def _fixes(differences: list[Difference], cause: Cause) -> str:
    """The distinct fixes, with those that differ only in their line made into one."""
    lines: dict[str, list[str]] = {}
    for fix in dict.fromkeys(found.fix for found in differences if found.cause == cause):
        change, _, line = fix.removesuffix(".").rpartition(" at line ")
        if line.isdigit() and change and " at line " not in change:
            lines.setdefault(change, []).append(line)
        else:
            lines[fix] = []
    sentences = []
    for change, numbers in lines.items():
        word = "lines" if len(numbers) > 1 else "line"
        sentences.append(f"{change} at {word} {', '.join(numbers)}." if numbers else change)
    return " ".join(sentences)


def _overridden(differences: list[Difference]) -> list[str]:
    notes = []
    for cause in dict.fromkeys(found.cause for found in differences):
        first, *rest = (found for found in differences if found.cause == cause)
        note = f"--trust-cfg overrode this: {first.message}"
        if others := sorted({found.layer for found in rest if found.layer is not None}):
            note += f" The same goes for layers {listed(others)}."
        notes.append(note)
    return notes


def _cannot_tell(disputed: list[Difference]) -> str:
    sentences = ["The keys fit several code bases or versions, which disagree about this cfg."]
    for cause in dict.fromkeys(found.cause for found in disputed):
        first = next(found for found in disputed if found.cause == cause)
        sentences.append(f"{first.message} If that one trained it: {_fixes(disputed, cause)}")
    sentences.append("Then, or if another one did, confirm the result with --trust-cfg.")
    return " ".join(sentences)
