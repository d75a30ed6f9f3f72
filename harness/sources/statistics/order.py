"""What the audit's findings mean for a source: a repair, a difference, a claim or a refusal."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from harness.causes import Cause, Difference
from harness.checkpoint.audit import Audit, State
from harness.checkpoint.mapping import read_mapping
from harness.checkpoint.statistics import Bench
from harness.checkpoint.twins import twin_groups, undecided_twins
from harness.checkpoint.units import HEAD
from harness.console import listed
from harness.facts import Basis, Fact
from harness.formats.cfg import spell
from harness.formats.layer import Layer
from harness.formats.params import Params
from harness.sources.records.code_bases import declaring_in_order
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.statistics.head_inputs import reversed_routes, routes_into_heads
from harness.sources.statistics.reorg import reorgs, weigh_reorgs
from harness.sources.statistics.rivals import weigh_rivals

_YAML_LAYER = re.compile(r"model\.\d+\.conv\.weight")  # a plain Conv in a YOLOv5 or YOLOv7 yaml


def weigh_order(source: Source, request: SourceRequest, audit: Audit) -> None:
    """Only tensors that were placed by order alone are moved. Anything stated has to be right."""
    repairable = audit.moved.keys() <= set(source.movable)
    if repairable:
        source.params.update(audit.moved)
    misfits = weigh_reorgs(source, request, audit.bench)
    misfits = misfits or weigh_rivals(source, request, audit)
    source.differences += misfits  # first, since they may be why the audit objects
    problem = _objection(source, request, audit, repairable)
    if problem:
        source.differences.append(problem)
    if problem or misfits:
        source.audit = State.WRONG
        return
    if source.checkpoint and not source.binding:
        _settle_twins(source, request, audit)
    source.audit = State.CANNOT_TELL if audit.state == State.WRONG else audit.state
    if audit.moved:
        source.notes.append(f"The batch-norm statistics show another order: {_moves(audit)}.")
    if source.audit != State.CANNOT_TELL:
        source.notes.append(f"Audit: {audit.state}; {audit.message}.")
    elif audit.state == State.WRONG:
        source.notes.append(f"Audit: --trust-cfg overrides the misfit of layer {audit.miswired}.")
    elif audit.bench or not source.binding:
        source.notes.append(f"Audit: cannot confirm the wiring, because {audit.message}.")
    _claim_wiring(source, None if source.audit == State.CANNOT_TELL else audit.bench)


def weigh_head_inputs(source: Source, request: SourceRequest, bench: Bench) -> None:
    """A head's weights are weaker evidence than a batch norm, so the user may overrule them."""
    routes = reversed_routes(source.net, bench)
    if not routes:
        return
    found = _reversed(source, routes, "the weights of the head that follows")
    if request.trust_cfg:
        source.notes.append(f"--trust-cfg overrode this: {found.message}")
        return
    fix = f"{found.fix} If the weights mislead, --trust-cfg overrides them."
    source.differences.append(replace(found, fix=fix))


def _claim_wiring(source: Source, fitting: Bench | None) -> None:
    """Name each layer that no batch norm vouches for. `fitting` is the bench, if they all fit."""
    if fitting:
        routes = _untested_routes(fitting)
    else:
        routes = [route for route, _ in routes_into_heads(source.net)]
    doubts = [
        f"the order of the inputs of {route} at line {route.line('layers')}, which no batch norm "
        "follows"
        for route in routes
    ]
    doubts += [
        f"the order of the pixels in {layer} at line {layer.line()}" for layer in reorgs(source.net)
    ]
    if doubts:
        how = "unproven" if fitting else "all unproven, including"
        source.claim(Fact.WIRING, Basis.GIVEN, f"as the cfg says; {how}: {'; '.join(doubts)}")
    elif fitting:
        source.claim(Fact.WIRING, Basis.READ, "the batch-norm statistics fit it")


def _untested_routes(bench: Bench) -> list[Layer]:
    """The concatenations whose order no later batch norm could show."""
    heard: set[int] = set()
    for layer in reversed(bench.net.layers):
        is_measured = layer.index in bench.fits and bench.params[layer.index].normalised
        if is_measured or layer.index in heard:
            heard.update(layer.sources)
    routes = [x for x in bench.net.layers if x.kind == "route" and len(x.sources) > 1]
    return [route for route in routes if route.index not in heard]


def _objection(
    source: Source, request: SourceRequest, audit: Audit, repairable: bool
) -> Difference | None:
    rewired = [source.net.layers[index] for index in audit.rewired]
    if routes := [x for x in rewired if audit.rewired[x.index] == x.sources[::-1]]:
        return _reversed(source, routes, "the batch-norm statistics")
    if not repairable:
        return _swapped(source, request, audit)
    if request.trust_cfg:
        return None
    if audit.miswired is not None:
        message = f"{source.net.layers[audit.miswired].place()}: {audit.message}."
        own = "the code" if source.binding else "the cfg"
        fix = f"Use {own} that these weights were trained with. If this is it, pass --trust-cfg."
        return Difference(Cause.WIRING, audit.miswired, message, fix)
    return _yaml_concatenation(source) if audit.state == State.CANNOT_TELL else None


def _moves(audit: Audit) -> str:
    return listed([f"layer {index} takes {p.key}" for index, p in audit.moved.items()], 20)


def _swapped(source: Source, request: SourceRequest, audit: Audit) -> Difference:
    first = source.net.layers[min(audit.moved)]
    if source.binding or source.checkpoint:
        message = f"{first.place()}: the batch-norm statistics fit better if {_moves(audit)}."
    else:
        message = (
            f"{first.place()}: the batch-norm statistics fit better if layers "
            f"{listed(list(audit.moved))} change places."
        )
    if source.binding:
        fix = "Call these modules in that order in the model's forward, as the training code did."
    elif source.checkpoint:
        mapping = _mapping(source, request, source.params | audit.moved)
        fix = (
            f"Use this model's own cfg, or save this as a file and pass it as --mapping: {mapping}"
        )
    else:
        fix = "Convert the checkpoint again."
    return Difference(Cause.LAYERS_SWAPPED, first.index, message, fix)


def _reversed(source: Source, routes: list[Layer], evidence: str) -> Difference:
    first = routes[0]
    message = (
        f"{first.place('layers')}: {evidence} show that in training these layers "
        "were joined in the opposite order."
    )
    if source.binding:  # the kernels follow the model, so an edit of the cfg would change nothing
        node = source.binding.nodes.get(first.index)
        where = f", at {node.origin.place()}" if node else ""
        fix = f"Reverse the concatenation in the model's forward{where}."
    elif source.checkpoint:
        fix = f"Write {_reversals(routes)}. Or pass --model, which repairs it."
    else:
        fix = f"Write {_reversals(routes)}."
    return Difference(Cause.REVERSED_CONCAT, first.index, message, fix)


def _reversals(routes: list[Layer]) -> str:
    edits = (f"layers={spell(x['layers'][::-1])} at line {x.line('layers')}" for x in routes)
    return "; ".join(edits)


def _yaml_concatenation(source: Source) -> Difference | None:
    """The yamls of YOLOv5 and YOLOv7 join the newest layer first, and YOLOv7's cfg the oldest.

    Every shape fits either way, so without statistics only the keys can betray it.
    """
    if source.binding or not any(HEAD.fullmatch(p.key) for p in source.params.values()):
        return None
    routes = []
    for layer in source.net.layers:
        readers = [source.params.get(x.index) for x in source.net.readers[layer.index]]
        in_yaml = any(params and _YAML_LAYER.search(params.key) for params in readers)
        if layer.kind == "route" and in_yaml and layer.sources[0] != max(layer.sources):
            routes.append(layer)
    if not routes:
        return None
    message = (
        f"{routes[0].place('layers')}: the keys are those of YOLOv7 or YOLOv5, whose code joins "
        "these layers in the opposite order, and no statistics show that this model differs."
    )
    edits = _reversals(routes)
    fix = f"Write {edits}. Or pass --model, which repairs it, or --trust-cfg if the cfg is right."
    return Difference(Cause.REVERSED_CONCAT, routes[0].index, message, fix)


def _settle_twins(source: Source, request: SourceRequest, audit: Audit) -> None:
    assert source.checkpoint
    if Fact.ORDER not in source.claims and (code_base := declaring_in_order(source)):
        source.claim(Fact.ORDER, Basis.READ, f"{code_base} declares its modules in the cfg's order")
    elif twins := undecided_twins(source.net, source.params, source.movable, audit.bench):
        first, second = twins
        why = "no batch-norm statistics tell them apart"
        if audit.state == State.CANNOT_TELL:
            why = audit.message
        source.questions.append(
            f"{source.checkpoint.path}: cannot tell which tensors belong to which layer. "
            f"{source.params[first.index].key} and {source.params[second.index].key} both fit "
            f"layers {first.index} and {second.index} of {source.net.file}, and {why}. Pass "
            "--model. Or check this mapping against the model's forward, save it as a file and "
            f"pass it as --mapping: {_mapping(source, request, source.params)}"
        )
        source.claim(Fact.ORDER, Basis.GUESSED, "as the checkpoint lists its modules")
    if Fact.ORDER not in source.claims:
        detail = "no two layers have the same shape"
        if twin_groups(source.net, source.params, source.movable):
            detail = "from the shapes and the batch-norm statistics"
        source.claim(Fact.ORDER, Basis.READ, detail)


def _mapping(source: Source, request: SourceRequest, params: Mapping[int, Params]) -> str:
    """JSON that places every twin, and keeps what the user's own mapping file says besides."""
    pins, ignore = read_mapping(request.mapping, source.net) if request.mapping else ({}, [])
    keyed = [index for index in params if params[index].keys]
    twins = [layer.index for group in twin_groups(source.net, params, keyed) for layer in group]
    entries: dict[str, object] = {}
    for index in sorted({*twins, *pins}):
        keys = params[index].keys
        name = params[index].key.removesuffix(".weight")
        pairs_by_hand = any(len(names) > 1 for names in pins.values())
        if pairs_by_hand and {"kernel", "variance"} <= keys.keys():
            entries[str(index)] = [name, keys["variance"].removesuffix(".running_var")]
        else:
            entries[str(index)] = name
    if ignore:
        entries["ignore"] = ignore
    return json.dumps(entries)
