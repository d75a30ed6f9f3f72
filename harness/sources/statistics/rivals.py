"""What it means for a source if other activations, pools or route groups fit its statistics."""

from harness.causes import Difference
from harness.checkpoint.audit import Audit
from harness.checkpoint.rival_search import Finding, better_rival
from harness.checkpoint.rivals import KIND
from harness.checkpoint.statistics import HARD_SWISH
from harness.console import listed
from harness.formats.network import Network
from harness.sources.request import SourceRequest
from harness.sources.source import Source


class _Inferred(Difference):
    """From the statistics alone."""


def defer_to_records(source: Source) -> None:
    """A pickled model or a code base's habit names the layers and their values exactly."""
    recorded = {found.cause for found in source.differences if not isinstance(found, _Inferred)}
    source.differences = [
        found
        for found in source.differences
        if not (isinstance(found, _Inferred) and found.cause in recorded)
    ]


def weigh_rivals(source: Source, request: SourceRequest, audit: Audit) -> list[Difference]:
    # The bench runs the cfg. Where a model departs from that, its own graph has said it better.
    if not audit.bench or (source.binding and source.differences):
        return []
    finding = better_rival(audit.bench, audit.other_batches)
    if not finding:
        return []
    message = _message(source.net, finding)
    if request.trust_cfg:
        source.notes.append(f"--trust-cfg overrode this: {message}")
        return []
    fix = f"{_fix(source, finding)} If the statistics mislead, --trust-cfg overrides them."
    return [_Inferred(finding.rival.cause, finding.layers[0].index, message, fix)]


def _spelled(key: str, value: str | int) -> str:
    return f"[{value}]" if key == KIND else f"{key}={value}"


def _message(net: Network, finding: Finding) -> str:
    rival = finding.rival
    first = net.layers[finding.layers[0].index]
    where = "here"
    if len(finding.layers) > 1:
        where = f"in {len(finding.layers)} layers from here to layer {finding.layers[-1].index}"
    message = (
        f"{first.place(rival.key)}: the batch-norm statistics fit "
        f"{_spelled(rival.key, rival.value)} clearly better than "
        f"{_spelled(rival.key, rival.stated)} {where}. They miss by {finding.after:.2f} "
        f"deviations instead of {finding.before:.2f}."
    )
    if finding.ties:
        others = listed([str(tie.value) for tie in finding.ties])
        message += f" They fit {others} about as well, so look at the training code."
    return message


def _fix(source: Source, finding: Finding) -> str:
    rival = finding.rival
    if source.binding:
        return _fix_in_model(source, finding)
    if rival.value == HARD_SWISH:
        return "Darknet has no such activation. Use `export --model`, which builds it from others."
    stated = _spelled(rival.key, rival.stated)
    wanted = _spelled(rival.key, rival.value)
    alike = [x for x in source.net.layers if x.options.get(rival.key) == rival.stated]
    if len(alike) == len(finding.layers) > 1:
        edit = f"replace every {stated} with {wanted}"
    else:
        lines = [str(source.net.layers[x.index].line(rival.key)) for x in finding.layers]
        edit = f"write {wanted} at {'lines' if lines[1:] else 'line'} {', '.join(lines)}"
    return f"Use the cfg that these weights were trained with, or {edit}."


def _fix_in_model(source: Source, finding: Finding) -> str:
    keys = [source.params[x.index].key for x in finding.layers if x.index in source.params]
    modules = [key.removesuffix(".weight") for key in keys if key]
    where = f", after {listed(modules, 3)}" if modules else ""
    also = "" if source.drafted else " Change the cfg to match."
    return f"Build the model as the training code did{where}.{also}"
