"""Act on the audit's result: repair the order of the tensors, or record what is wrong."""

from harness.causes import Cause, Difference
from harness.checkpoint.audit import Audit, State
from harness.console import listed
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.statistics.concatenations import reversed_concatenation, reversed_in_yaml
from harness.sources.statistics.reorg import check_reorgs
from harness.sources.statistics.rivals import check_rivals
from harness.sources.statistics.twins import check_twins, mapping_to_offer
from harness.sources.statistics.wiring_claim import claim_wiring

MAX_LISTED_MOVES = 20  # in one message


def examine_order(source: Source, request: SourceRequest, audit: Audit) -> None:
    """Apply the audit's repairs, and record its differences, questions, notes and claims.

    Only tensors that were placed by order alone are moved. Anything stated has to be right.
    """
    is_repairable = audit.moved.keys() <= set(source.movable)
    if is_repairable:
        source.params.update(audit.moved)

    # A wrong reorg or activation comes first, since it may be why the audit objects.
    differences = check_reorgs(source, request, audit.run) or check_rivals(source, request, audit)
    if objection := _objection(source, request, audit, is_repairable):
        differences.append(objection)
    if differences:
        source.differences += differences
        source.audit = State.WRONG
        return

    if source.checkpoint and not source.binding:
        check_twins(source, request, audit)
    was_overridden = audit.state == State.WRONG  # by --trust-cfg
    source.audit = State.CANNOT_TELL if was_overridden else audit.state
    source.notes += _notes(source, audit)
    claim_wiring(source, None if source.audit == State.CANNOT_TELL else audit.run)


def _notes(source: Source, audit: Audit) -> list[str]:
    """Return what to tell the user of an audit that does not stop the run."""
    notes = []
    if audit.moved:
        notes.append(f"The batch-norm statistics show another order: {_describe_moves(audit)}.")
    if audit.state == State.WRONG:
        notes.append(f"Audit: --trust-cfg overrides the misfit of layer {audit.miswired}.")
    elif audit.state != State.CANNOT_TELL:
        notes.append(f"Audit: {audit.state}; {audit.message}.")
    elif audit.run or not source.binding:  # a traced model needs no statistics
        notes.append(f"Audit: cannot confirm the wiring, because {audit.message}.")
    return notes


def _objection(
    source: Source, request: SourceRequest, audit: Audit, is_repairable: bool
) -> Difference | None:
    """Return the audit's main finding. --trust-cfg cannot override a reversal or a swap."""
    rewired = [source.net.layers[index] for index in audit.rewired]
    if routes := [
        layer for layer in rewired if audit.rewired[layer.index] == layer.input_indices[::-1]
    ]:
        return reversed_concatenation(source, routes, "the batch-norm statistics")
    if not is_repairable:
        return _swapped_layers(source, request, audit)
    if request.trust_cfg:
        return None
    if audit.miswired is not None:
        message = f"{source.net.layers[audit.miswired].place()}: {audit.message}."
        culprit = "the code" if source.binding else "the cfg"
        fix = (
            f"Use {culprit} that these weights were trained with. If this is it, pass --trust-cfg."
        )
        return Difference(Cause.WIRING, audit.miswired, message, fix)
    if audit.state == State.CANNOT_TELL:
        return reversed_in_yaml(source)
    return None


def _swapped_layers(source: Source, request: SourceRequest, audit: Audit) -> Difference:
    """Describe a swap of tensors whose places were stated, so that it cannot be repaired."""
    if source.binding:
        remedy = _describe_moves(audit)
        fix = "Call these modules in that order in the model's forward, as the training code did."
    elif source.checkpoint:
        remedy = _describe_moves(audit)
        mapping = mapping_to_offer(source, request, source.params | audit.moved)
        fix = (
            f"Use this model's own cfg, or save this as a file and pass it as --mapping: {mapping}"
        )
    else:  # a .weights file has no keys to name
        remedy = f"layers {listed(list(audit.moved))} change places"
        fix = "Convert the checkpoint again."
    first = source.net.layers[min(audit.moved)]
    message = f"{first.place()}: the batch-norm statistics fit better if {remedy}."
    return Difference(Cause.LAYERS_SWAPPED, first.index, message, fix)


def _describe_moves(audit: Audit) -> str:
    moves = [f"layer {index} takes {params.key}" for index, params in audit.moved.items()]
    return listed(moves, MAX_LISTED_MOVES)
