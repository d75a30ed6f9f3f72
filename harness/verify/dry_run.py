"""Before writing a model's weights with no engine to judge them, try them in our own reference."""

import torch
from torch import Tensor

from harness.errors import BadInput
from harness.formats.layer import Layer
from harness.images import photograph
from harness.sources.source import Source
from harness.tracing.heads.branches import branches_of
from harness.verify.compare import TOLERANCE, layer_error
from harness.verify.sides import CfgSide, side_of


def dry_run(source: Source) -> None:
    """Refuse a model whose outputs on one photograph are not those of its cfg.

    A trace misses what a model computes outside torch, in NumPy for example.
    """
    net = source.net
    x = torch.from_numpy(photograph(net.shape))
    ends = {head.input_indices[0] for head in net.heads} or {layer.index for layer in net.outputs}
    if source.binding:  # the model has no tensor for a head that our own layers decode
        branches = branches_of(source.binding.ends)
        ends |= {index for index, node in source.binding.nodes.items() if node.tap in branches}
    ours: dict[int, Tensor] = {}  # what our reference computes at those ends

    def keep(layer: Layer, y: Tensor) -> None:
        if layer.index in ends:
            ours[layer.index] = y.contiguous()

    def compare(layer: Layer, y: Tensor) -> None:
        if layer.index in ends and layer_error(y, ours.pop(layer.index).numpy()) > TOLERANCE:
            raise BadInput(
                f"{layer.place()}: the model computes something that tracing cannot see, or gives "
                "NaN. Use only torch operations in forward. `check` shows where it begins."
            )

    CfgSide(net, source.params).run(x, keep)
    side_of(source, net).run(x, compare)
