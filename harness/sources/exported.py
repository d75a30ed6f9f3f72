"""What `export` did to a model's tensors, which the same checkpoint alone does not show.

The cfg's comments record it, so that converting that checkpoint again cannot silently lose it.
"""

from harness.errors import BadInput
from harness.formats.editing import CLASS_IGNORED, FOLDED, marks, title, with_marks
from harness.formats.network import Network
from harness.sources.class_repair import fix_lone_class
from harness.sources.request import SourceRequest
from harness.sources.source import Source


def with_record(source: Source) -> Network:
    assert source.binding
    found: dict[int, list[str]] = {}
    for index, params in source.params.items():
        if params.keys and source.binding.nodes[index].altered:
            found.setdefault(index, []).append(FOLDED)
        if index in source.sure_classes:
            found.setdefault(index, []).append(CLASS_IGNORED)
    return with_marks(source.net, found)


def heed_record(source: Source, request: SourceRequest, redone: set[int]) -> None:
    """`redone` are the layers into which the checkpoint's own implicit tensors were folded."""
    net = source.net
    if request.mean or request.std or request.bgr:
        redone = redone | {min(index for index, own in source.params.items() if own.keys)}
    recorded = {layer.index: marks(net, layer) for layer in net.weighted}
    for layer in net.weighted:
        # A checkpoint under other keys was made from the exported weights, and has it all.
        module, named = source.params[layer.index].key.rpartition(".")[0], title(net, layer)
        is_the_models = module.endswith(named) or named.endswith(module)
        if FOLDED in recorded[layer.index] and is_the_models and layer.index not in redone:
            raise BadInput(
                f"{layer.place()}: `export` folded more of the model into this layer than the "
                f"tensors of {named}. Pass --model, and any --mean, --std or --bgr "
                "that this cfg was written with."
            )
    if any(CLASS_IGNORED in found for found in recorded.values()):
        fix_lone_class(source, "the model that this cfg was exported from")
