"""Report another activation, pool or route group that matches the statistics better."""

from harness.causes import Difference
from harness.checkpoint.audit import Audit
from harness.checkpoint.rival_search import Finding, better_rival
from harness.checkpoint.rivals import KIND
from harness.checkpoint.statistics import HARD_SWISH
from harness.console import listed
from harness.formats.network import Network
from harness.sources.request import SourceRequest
from harness.sources.source import Source

MAX_LISTED_MODULES = 3  # in one message


class _Inferred(Difference):
    """A difference that only the statistics show."""


def defer_to_records(source: Source) -> None:
    """Drop each inferred difference whose cause a record shows too.

    A pickled model or a known code base names the layers and their values exactly.
    """
    recorded = {found.cause for found in source.differences if not isinstance(found, _Inferred)}
    source.differences = [
        found
        for found in source.differences
        if not (isinstance(found, _Inferred) and found.cause in recorded)
    ]


def check_rivals(source: Source, request: SourceRequest, audit: Audit) -> list[Difference]:
    """Return the difference for a clearly better rival. Under --trust-cfg it is only noted."""
    # The audit runs the cfg. Where a model departs from that, its own graph has said it better.
    if not audit.run or (source.binding and source.differences):
        return []
    finding = better_rival(audit.run, audit.other_batches)
    if not finding:
        return []
    message = _message(source.net, finding)
    if request.trust_cfg:
        source.notes.append(f"--trust-cfg overrode this: {message}")
        return []
    fix = _fix_in_model(source, finding) if source.binding else _fix_in_cfg(source.net, finding)
    fix += " If the statistics mislead, --trust-cfg overrides them."
    return [_Inferred(finding.rival.cause, finding.layers[0].index, message, fix)]


def _cfg_line(key: str, value: str | int) -> str:
    return f"[{value}]" if key == KIND else f"{key}={value}"


def _message(net: Network, finding: Finding) -> str:
    """Say which value fits the statistics better than the cfg's, where, and by how much."""
    rival = finding.rival
    first = net.layers[finding.layers[0].index]
    where = "here"
    if len(finding.layers) > 1:
        where = f"in {len(finding.layers)} layers from here to layer {finding.layers[-1].index}"
    message = (
        f"{first.place(rival.key)}: the batch-norm statistics fit "
        f"{_cfg_line(rival.key, rival.value)} clearly better than "
        f"{_cfg_line(rival.key, rival.stated)} {where}. They miss by {finding.after:.2f} "
        f"deviations instead of {finding.before:.2f}."
    )
    if finding.ties:
        others = listed([str(tie.value) for tie in finding.ties])
        message += f" They fit {others} about as well, so look at the training code."
    return message


def _fix_in_cfg(net: Network, finding: Finding) -> str:
    """Return the advice that puts the better value into the cfg."""
    rival = finding.rival
    if rival.value == HARD_SWISH:
        return "Darknet has no such activation. Use `export --model`, which builds it from others."
    wanted = _cfg_line(rival.key, rival.value)
    alike = [layer for layer in net.layers if layer.options.get(rival.key) == rival.stated]
    if len(alike) == len(finding.layers) > 1:
        edit = f"replace every {_cfg_line(rival.key, rival.stated)} with {wanted}"
    else:
        lines = [str(net.layers[layer.index].line(rival.key)) for layer in finding.layers]
        noun = "lines" if len(lines) > 1 else "line"
        edit = f"write {wanted} at {noun} {', '.join(lines)}"
    return f"Use the cfg that these weights were trained with, or {edit}."


def _fix_in_model(source: Source, finding: Finding) -> str:
    weighted = [layer.index for layer in finding.layers if layer.index in source.params]
    keys = [source.params[index].key for index in weighted]
    modules = [key.removesuffix(".weight") for key in keys if key]
    where = f", after {listed(modules, MAX_LISTED_MODULES)}" if modules else ""
    fix = f"Build the model as the training code did{where}."
    if not source.drafted:
        fix += " Change the cfg to match."
    return fix
