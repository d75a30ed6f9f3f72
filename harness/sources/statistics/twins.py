"""Record what the order of a checkpoint's twins rests on, or ask the user for a mapping."""

import json
from collections.abc import Mapping

from harness.checkpoint.audit import Audit, State
from harness.checkpoint.mapping_file import MappingFile, read_mapping_file
from harness.checkpoint.twins import twin_groups, undecided_twins
from harness.facts import Basis, Fact
from harness.formats.layer import Layer
from harness.formats.params import Params
from harness.sources.records.code_bases import declaring_in_order
from harness.sources.request import SourceRequest
from harness.sources.source import Source


def check_twins(source: Source, request: SourceRequest, audit: Audit) -> None:
    """Claim the order of the layers, and add a question if two twins cannot be told apart."""
    is_claimed = Fact.ORDER in source.claims
    if not is_claimed and (code_base := declaring_in_order(source)):
        source.claim(Fact.ORDER, Basis.READ, f"{code_base} declares its modules in the cfg's order")
    elif twins := undecided_twins(source.net, source.params, source.movable, audit.run):
        source.questions.append(_question(source, request, audit, *twins))
        source.claim(Fact.ORDER, Basis.GUESSED, "as the checkpoint lists its modules")
    elif not is_claimed:
        detail = "no two layers have the same shape"
        if twin_groups(source.net, source.params, source.movable):
            detail = "from the shapes and the batch-norm statistics"
        source.claim(Fact.ORDER, Basis.READ, detail)


def _question(
    source: Source, request: SourceRequest, audit: Audit, first: Layer, second: Layer
) -> str:
    """Ask the user which tensors belong to two layers that nothing tells apart."""
    assert source.checkpoint
    why = "no batch-norm statistics tell them apart"
    if audit.state == State.CANNOT_TELL:
        why = audit.message
    return (
        f"{source.checkpoint.path}: cannot tell which tensors belong to which layer. "
        f"{source.params[first.index].key} and {source.params[second.index].key} both fit "
        f"layers {first.index} and {second.index} of {source.net.file}, and {why}. Pass "
        "--model. Or check this mapping against the model's forward, save it as a file and "
        f"pass it as --mapping: {mapping_to_offer(source, request, source.params)}"
    )


def mapping_to_offer(source: Source, request: SourceRequest, params: Mapping[int, Params]) -> str:
    """Return JSON that places every twin, and keeps what the user's own mapping file says."""
    given = read_mapping_file(request.mapping, source.net) if request.mapping else MappingFile()
    keyed = [index for index in params if params[index].keys]
    twins = [layer.index for group in twin_groups(source.net, params, keyed) for layer in group]
    # A user who had to pair kernels with their batch norms needs such pairs throughout.
    names_norms = any(len(names) > 1 for names in given.modules.values())
    entries: dict[str, object] = {}
    for index in sorted({*twins, *given.modules}):
        keys = params[index].keys
        module = params[index].key.removesuffix(".weight")
        if names_norms and {"kernel", "variance"} <= keys.keys():
            entries[str(index)] = [module, keys["variance"].removesuffix(".running_var")]
        else:
            entries[str(index)] = module
    if given.ignore:
        entries["ignore"] = given.ignore
    return json.dumps(entries)
